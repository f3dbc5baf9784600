"""The last rewrite: gradient sums move into their buffers, and ops overwrite inputs that nothing else needs."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, Role, Site, arguments, freeze, operands, site, value
from meshwright.strategies.ir.stage_graph import Gpu, StageGraph
from meshwright.strategies.kernels import gradients, loss, shards
from meshwright.strategies.kernels.cpu import product
from meshwright.strategies.kernels.cpu.cross_entropy import row_loss, row_loss_
from meshwright.strategies.kernels.cpu.rms_norm import native_rms_norm_backward
from meshwright.strategies.kernels.wide_linear import wide_linear
from meshwright.strategies.torch_private import aten

_ADDS_ITSELF: dict[Any, Any] = {
    gradients.weight_gradient: gradients.add_weight_gradient_,
    product.native_weight_gradient: product.add_native_weight_gradient_,
    gradients.embedding_gradient: gradients.add_embedding_gradient_,
}
_OVERWRITES_FIRST: dict[Any, Any] = {
    loss.local_softmax: loss.local_softmax_,
    loss.logit_gradient: loss.logit_gradient_,
    row_loss: row_loss_,
}
# Ops whose results share memory with nothing else.
_FRESH = {
    *(aten.linear.default, aten.matmul.default, aten.add.Tensor, aten.add_.Tensor, aten.stack.default),
    *(aten.native_layer_norm_backward.default, shards.zero_rows, ops.collect, ops.wait),
    *(loss.local_softmax, loss.local_softmax_, ops.adamw, wide_linear, native_rms_norm_backward),
    *(product.native_linear, product.native_matmul),
}


def assign_buffers(stage: StageGraph) -> None:
    builder = Builder(stage.graph)
    for split in stage.graph.find_nodes(op="call_function", target=aten.split_with_sizes.default):
        _contribute_whole_if_adjacent(split)
    for node in list(stage.graph.nodes):
        if node.target is ops.contribute:
            _add_into_buffer(builder, node, stage.gpu)
        elif node.target is aten.add.Tensor and len(operands(node)) == 2 and not node.kwargs:
            spare = [x for x in operands(node) if _is_spare(x, node) and freeze(x) == freeze(node)]
            if spare:
                node.target, node.args = (
                    aten.add_.Tensor,
                    tuple(sorted(operands(node), key=lambda x: x is not spare[0])),
                )
        elif node.target is ops.assign and operands(node)[1].target is ops.wait:
            buffer, wait = operands(node)
            if (gather := operands(wait)[0]).target is ops.all_gather:
                gather.args = (*gather.args, buffer)
                stage.graph.erase_node(node)
        elif node.target in _OVERWRITES_FIRST and _is_spare(operands(node)[0], node):
            node.target = _OVERWRITES_FIRST[node.target]
        elif node.target is aten.cat.default:
            _view_if_adjacent(node)
        elif node.target is ops.reduce_scatter and _may_scatter_in_place(node):
            node.args = (*node.args, True)
        elif node.target is ops.all_reduce and not _is_spare(operands(node)[0], node):  # transports reduce in place
            with builder.before(node):
                node.update_arg(0, builder.call(aten.clone.default, operands(node)[0]))
    for node in stage.graph.find_nodes(op="call_function", target=ops.collect):
        buffer = operands(node)[0]
        if site(buffer).role is Role.SETUP:
            with builder.before(node), builder.at(Site(role=Role.LR)):
                builder.call(aten.zero_.default, buffer, val=None)
        node.replace_all_uses_with(buffer)
        stage.graph.erase_node(node)


def _add_into_buffer(builder: Builder, node: fx.Node, gpu: Gpu | None) -> None:
    buffer, term, offset = arguments(node)
    with builder.before(node, role=Role.SETUP):
        view = builder.call(ops.slot, buffer, offset, tuple(value(term).shape))
    kernel, types = _ADDS_ITSELF.get(term.target), (value(term).dtype, value(buffer).dtype)
    if types[0] != types[1]:
        widens = gpu is not None and gpu.capability >= 8 and (types[0].itemsize, types[1]) == (2, torch.float32)
        kernel = gradients.add_low_weight_gradient_ if widens and term.target is gradients.weight_gradient else None
    if kernel is not None and len(term.users) == 1:
        node.target, node.args = kernel, (view, *term.args)
        builder.graph.erase_node(term)
    else:
        node.target, node.args = aten.add_.Tensor, (view, term)


def _view_if_adjacent(cat: fx.Node) -> None:
    """Parameters that lie end to end in a flat buffer are joined already."""
    parts = operands(cat)
    if len(cat.args) == 1 and not cat.kwargs and all(part.target is ops.slot for part in parts):
        starts = [arguments(part)[:2] for part in parts]
        if _end_to_end(starts, parts):
            cat.target, cat.args = ops.slot, (*starts[0], tuple(value(cat).shape))
            for part in parts:
                if not part.users:
                    cat.graph.erase_node(part)


def _contribute_whole_if_adjacent(split: fx.Node) -> None:
    """Their gradients then need no cutting apart, so one product adds them all."""
    whole, sizes, *dim = arguments(split)
    parts = sorted(split.users, key=lambda part: arguments(part)[1])
    terms = [user for part in parts for user in part.users]
    if dim or not len(sizes) == len(parts) == len(terms) or any(term.target is not ops.contribute for term in terms):
        return
    if _end_to_end([arguments(term)[::2] for term in terms], parts):
        terms[0].update_arg(1, whole)
        for term in terms[1:]:
            term.replace_all_uses_with(terms[0])
        for node in (*terms[1:], *parts, split):
            split.graph.erase_node(node)


def _end_to_end(starts: Sequence[tuple[Any, ...]], parts: Sequence[fx.Node]) -> bool:
    """`starts` has each part's flat buffer and offset."""
    ends = [(flat, offset + value(part).numel()) for part, (flat, offset) in zip(parts, starts, strict=True)]
    return list(starts[1:]) == ends[:-1]


def _may_scatter_in_place(scatter: fx.Node) -> bool:
    """Only a bucket's gradients: a shard of an activation would keep the whole of it alive until backward."""
    (x,) = operands(scatter)
    total = operands(x)[0] if x.target is aten.reshape.default else x
    return total.target is ops.collect and len(total.users) == 1


def _is_spare(x: fx.Node, user: fx.Node) -> bool:
    """Whether `user` may overwrite `x`: it is the only reader, and runs no more often than `x` is made."""
    if x.target is aten.reshape.default:
        return len(x.users) == 1 and site(x).role is site(user).role and _is_spare(operands(x)[0], x)
    maker = operands(x)[0] if x.target is operator.getitem else x
    made, used = site(x).role, site(user).role
    return maker.target in _FRESH and len(x.users) == 1 and (made is used or made >= Role.FORWARD)
