"""Hands the work between products and collectives to torch's native compiler."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import fx

from meshwright.strategies import torch_private
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, Role, arguments, named, operands, site, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import (
    activation,
    decoding,
    divergence,
    dropout,
    exact,
    gated,
    gradients,
    loss,
    rms_norm,
    rotary,
    shards,
    sinks,
)
from meshwright.strategies.native import outline
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import OpOverload, aten

# Several eager kernels each, so worth compiling even alone.
_COMPOUND = {
    *(activation.gelu, dropout.keep_mask, dropout.apply_mask, gated.gated, gated.gated_backward),
    *(rms_norm.rms_norm, rms_norm.rms_norm_backward, rotary.rotary, rotary.rotary_backward),
    *(sinks.add_sinks, sinks.sink_gradient, decoding.decode),
}
_FUSIBLE: set[object] = {
    *_COMPOUND,
    *(activation.gelu_backward, gradients.bias_gradient, shards.zero_rows, ops.cast),
    *(aten.sum.dim_IntList, aten.mean.dim),
    *(aten.gelu.default, aten.gelu_backward.default, aten.silu.default, aten.masked_fill.Scalar),
}
# A CPU does better with torch's own norms, and with a loss that overwrites its logits, which a region cannot.
_FUSIBLE_ON_GPUS = {
    *(aten.native_layer_norm.default, aten.native_layer_norm_backward.default),
    *(torch_private.to_copy, aten.cat.default, shards.keep_on_first, shards.stack_shards, shards.local_rows),
    *(shards.local_ids, loss.local_softmax, aten.unsqueeze.default, loss.log_probabilities, loss.summed_loss),
    *(loss.summed_squares, loss.target_weights, loss.row_factors, loss.narrow_operands, loss.gradient_from_logits),
    *(loss.summed_hits, loss.weighted_sum, loss.counted_log_probabilities),
    *(divergence.local_divergence, divergence.divergences, divergence.row_operands, divergence.divergence_gradient),
    *(exact.add_pairs, exact.add_rest, exact.in_units),
}
# Each begins a region, and is worth one alone. Inductor would work out again, for every element, whatever the region
# had made for each row: in the loss, that is an exponential in float64.
_READ_ROW_FACTORS = {loss.gradient_from_logits, divergence.divergence_gradient}
_WORTH_IT_ALONE = {
    *(*_COMPOUND, *_READ_ROW_FACTORS, activation.gelu_backward, loss.local_softmax, divergence.local_divergence),
    *(exact.add_pairs, exact.add_rest, exact.in_units),
}
# By device: what may join a region, and the fewest ops that repay the cost of calling one.
WORTH_FUSING = {"cpu": (_FUSIBLE, 3), "cuda": (_FUSIBLE | _FUSIBLE_ON_GPUS, 2)}
_CUTS = {aten.split_with_sizes.default, aten.split.Tensor, aten.slice.Tensor}
_VIEWS = {*_CUTS, aten.reshape.default, aten.transpose.int, operator.getitem, ops.slot}
_NO_WORK = {*_VIEWS, *ops.COLLECTIVES, ops.wait}


class Inductor(NativePass):
    """Products and attention stay with their libraries, so weight gradients still add themselves in place."""

    name: ClassVar[str] = "inductor"
    runs_after: ClassVar[tuple[str, ...]] = (
        "fuse_elementwise_add_act",
        "fuse_all_reduce",
        "sharding",
        "offload",
        "overlap_communication",
    )

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder = Builder(target.graph)
        if target.gpu is not None:
            _keep_logits_for_their_gradient(builder)
        fuse = _fuse_runs if context.summation.fuses_neighbours else _fuse_each_alone
        regions = [call.target for call in fuse(builder, target)]
        context.note(f"Stage {target.at.pp}: {len(regions)} regions, {len(set(regions))} of them distinct.")


def _fuse_runs(builder: Builder, stage: StageGraph) -> Iterator[fx.Node]:
    kernels, fewest = WORTH_FUSING[stage.device]
    if stage.gpu is not None:
        _sum_biases_where_made(stage.graph, kernels)
    may_join = kernels | _CUTS
    for node in [node for node in stage.graph.nodes if node.target in may_join and isinstance(value(node), list)]:
        for part in sorted(node.users, reverse=True):  # no region may end between a kernel and its results
            node.append(part)
    for run, readers in list(_runs(stage.graph, kernels)):
        work = [node for node in run if node.target not in _VIEWS]
        if len(work) >= fewest or any(node.target in _COMPOUND | _READ_ROW_FACTORS for node in work):
            for reader in reversed(readers):
                if reader < run[-1]:
                    run[-1].append(reader)
            yield outline(builder, _with_cuts(builder, run), "fused")


def _fuse_each_alone(builder: Builder, stage: StageGraph) -> Iterator[fx.Node]:
    """A region is one op with all its results, used or not, so every layout compiles the same kernels.

    Routed rows stay out, as their number follows the layout, and so would the kernel that they get.
    """
    kernels = WORTH_FUSING[stage.device][0]
    for node in [node for node in stage.graph.nodes if node.target in kernels & _WORTH_IT_ALONE]:
        here = site(node)
        if not here.role.per_micro_batch or here.last_only or here.routed or not _is_fusible(node, kernels):
            continue
        if node.target is exact.add_rest and len(value(operands(node)[0])) == 1:  # it is a cast at most
            continue
        results = [node]
        if isinstance(value(node), list):
            with builder.after(node):
                parts = builder.unpack(node)
            for user in [user for user in node.users if user not in parts]:
                user.replace_all_uses_with(parts[arguments(user)[1]])
                stage.graph.erase_node(user)
            results = parts
        nodes = _with_cuts(builder, list(dict.fromkeys([node, *results])))
        yield outline(builder, nodes, "fused", [each for each in results if value(each) is not None])


def _keep_logits_for_their_gradient(builder: Builder) -> None:
    """The softmax's float32 terms then never reach memory."""
    for node in builder.graph.find_nodes(op="call_function", target=loss.logit_gradient):
        terms, slope, ids, factor, at_target = arguments(node)
        logits, _, _, tail, columns = arguments(operands(terms)[0])
        own = operands(operands(factor)[0])[0]
        with builder.before(node):
            narrow = builder.unpack(builder.call(loss.narrow_operands, own, ids, value(terms).dtype))
            gradient = builder.call(loss.gradient_from_logits, logits, tail, columns, *narrow, factor, at_target)
        node.replace_all_uses_with(gradient)
        for unused in filter(None, (node, terms, slope)):
            builder.graph.erase_node(unused)


