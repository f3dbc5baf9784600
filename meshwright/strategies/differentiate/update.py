"""The once-a-step end of a joint graph: gradients summed in buckets and reduced, the norm, and the update."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from meshwright.strategies.differentiate.local import SCALAR, LocalBuilder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, Role, Site, TensorSpec, arguments, prune
from meshwright.strategies.ir.mesh import AXES, EXPERTS, WORLD, Mesh, Partial, Placements, splits_batch, stage_group
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.ir.stage_graph import Bucket, Parameter, StageGraph
from meshwright.strategies.kernels import exact, experts
from meshwright.strategies.kernels import loss as loss_kernels
from meshwright.strategies.kernels.shards import keep_on_first
from meshwright.strategies.torch_private import aten

EXPERT_METRICS = ("expert_load/{}", "idle_experts/{}")
LOSS_SCALE_HISTORY = "loss_scale_history"


def view_parameter(builder: LocalBuilder, parameter: Parameter) -> fx.Node:
    """A parameter's local weights. `regroup` points the view at its bucket."""
    shape = parameter.placements.local_shape(parameter.shape, builder.stage.at)
    with builder.at(module=parameter.name):
        view = builder.call(ops.slot, None, 0, shape, val=TensorSpec(shape, parameter.dtype).empty())
    view.meta.update(parameter=parameter.name, placements=parameter.placements)
    return view


def read_loss_scale(builder: LocalBuilder, loss: fx.Node) -> fx.Node | None:
    if loss.target is not ops.scale_loss:
        return None
    history = builder.read(LOSS_SCALE_HISTORY, TensorSpec((2,), torch.float64), Role.SETUP)
    with builder.at(role=Role.LR):
        return builder.call(loss_kernels.current_loss_scale, history, arguments(loss)[1])


def emit_update(
    builder: LocalBuilder,
    parameters: Sequence[Parameter],
    gradients: dict[str, tuple[Placements, list[fx.Node]]],
    model: ModelGraph,
    loss_scale: fx.Node | None,
) -> None:
    """`gradients` gives each parameter's terms and their placements. Each parameter starts in a bucket of its own."""
    stage, objective, buckets = builder.stage, model.objective(), []
    for parameter in parameters:
        placed, terms = gradients[parameter.name]
        for term in terms:
            with builder.after(term):
                builder.call(ops.contribute, None, term, 0, val=None).meta["parameter"] = parameter.name
        reductions = _groups_of_sum(placed, stage.mesh)
        if len(parameter.stages) > 1 and parameter.trainable:
            reductions.append(stage_group(parameter.stages))
        buckets.append(Bucket.pack([parameter], tuple(reductions), stage.mesh, stage.at))
    with builder.at(role=Role.LR):
        rate = builder.call(ops.learning_rate, builder.read("step", None, Role.LR))
        builder.call(ops.write, rate, "lr")
    with builder.at(role=Role.OPTIMIZER):
        sums = [builder.call(aten.reshape.default, _own_sum(builder, each.name, 1), []) for each in objective]
        if levels := stage.square_levels:
            parts = builder.unpack(builder.call(aten.unbind.int, builder.call(ops.square_sum, [], levels=levels)))
        else:
            parts = [builder.call(ops.square_sum, [])]
        totals = builder.call(aten.stack.default, [*parts, *sums])
        if stage.mesh.size > 1:
            totals = builder.collective(ops.all_reduce, totals, WORLD)
        squares, *sums = builder.unpack(builder.call(aten.unbind.int, totals))
        if levels:
            squares = builder.call(
                exact.squared_norm, builder.call(aten.narrow.default, totals, 0, 0, len(levels)), levels
            )
            sums = sums[len(levels) - 1 :]
        norm = builder.call(aten.sqrt.default, squares)
        if loss_scale is not None:
            norm = builder.call(aten.div.Tensor, norm, loss_scale)
        for (name, _, divisor), total in zip(objective, sums, strict=True):
            share = builder.read(f"per:{divisor}", SCALAR, Role.LR)
            builder.call(ops.write, builder.call(aten.mul.Tensor, total, share), name)
        builder.call(ops.write, norm, "grad_norm")
        loads = _report_expert_load(builder, model.expert_layers())
        builder.call(ops.update, [], [], rate, norm, loss_scale, val=[])
        for name, variable in model.variables.items():
            builder.call(ops.advance, loads[variable.sum], name, val=None)
        if loss_scale is not None:
            history = arguments(loss_scale)[0]
            builder.call(ops.write, loss_scale, "loss_scale")
            builder.call(
                ops.assign, history, builder.call(loss_kernels.next_loss_scale, history, norm, arguments(model.loss)[2])
            )
    regroup(stage, buckets)


