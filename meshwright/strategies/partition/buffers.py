"""The last rewrite: gradient sums move into their buffers, and ops overwrite inputs that nothing else needs."""

import dataclasses
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, Role, Site, arguments, freeze, operands, replace_inputs, site, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels.cpu import units  # noqa: F401 (no graph names its kernel before this rewrite)
from meshwright.strategies.kernels.gradients import add_on_arrival_
from meshwright.strategies.kernels.traits import ADDING, FRESH, IN_PLACE
from meshwright.strategies.partition.lasting import KEEPS_CASTS, keep_casts_and_views
from meshwright.strategies.partition.scratch import zero_only_the_rest
from meshwright.strategies.torch_private import aten

IN_PLACE[aten.zeros_like.default] = aten.zero_.default
FRESH.update({aten.linear.default, aten.matmul.default, aten.add.Tensor, aten.add_.Tensor, aten.stack.default})
FRESH.update({aten.native_layer_norm_backward.default, aten.zero_.default, ops.collect, ops.wait, ops.update})


def assign_buffers(stage: StageGraph) -> None:
    for ops_of_step, rewrite in _STEPS:
        for node in [node for node in stage.graph.nodes if node.target in ops_of_step]:
            rewrite(node, stage)
    _use_buffers_as_sums(stage)
    if stage.device in KEEPS_CASTS:
        keep_casts_and_views(stage)


def _add_in_place(add: fx.Node, stage: StageGraph) -> None:
    if len(pair := operands(add)) == 2 and not add.kwargs:
        for spare, other in (pair, pair[::-1]):
            if _is_spare(spare, add) and freeze(spare) == freeze(add):
                add.target, add.args = aten.add_.Tensor, (spare, other)
                return


def _overwrite_first(node: fx.Node, stage: StageGraph) -> None:
    if _is_spare(operands(node)[0], node) and not node.kwargs:
        node.target = IN_PLACE[node.target]


def _gather_into_buffer(assign: fx.Node, stage: StageGraph) -> None:
    buffer, x = operands(assign)
    if x.target is ops.wait and (gather := operands(x)[0]).target is ops.all_gather:
        gather.args = (*gather.args, buffer)
        stage.graph.erase_node(assign)


def _copy_if_still_needed(reduce: fx.Node, stage: StageGraph) -> None:
    """Transports reduce in place."""
    if not _is_spare(x := operands(reduce)[0], reduce):
        with (builder := Builder(stage.graph)).before(reduce):
            reduce.update_arg(0, builder.call(aten.clone.default, x))


def _use_buffers_as_sums(stage: StageGraph) -> None:
    """One that lasts for the run is cleared as each step begins."""
    builder, sums = Builder(stage.graph), stage.graph.find_nodes(op="call_function", target=ops.collect)
    buffers = {collect: arguments(collect)[0] for collect in sums}
    for collect, buffer in buffers.items():
        if site(buffer).role is Role.SETUP:
            with builder.before(collect), builder.at(Site(role=Role.LR)):
                builder.call(aten.zero_.default, buffer, val=None)
    replace_inputs((user for collect in sums for user in collect.users), buffers)
    for collect in sums:
        stage.graph.erase_node(collect)


def _add_into_buffer(node: fx.Node, stage: StageGraph) -> None:
    builder = Builder(stage.graph)
    buffer, term, offset = arguments(node)
    with builder.before(node, role=Role.SETUP, when_idle=False):
        view = builder.call(ops.slot, buffer, offset, tuple(value(term).shape))
    setting = stage.gpu.capability if stage.gpu else None, value(term).dtype, value(buffer).dtype
    kernel = next((form for form, fits in ADDING.get(term.target, ()) if fits(*setting)), None)
    if buffer.meta.get("on_host"):
        node.target, node.args = ops.add_on_host, (view, term)
        for each in (node, term):
            each.meta["site"] = dataclasses.replace(site(each), when_idle=False)
    elif kernel is not None and len(term.users) == 1:
        node.target, node.args = kernel, (view, *term.args)
        builder.graph.erase_node(term)
    elif term.target is ops.wait and site(term).when_idle:
        node.target, node.args = add_on_arrival_, (view, *term.args)
        node.meta["site"] = dataclasses.replace(site(node), when_idle=True)
        builder.graph.erase_node(term)
    else:
        node.target, node.args = aten.add_.Tensor, (view, term)
        node.meta["site"] = dataclasses.replace(site(node), when_idle=False)  # the work is done by now