def _sum_biases_where_made(graph: fx.Graph, kernels: set[object]) -> None:
    """A bias's gradient then comes from the kernel that makes the layer's, which need not be read again."""
    for node in graph.find_nodes(op="call_function", target=gradients.bias_gradient):
        if _is_fusible(source := operands(node)[0], kernels):
            source.append(node)
            node.meta["site"] = dataclasses.replace(site(node), role=site(source).role)


def _runs(graph: fx.Graph, kernels: set[object]) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Fusible nodes of one task with no other work between them, and the nodes among them that take results away."""
    run: list[fx.Node] = []
    readers: list[fx.Node] = []  # they move behind the region; a view joins it if a later member reads it
    for node in graph.nodes:
        here, sources = site(node), node.all_input_nodes
        if here.role < Role.FORWARD or node.target is ops.read:
            continue
        follows = any(x in run or x in readers for x in sources)
        if node.target is operator.getitem and sources[0] in run:
            run.append(node)
        elif node.target in (ops.contribute, ops.write) or (node.target in _VIEWS and follows):
            readers += [node] * bool(run)
        elif node.target not in _NO_WORK or follows:
            fusible = here.role.per_micro_batch and not here.last_only and _is_fusible(node, kernels)
            if run and (not fusible or _kind(node) != _kind(run[0]) or node.target in _READ_ROW_FACTORS):
                yield run, readers
                run, readers = [], []
            if fusible:
                run += [*sorted(_take_views(node, readers)), node]
    if run:
        yield run, readers


def _kind(node: fx.Node) -> tuple[Role, int, bool, bool]:
    return site(node).role, site(node).chunk, site(node).routed, site(node).counted


def _take_views(node: fx.Node, readers: list[fx.Node]) -> Iterator[fx.Node]:
    for source in node.all_input_nodes:
        if source in readers:
            readers.remove(source)
            parts = [part for part in source.users if part in readers] if isinstance(value(source), list) else []
            for part in parts:  # a region gives only tensors, so a split takes all its results along
                readers.remove(part)
            yield from (*_take_views(source, readers), source, *parts)


def _with_cuts(builder: Builder, run: list[fx.Node]) -> list[fx.Node]:
    """A region reads dense tensors. So it gets its own copy of the views that cut a part out of one."""
    inside, copies = set(run), dict[fx.Node, fx.Node]()

    def is_cut(node: fx.Node) -> bool:
        is_view = node.target in _VIEWS - {ops.slot} and node not in inside and site(node).role >= Role.FORWARD
        return is_view and ((node.target in _CUTS and not _takes_whole_rows(node)) or is_cut(operands(node)[0]))

    def own(node: fx.Node) -> fx.Node:
        if is_cut(node) and node not in copies:
            copies[node] = builder.copy(node, own, role=builder.site.role)
        return copies.get(node, node)

    for node in run:
        for source in node.all_input_nodes:
            with builder.before(node):
                node.replace_input_with(source, own(source))
    return sorted([*run, *copies.values()])


def _takes_whole_rows(cut: fx.Node) -> bool:
    """Such a part is dense. Left outside, it lets the regions of all the parts be one."""
    return named(cut)["dim"] % value(operands(cut)[0]).dim() == 0 and named(cut).get("step", 1) == 1


def _is_fusible(node: fx.Node, kernels: set[object]) -> bool:
    takes_any_rows = site(node).routed or site(node).counted
    if takes_any_rows and not kernels >= _FUSIBLE_ON_GPUS:  # a CPU gains too little for a slower start
        return False
    pointwise = isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags
    tensors = [value(x) for x in node.all_input_nodes]
    if node.target is aten.cat.default and all(x.target is ops.slot for x in node.all_input_nodes):
        return False  # it may be a view of a flat buffer
    return (pointwise or node.target in kernels) and all(
        isinstance(x, torch.Tensor) and not x.is_complex() for x in (*tensors, *_first_result(node))
    )


def _first_result(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in (value(node) if isinstance(value(node), list) else [value(node)]) if x is not None][:1]
