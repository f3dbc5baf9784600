"""Cuts a joint graph into one program for each role and chunk."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor, fx

from meshwright.conf.schema import LossConfig
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.batch import RESULT
from meshwright.strategies.ir.graph import (
    Role,
    TensorSpec,
    ancestors,
    arguments,
    count_ops,
    host_values,
    op_name,
    site,
    value,
)
from meshwright.strategies.ir.model_graph import VALIDATED
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.partition.buffers import assign_buffers
from meshwright.strategies.partition.codegen import SourceWriter
from meshwright.strategies.partition.preparing import for_other_weights, without_clearing
from meshwright.strategies.plan import Collective, Program, Variant

_VALIDATED_SUMS = [(f"sum:{summand.name}",) for summand in VALIDATED]


@dataclass(frozen=True)
class GraphVariant(Variant):
    """Keeps each training program's nodes, for the cost model. Ranks are sent a plain Variant."""

    nodes: Mapping[tuple[str, int], Sequence[fx.Node]] = field(repr=False, compare=False)  # in the order that they run

    def __reduce__(self) -> tuple[Any, ...]:
        return Variant, tuple(getattr(self, each.name) for each in fields(Variant))


def partition(stage: StageGraph, chunks: Sequence[int], defer_weights: bool, loss: LossConfig) -> Variant:
    """`defer_weights` gives the weight gradients a program of their own. The graph is left no longer functional."""
    results = [node for node in stage.graph.nodes if _is_forward_result(node, loss)]
    capturable = not any(host_values(stage.graph))
    assign_buffers(stage)

    def program_of(node: fx.Node) -> tuple[Role, int]:
        role = site(node).role
        role = Role.BACKWARD if role is Role.WEIGHT and not defer_weights else role
        return role, site(node).chunk if role.per_micro_batch else 0

    members: dict[tuple[Role, int], list[fx.Node]] = defaultdict(list)
    only_evaluated = set() if loss.is_of_records else _only_for_results(stage)
    last_read_in: dict[fx.Node, Role] = {}
    for node in stage.graph.nodes:
        program = program_of(node)
        if node not in only_evaluated:
            members[program].append(node)
        for source in node.all_input_nodes:
            last_read_in[source] = max(program[0], last_read_in.get(source, Role.SETUP))
    writer, setup = SourceWriter(), members[Role.SETUP, 0]
    programs = {("setup", 0): Program("setup", writer.setup(setup), count_ops(setup), (), ())}

    def add(kind: str, chunk: int | None, nodes: list[fx.Node], needed_later: Callable[[fx.Node], bool]) -> None:
        name = kind if chunk is None else f"{kind}_{chunk}"
        saved = [value(node) for node in nodes if chunk is not None and needed_later(node) and not site(node).last_only]
        programs[kind, chunk or 0] = Program(
            name,
            writer.function(name, nodes, needed_later),
            count_ops(nodes),
            tuple(_collective(node) for node in nodes if node.target in ops.COLLECTIVES),
            tuple(TensorSpec.of(tensor) for tensor in saved if isinstance(tensor, Tensor)),
        )

    def after(role: Role) -> Callable[[fx.Node], bool]:
        return lambda node: last_read_in.get(node, role) > role

    add("lr", None, members[Role.LR, 0], after(Role.LR))
    if loss.name == "loop":  # for the calls that add to a step which has begun
        add("prepare", None, without_clearing(members[Role.LR, 0]), after(Role.LR))
    if loss.reference == "start":
        add("prepare_reference", None, for_other_weights(stage, members[Role.LR, 0]), after(Role.LR))
    for chunk in chunks:
        for role in (Role.FORWARD, Role.BACKWARD, Role.WEIGHT)[: 2 + defer_weights]:
            add(role.name.lower(), chunk, members[role, chunk], after(role))
    add("optimizer", None, members[Role.OPTIMIZER, 0], after(Role.OPTIMIZER))
    evaluated = ancestors(results, within=lambda node: site(node).role.per_micro_batch)
    for chunk in chunks:
        add(
            "evaluate",
            chunk,
            [node for node in stage.graph.nodes if node in evaluated and site(node).chunk == chunk],
            lambda _: False,
        )
    buffers = {arguments(node)[0]: TensorSpec.of(value(node)) for node in setup if node.target is ops.read}
    trained = [(kind, chunk) for kind, chunk in programs if kind.upper() in Role.__members__]
    nodes = {(kind, chunk): members[Role[kind.upper()], chunk] for kind, chunk in trained}
    return GraphVariant(programs, writer.kernels, buffers, tuple(stage.buckets), stage.incoming, capturable, nodes)


def _is_forward_result(node: fx.Node, loss: LossConfig) -> bool:
    if node.target is ops.write:
        return arguments(node)[1].startswith(("send:activation:", RESULT))
    is_summed = node.target is ops.contribute and arguments(node)[0].args in _VALIDATED_SUMS
    return is_summed and not loss.reads_log_probabilities


def _only_for_results(stage: StageGraph) -> set[fx.Node]:
    """What a training step can leave out if nothing reads its forward's results."""
    writes = stage.graph.find_nodes(op="call_function", target=ops.write)
    found = {node for node in writes if arguments(node)[1].startswith(RESULT)}
    if not found or not any(bucket.parameters[0].trainable for bucket in stage.buckets):
        return set()
    for node in reversed(stage.graph.nodes):
        if site(node).role is Role.FORWARD and node.users and found.issuperset(node.users):
            found.add(node)
    return found


def _collective(node: fx.Node) -> Collective:
    x, group = arguments(node)[:2]
    return Collective(op_name(node.target), group, TensorSpec.of(value(x)), site(node).last_only)
