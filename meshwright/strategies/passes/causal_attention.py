"""Binds causal attention to compiled kernels that skip the hidden scores: C++ on a CPU, and FlexAttention on a GPU."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, fx

from meshwright.strategies.ir.graph import Builder, arguments, freeze, operands, value
from meshwright.strategies.ir.stage_graph import Gpu, StageGraph
from meshwright.strategies.ir.views import cancel_views, split_whole
from meshwright.strategies.kernels import attention, blocked_attention, flex_attention
from meshwright.strategies.kernels.cpu import causal_attention as kernels
from meshwright.strategies.kernels.cpu.library import product_types
from meshwright.strategies.native import Region
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import aten

_REPLACED: dict[Any, bool] = {  # and whether each is a backward. A GPU's library kernels stay.
    attention.cpu_attention: False,
    attention.cpu_attention_backward: True,
    blocked_attention.blocked_attention: False,
    blocked_attention.blocked_attention_backward: True,
}


class CausalAttention(NativePass):
    name: ClassVar[str] = "causal_attention"

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder = Builder(target.graph)
        for old, backward in _REPLACED.items():
            for node in target.graph.find_nodes(op="call_function", target=old):
                q, k, v = map(value, arguments(node)[backward])
                settings = (*arguments(node)[1 + 2 * backward :], None, None, None)
                mask, causal, scale, window, softcap, spans = settings[:6]
                scale = q.shape[-1] ** -0.5 if scale is None else scale
                is_causal = causal and not mask and (spans or q.shape[2] == k.shape[2])
                with builder.before(node):
                    if is_causal and target.gpu and _suits_flex(target.gpu, q, v):
                        _bind_flex(builder, node, backward, (None, True, scale, window, softcap, spans))
                    elif is_causal and not target.gpu and q.dtype in product_types() and q.shape[-1] == v.shape[-1]:
                        reach = (window, spans, softcap) if window or spans or softcap else ()
                        (_bind_backward if backward else _bind_forward)(builder, node, scale, reach)
                    else:
                        context.note("Left as it was: attention with a mask, not causal, or of another type or width.")
        cancel_views(target.graph)


def _suits_flex(gpu: Gpu, q: Tensor, v: Tensor) -> bool:
    widest = 256 if gpu.capability in (8, 9, 10) else 128  # the others have too little shared memory
    return gpu.capability >= 8 and q.dtype.itemsize == 2 and all(16 <= x.shape[-1] <= widest for x in (q, v))


def _bind_flex(builder: Builder, node: fx.Node, backward: bool, settings: tuple[Any, ...]) -> None:
    """A region takes and gives dense tensors, so at its edges a position's heads lie side by side."""

    def swapped(x: fx.Node) -> fx.Node:
        return builder.call(aten.transpose.int, x, 1, 2) if value(x).dim() == 4 else x

    outside = fx.map_arg(node.args[: 1 + 2 * backward], swapped)
    before = node.prev
    kernel = flex_attention.flex_attention_backward if backward else flex_attention.flex_attention
    call = builder.call(kernel, *fx.map_arg(outside, swapped), *settings)
    results = [swapped(x) for x in builder.unpack(call)]
    inside = [before.next]
    while inside[-1].next is not node:
        inside.append(inside[-1].next)
    region, inputs = Region.of(kernel.__name__, inside, results)
    builder.replace_results(node, [swapped(x) for x in builder.unpack(builder.call(region, *inputs))])


def _bind_forward(builder: Builder, node: fx.Node, scale: float, reach: tuple[Any, ...]) -> None:
    qkv = arguments(node)[0]
    if reach or (joined := _joined(qkv)) is None:
        node.replace_all_uses_with(builder.call(kernels.causal_attention, qkv, scale, *reach))
        return
    heads = value(qkv[0]).shape[1]
    out, log_sums = builder.unpack(builder.call(kernels.joined_attention, joined, heads, scale))
    builder.replace_results(node, [_by_heads(builder, out, heads), log_sums])


def _bind_backward(builder: Builder, node: fx.Node, scale: float, reach: tuple[Any, ...]) -> None:
    gradient, qkv, (out, log_sums), *_ = arguments(node)
    if reach or (joined := _joined(qkv)) is None:
        node.replace_all_uses_with(builder.call(kernels.causal_attention_backward, *node.args[:3], scale, *reach))
        return
    heads, saved = value(qkv[0]).shape[1], [_by_positions(builder, out), log_sums]
    whole = builder.call(
        kernels.joined_attention_backward, _by_positions(builder, gradient), joined, saved, heads, scale
    )
    parts = builder.unpack(builder.call(aten.split_with_sizes.default, whole, [value(whole).shape[-1] // 3] * 3, -1))
    builder.replace_results(node, [_by_heads(builder, part, heads) for part in parts])


def _joined(qkv: Sequence[fx.Node]) -> fx.Node | None:
    """The tensor of which q, k and v are thirds by heads, as `fuse_qkv` leaves them."""
    parts = []
    if len(set(map(freeze, qkv))) > 1:
        return None
    for x in qkv:
        if x.target is not aten.transpose.int or {dim % 4 for dim in arguments(x)[1:]} != {1, 2}:
            return None
        if (cut := operands(x)[0]).target is not aten.reshape.default:
            return None
        parts.append(operands(cut)[0])
        if value(parts[-1]).shape[:-1] != value(cut).shape[:2]:
            return None
    return split_whole(parts, -1)


def _by_heads(builder: Builder, x: fx.Node, heads: int) -> fx.Node:
    batch, length, columns = value(x).shape
    cut = builder.call(aten.reshape.default, x, [batch, length, heads, columns // heads])
    return builder.call(aten.transpose.int, cut, 1, 2)


def _by_positions(builder: Builder, x: fx.Node) -> fx.Node:
    batch, heads, length, width = value(x).shape
    return builder.call(aten.reshape.default, builder.call(aten.transpose.int, x, 1, 2), [batch, length, heads * width])