def _view_if_adjacent(cat: fx.Node, stage: StageGraph) -> None:
    """Parameters that lie end to end in a flat buffer are joined already."""
    parts = operands(cat)
    if len(cat.args) == 1 and not cat.kwargs and all(part.target is ops.slot for part in parts):
        starts = [arguments(part)[:2] for part in parts]
        if _end_to_end(starts, parts):
            cat.target, cat.args = ops.slot, (*starts[0], tuple(value(cat).shape))
            for part in parts:
                if not part.users:
                    cat.graph.erase_node(part)


def _contribute_whole_if_adjacent(split: fx.Node, stage: StageGraph) -> None:
    """Their gradients then need no cutting apart, so one product adds them all."""
    whole, sizes, *dim = arguments(split)
    parts = sorted(split.users, key=lambda part: arguments(part)[1])
    terms = [user for part in parts for user in part.users]
    if dim or not len(sizes) == len(parts) == len(terms) or any(term.target is not ops.contribute for term in terms):
        return
    if _end_to_end([arguments(term)[::2] for term in terms], parts):
        terms[0].update_arg(1, whole)
        terms[0].meta["site"] = dataclasses.replace(site(terms[0]), when_idle=all(site(x).when_idle for x in terms))
        for term in terms[1:]:
            term.replace_all_uses_with(terms[0])
        for node in (*terms[1:], *parts, split):
            split.graph.erase_node(node)


def _end_to_end(starts: Sequence[tuple[Any, ...]], parts: Sequence[fx.Node]) -> bool:
    """`starts` has each part's flat buffer and offset."""
    ends = [(flat, offset + value(part).numel()) for part, (flat, offset) in zip(parts, starts, strict=True)]
    return list(starts[1:]) == ends[:-1]


def _scatter_in_place(scatter: fx.Node, stage: StageGraph) -> None:
    """Only a bucket's gradients: a shard of an activation would keep the whole of it alive until backward."""
    (x,) = operands(scatter)
    total = operands(x)[0] if x.target is aten.reshape.default else x
    if total.target is ops.collect and len(total.users) == 1:
        scatter.args = (*scatter.args, True)


def _is_spare(x: fx.Node, user: fx.Node) -> bool:
    """Whether `user` may overwrite `x`: it is the only reader, and runs no more often than `x` is made."""
    if x.target is aten.reshape.default:
        return len(x.users) == 1 and site(x).role is site(user).role and _is_spare(operands(x)[0], x)
    maker = operands(x)[0] if x.target is operator.getitem else x
    made, used = site(x).role, site(user).role
    return maker.target in FRESH and len(x.users) == 1 and (made is used or made >= Role.FORWARD)


_STEPS: list[tuple[Container[Any], Callable[[fx.Node, StageGraph], None]]] = [
    ({aten.split_with_sizes.default}, _contribute_whole_if_adjacent),
    ({aten.cat.default}, _view_if_adjacent),
    ({aten.add.Tensor}, _add_in_place),
    (IN_PLACE, _overwrite_first),
    ({ops.contribute}, _add_into_buffer),
    ({aten.zeros.default}, zero_only_the_rest),
    ({ops.assign}, _gather_into_buffer),
    ({ops.reduce_scatter}, _scatter_in_place),
    ({ops.all_reduce}, _copy_if_still_needed),
]
