"""Hands the work between products and collectives to torch's native compiler."""

import operator
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, Role, site, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import activation, dropout, gradients, loss, shards
from meshwright.strategies.native import Region, outline
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import OpOverload, aten

# Several eager kernels each, so worth compiling even alone.
_COMPOUND = {activation.gelu, dropout.keep_mask, dropout.apply_mask}
_FUSIBLE: set[object] = {
    *_COMPOUND,
    *(activation.gelu_backward, gradients.bias_gradient, shards.zero_rows, ops.cast),
    *(aten.sum.dim_IntList, aten.mean.dim),
    *(aten.gelu.default, aten.gelu_backward.default, aten.silu.default, aten.masked_fill.Scalar),
}
# A CPU does better with torch's own norms, and with a loss that overwrites its logits, which a region cannot.
_FUSIBLE_ON_GPUS = {
    *(aten.native_layer_norm.default, aten.native_layer_norm_backward.default),
    *(shards.local_ids, loss.local_softmax, aten.unsqueeze.default, loss.summed_loss, loss.logit_gradient),
}
# By device: what may join a region, and the fewest ops that repay the cost of calling one.
WORTH_FUSING = {"cpu": (_FUSIBLE, 3), "cuda": (_FUSIBLE | _FUSIBLE_ON_GPUS, 2)}


class Inductor(NativePass):
    """Products and attention stay with their libraries, so weight gradients still add themselves in place."""

    name: ClassVar[str] = "inductor"
    runs_after: ClassVar[tuple[str, ...]] = (
        "fuse_elementwise_add_act",
        "fuse_all_reduce",
        "sharding",
        "overlap_communication",
    )

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder, regions = Builder(target.graph), []
        kernels, fewest = WORTH_FUSING[target.device]
        for node in [node for node in target.graph.nodes if node.target in kernels and isinstance(value(node), list)]:
            for part in sorted(node.users, reverse=True):  # no region may end between a kernel and its results
                node.append(part)
        for run, sinks in list(_runs(target.graph, kernels)):
            work = [node for node in run if node.target is not operator.getitem]
            if len(work) >= fewest or any(node.target in _COMPOUND for node in work):
                for sink in reversed(sinks):
                    if sink < run[-1]:
                        run[-1].append(sink)
                regions.append(outline(builder, run, "fused").target)
        distinct = {region for region in regions if isinstance(region, Region)}
        context.note(f"Stage {target.stage}: {len(regions)} regions, {len(distinct)} of them distinct.")


def _runs(graph: fx.Graph, kernels: set[object]) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Consecutive fusible nodes of one task and layer, and the nodes among them that only take results away."""
    run: list[fx.Node] = []
    sinks: list[fx.Node] = []
    for node in graph.nodes:
        here = site(node)
        if here.role < Role.FORWARD or node.target is ops.read:
            continue
        if node.target in (ops.contribute, ops.write):
            sinks.append(node)
            continue
        if node.target is operator.getitem and node.args[0] in run:
            run.append(node)
            continue
        fusible = here.role.per_micro_batch and not here.last_only and _is_fusible(node, kernels)
        if run and not (
            fusible
            and (here.role, here.chunk, here.layer) == (site(run[0]).role, site(run[0]).chunk, site(run[0]).layer)
        ):
            yield run, sinks
            run = []
        if not run:
            sinks = []
        if fusible:
            run.append(node)
    if run:
        yield run, sinks


def _is_fusible(node: fx.Node, kernels: set[object]) -> bool:
    pointwise = isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags
    return (pointwise or node.target in kernels) and all(
        isinstance(value(x), torch.Tensor) for x in node.all_input_nodes
    )