def _groups_of_sum(placed: Placements, mesh: Mesh) -> list[str]:
    partial = [axis for axis in AXES if isinstance(placed[axis], Partial)]
    if EXPERTS in placed.shards():
        return [mesh.expert_group] if partial and mesh.group_size(mesh.expert_group) > 1 else []
    return list(dict.fromkeys(mesh.data_group if splits_batch(axis) else axis for axis in partial))


def _report_expert_load(builder: LocalBuilder, layers: Mapping[str, int]) -> dict[str, fx.Node]:
    """Returns each mixture's counts."""
    if not layers:
        return {}
    counts = builder.call(aten.cat.default, [_own_sum(builder, *layer) for layer in layers.items()])
    if builder.stage.mesh.size > 1:
        counts = builder.collective(ops.all_reduce, counts, WORLD)
    by_layer = builder.unpack(builder.call(aten.split_with_sizes.default, counts, list(layers.values())))
    for name, own in zip(layers, by_layer, strict=True):
        for metric, figure in zip(EXPERT_METRICS, builder.unpack(builder.call(experts.load, own)), strict=True):
            builder.call(ops.write, figure, metric.format(name))
    return dict(zip(layers, by_layer, strict=True))


def _own_sum(builder: LocalBuilder, name: str, size: int) -> fx.Node:
    """This rank's share of a sum over the step. Ranks that hold copies of it leave it to the first."""
    with builder.before(next(iter(builder.graph.nodes))):
        buffer = builder.read(f"sum:{name}", TensorSpec((size,), torch.float64), Role.SETUP)
    contributions = []
    for _, term, placed in (each for each in builder.sums if each[0] == name):
        with builder.after(term):
            for axis in builder.stage.mesh.split_axes:
                if not isinstance(placed[axis], Partial):
                    term = builder.call(keep_on_first, term, builder.coordinates[axis])
            contributions.append(builder.call(ops.contribute, buffer, term, 0))
    return builder.call(ops.collect, buffer, contributions)


def only_node(stage: StageGraph, op: Any) -> fx.Node:
    (node,) = stage.graph.find_nodes(op="call_function", target=op)
    return node


def parameter_nodes(stage: StageGraph, op: Any) -> dict[str, list[fx.Node]]:
    """Each parameter's views (`ops.slot`) or gradient terms (`ops.contribute`), in graph order."""
    found: dict[str, list[fx.Node]] = {}
    for node in stage.graph.find_nodes(op="call_function", target=op):
        if "parameter" in node.meta:
            found.setdefault(node.meta["parameter"], []).append(node)
    return found


def regroup(stage: StageGraph, buckets: Sequence[Bucket]) -> None:
    """Lays the parameters out in these unsharded buckets, with one reduction for each bucket and group."""
    builder = Builder(stage.graph)
    views, terms = parameter_nodes(stage, ops.slot), parameter_nodes(stage, ops.contribute)
    squares, update = only_node(stage, ops.square_sum), only_node(stage, ops.update)
    weights, gradients, top = [], dict[int, fx.Node](), next(iter(stage.graph.nodes))
    for index, bucket in enumerate(buckets):
        with builder.before(top), builder.at(Site()):
            flat = TensorSpec((bucket.size,), bucket.dtype).empty()
            weights.append(builder.call(ops.read, f"weights:{index}", val=flat))
            sums = flat.double() if stage.square_levels else flat
            buffer = builder.call(ops.read, f"gradients:{index}", val=sums)  # a frozen bucket's is pruned
        contributions = []
        for slot in bucket.slots:
            for view in views.get(slot.parameter.name, []):
                view.args = (weights[-1], slot.offset, slot.held_shape)
            for term in terms.get(slot.parameter.name, []):
                term.args = (buffer, term.args[1], slot.offset)
                contributions.append(term)
        with builder.before(squares, module=f"bucket.{index}"):
            total = builder.call(ops.collect, buffer, contributions)
            for group in bucket.reductions:
                total = builder.collective(ops.all_reduce, total, group)
        if bucket.updated_here:
            gradients[index] = total
    stage.buckets = list(buckets)
    set_update_operands(stage, weights, list(map(gradients.get, range(len(buckets)))))
    assert not update.users, "buckets cannot be regrouped once they are sharded"
    prune(stage.graph)


def set_update_operands(stage: StageGraph, weights: Sequence[fx.Node], gradients: Sequence[fx.Node | None]) -> None:
    update = only_node(stage, ops.update)
    only_node(stage, ops.square_sum).args = (list(gradients),)
    update.args = (list(weights), list(gradients), *update.args[2:])
    update.meta["val"] = [node.meta["val"] for node in weights]
