"""Starts each collective once its input is ready, and waits for it only where its result is first used."""

import dataclasses
import itertools
import operator
from typing import ClassVar

from torch import fx

from meshwright.strategies.differentiate.update import parameter_nodes
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Role, arguments, operands, shape_of, site
from meshwright.strategies.ir.mesh import EXPERTS, spans_stages
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import routing, shards
from meshwright.strategies.passes.base import PassBase, PassContext, PassLevel, PassType
from meshwright.strategies.torch_private import aten

# Cheap ops that ready a collective's input, and so move with it.
_PREPARES = {
    aten.add.Tensor,
    aten.reshape.default,
    ops.cast,
    ops.collect,
    operator.getitem,
    shards.stack_shards,
    shards.pad_shard,
    aten.index_select.default,
    routing.rows_of_pairs,
}


class OverlapCommunication(PassBase):
    """No node moves by more than a layer, so memory grows by little more than one layer's weights and gradients."""

    name: ClassVar[str] = "overlap_communication"
    type: ClassVar[PassType] = PassType.COMMUNICATION
    keeps_bits: ClassVar[bool] = True
    level: ClassVar[PassLevel] = PassLevel.PROGRAM
    runs_after: ClassVar[tuple[str, ...]] = ("fuse_all_reduce", "sharding", "offload")

    def apply(self, target: StageGraph, context: PassContext) -> None:
        starts = [node for node in target.graph.nodes if node.target in ops.COLLECTIVES]
        moved: set[fx.Node] = set()
        for start in starts:
            _hoist(start, moved)
        for start in starts:
            (wait,) = start.users
            _sink(wait)
        _prefetch_weights([node for node in starts if site(node).role.per_micro_batch and _gathers_weights(node)])
        exchanges = [node for node in starts if node.target is ops.all_to_all and site(node).role is Role.BACKWARD]
        along_sequence = [node for node in starts if _exchanges_keys(node)]
        _prefetch_keys([node for node in along_sequence if node.target is ops.all_gather])
        returning = {node for node in along_sequence if node.target is ops.reduce_scatter}
        _put_off_weight_gradients(_widest(exchanges) | returning, len(target.layers))
        scatters = [node for node in starts if _feeds_only_a_sum(node)]
        _put_off_gradient_sums(scatters)
        if target.gpu is not None and target.mesh.pp > 1:
            _leave_last_sums_running(scatters)
        if exchanges and target.device == "cpu":
            _leave_for_idle_times(target)
        knows_last = context.config.loss.name != "loop"  # a script may always add to the step
        early = sum(knows_last and _start_during_backward(x) for x in starts if site(x).role is Role.OPTIMIZER)
        overlapped = sum(start.next not in start.users for start in starts)
        if overlapped:
            context.note(
                f"Stage {target.at.pp}: {overlapped} of {len(starts)} collectives run beside other work, "
                f"{early} of them from the last backward on."
            )


def _task(node: fx.Node) -> tuple[Role, int]:
    return site(node).role, site(node).chunk


def _hoist(node: fx.Node, moved: set[fx.Node]) -> None:
    """Moves a node up to its last input, if its own task makes one. Moved nodes keep their order."""
    inputs = [source for source in node.all_input_nodes if _task(source) == _task(node)]
    for source in inputs:
        if source.target in _PREPARES and source not in moved:
            _hoist(source, moved)
    if inputs:
        anchor = max(node.all_input_nodes)
        while anchor.next in moved and anchor.next is not node:
            anchor = anchor.next
        if anchor.next is not node:
            anchor.append(node)
        moved.add(node)


def _sink(node: fx.Node) -> None:
    """Moves a node down to its first use, behind what only puts travelled rows in their places."""
    for user in list(node.users):
        is_view = user.target is aten.reshape.default and node.target is routing.rows_to_tokens
        if user.target is shards.join_shards and all(site(each).role is Role.WEIGHT for each in user.users):
            _sink(user)  # a product's input that was gathered again
        elif (user.target is routing.rows_to_tokens or is_view) and all(
            _task(each) == _task(user) for each in user.users
        ):
            _sink(user)
    if (first_use := min(node.users)) is not node.next:
        first_use.prepend(node)


def _by_layer(starts: list[fx.Node]) -> list[list[fx.Node]]:
    return [
        list(group)
        for _, group in itertools.groupby(
            starts, key=lambda node: (site(node).chunk, site(node).layer, site(node).role is Role.FORWARD)
        )
    ]


def _gathers_weights(start: fx.Node) -> bool:
    shard = operands(start)[0]
    return site(operands(shard)[0] if shard.target is ops.cast else shard).role is Role.SETUP


def _prefetch_weights(gathers: list[fx.Node]) -> None:
    """A layer's gathers start when the layer before it has its first weights."""
    for earlier, later in itertools.pairwise(_by_layer(gathers)):
        (anchor,) = earlier[0].users
        if _task(anchor) == _task(later[0]):
            for gather in reversed(later):
                anchor.append(gather)
                if (shard := operands(gather)[0]).target is ops.cast:
                    anchor.append(shard)


