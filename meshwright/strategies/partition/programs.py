"""Cuts a joint graph into one program for each role and chunk."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor, fx

from meshwright.strategies.differentiate.update import LOSS_SUM
from meshwright.strategies.ir import ops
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
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.partition.buffers import assign_buffers
from meshwright.strategies.partition.codegen import SourceWriter
from meshwright.strategies.plan import Collective, Program, Variant


@dataclass(frozen=True)
class GraphVariant(Variant):
    """Keeps each training program's nodes, for the cost model. Ranks are sent a plain Variant."""

    nodes: Mapping[tuple[str, int], Sequence[fx.Node]] = field(repr=False, compare=False)  # in the order that they run

    def __reduce__(self) -> tuple[Any, ...]:
        return Variant, tuple(getattr(self, each.name) for each in fields(Variant))


def partition(stage: StageGraph, chunks: Sequence[int], defer_weights: bool) -> Variant:
    """`defer_weights` gives the weight gradients a program of their own. The graph is left no longer functional."""
    results = [node for node in stage.graph.nodes if _is_forward_result(node)]
    capturable = not any(host_values(stage.graph))
    assign_buffers(stage)

    def program_of(node: fx.Node) -> tuple[Role, int]:
        role = site(node).role
        role = Role.BACKWARD if role is Role.WEIGHT and not defer_weights else role
        return role, site(node).chunk if role.per_micro_batch else 0

    members: dict[tuple[Role, int], list[fx.Node]] = defaultdict(list)
    for node in stage.graph.nodes:
        members[program_of(node)].append(node)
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
        return lambda node: any(program_of(user)[0] > role for user in node.users)

    add("lr", None, members[Role.LR, 0], after(Role.LR))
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
    nodes = {(kind, chunk): members[Role[kind.upper()], chunk] for kind, chunk in programs if kind != "evaluate"}
    return GraphVariant(programs, writer.kernels, buffers, tuple(stage.buckets), stage.incoming, capturable, nodes)


def _is_forward_result(node: fx.Node) -> bool:
    if node.target is ops.write:
        return arguments(node)[1].startswith("send:activation:")
    return node.target is ops.contribute and arguments(node)[0].args == (LOSS_SUM,)


def _collective(node: fx.Node) -> Collective:
    x, group = arguments(node)[:2]
    return Collective(op_name(node.target), group, TensorSpec.of(value(x)), site(node).last_only)