def _feeds_only_a_sum(start: fx.Node) -> bool:
    return start.target is ops.reduce_scatter and [user.target for wait in start.users for user in wait.users] == [
        ops.contribute
    ]


def _put_off_gradient_sums(scatters: list[fx.Node]) -> None:
    """A layer's scattered gradient is added up when the next layer's is ready to leave, and the last at the end."""
    layers = _by_layer(scatters)
    anchors = [later[-1] for later in layers[1:]] + [_after_backward(last[-1]) for last in layers[-1:]]
    for starts, anchor in zip(layers, anchors, strict=True):
        for start in starts:
            (wait,) = start.users
            for node in (wait, *wait.users):
                anchor.prepend(node)


def _leave_last_sums_running(scatters: list[fx.Node]) -> None:
    """A chunk may have one layer, so its last gradient travels beside the next forward, and is added up after it."""
    last_layers = {site(starts[0]).chunk: starts for starts in _by_layer(scatters)}
    for wait in (wait for starts in last_layers.values() for start in starts for wait in start.users):
        wait.meta["site"] = dataclasses.replace(site(wait), when_idle=True)


def _after_backward(node: fx.Node) -> fx.Node:
    while site(node).role.per_micro_batch:
        node = node.next
    return node


def _is_handed_on(exchange: fx.Node) -> bool:
    """By a relay within its node, which is soon done."""
    return arguments(exchange)[1].startswith(f"{EXPERTS}[")


def _exchanges_keys(start: fx.Node) -> bool:
    """Whether it gathers keys or values again under cp, or returns their gradients."""
    is_over_cp = site(start).role is Role.BACKWARD and arguments(start)[1] == "cp"
    return is_over_cp and not _gathers_weights(start) and not _feeds_only_a_sum(start)


def _prefetch_keys(gathers: list[fx.Node]) -> None:
    """Those that forward has kept start to travel when their layer's backward begins."""
    firsts: dict[tuple[int, int], fx.Node] = {}
    for node in gathers[0].graph.nodes if gathers else ():
        if site(node).role is Role.BACKWARD and node.target is not ops.all_gather:
            firsts.setdefault((site(node).chunk, site(node).layer), node)
    for gather in gathers:
        first = firsts[site(gather).chunk, site(gather).layer]
        if site(operands(gather)[0]).role is Role.FORWARD and first < gather:
            first.prepend(gather)


def _widest(exchanges: list[fx.Node]) -> set[fx.Node]:
    """Narrow rows arrive soon anyway."""
    widths = {start: shape_of(operands(start)[0])[-1] for start in exchanges if not _is_handed_on(start)}
    widest = max(widths.values(), default=0)
    return {start for start in widths if widths[start] == widest}


def _put_off_weight_gradients(wide: set[fx.Node], layers: int) -> None:
    """These collectives of backward get the weight gradients before them to run beside."""
    for start in sorted(wide):
        here, node = site(start), start.prev
        while site(node).role is not Role.FORWARD and wide.isdisjoint(node.all_input_nodes):
            earlier, there = node.prev, site(node)
            if there.role is Role.WEIGHT:
                if there.chunk != here.chunk or there.layer > min(here.layer + 1, layers - 1):
                    break
                start.append(node)
            node = earlier


def _leave_for_idle_times(stage: StageGraph) -> None:
    """A CPU rank that waits for one with busier experts does weight gradients meanwhile; the other puts its own off.

    Only of parameters with one term, whose sums then keep their order. The operands last a micro-batch longer.
    """
    for term, *others in parameter_nodes(stage, ops.contribute).values():
        here, lasts = site(term), site(operands(term)[0]).role is Role.SETUP
        if lasts and not others and here.role is Role.WEIGHT and 0 <= here.layer < len(stage.layers):
            term.meta["site"] = dataclasses.replace(here, when_idle=True)


def _start_during_backward(start: fx.Node) -> bool:
    """A bucket's first reduction starts in the last micro-batch's backward, once the bucket is complete.

    Not between stages: the last stage would wait there for the first, which waits for its gradient.
    """
    chain = [start, operands(start)[0]]
    if chain[-1].target is aten.reshape.default:
        chain.append(operands(chain[-1])[0])
    if (
        chain[-1].target is not ops.collect
        or spans_stages(arguments(start)[1])
        or not (terms := arguments(chain[-1])[1])
        or any(site(term).when_idle for term in terms)
    ):
        return False
    last = max(terms)
    role, chunk = max(site(term).role for term in terms), min(site(term).chunk for term in terms)
    for node in chain:
        last.append(node)
        node.meta["site"] = dataclasses.replace(site(node), last_only=True, role=role, chunk=chunk)
    return True
