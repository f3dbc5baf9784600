"""Binds causal attention on a CPU to a kernel that never computes the hidden half of the scores, as torch's does."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import fx

from meshwright.strategies.ir.graph import Builder, arguments, freeze, operands, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.ir.views import cancel_views, split_whole
from meshwright.strategies.kernels import attention, blocked_attention
from meshwright.strategies.kernels.cpu import causal_attention as kernels
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import aten


class CausalAttention(NativePass):
    name: ClassVar[str] = "causal_attention"

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder = Builder(target.graph)
        for old, qkv_at, bind in (
            (attention.cpu_attention, 0, _bind_forward),
            (attention.cpu_attention_backward, 1, _bind_backward),
            (blocked_attention.blocked_attention, 0, _bind_forward),
            (blocked_attention.blocked_attention_backward, 1, _bind_backward),
        ):
            for node in () if target.gpu else target.graph.find_nodes(op="call_function", target=old):
                q, k, v, *sinks = map(value, arguments(node)[qkv_at])
                mask, causal, scale, window, softcap, spans = (*arguments(node)[1 + 2 * qkv_at :], None, None, None)[:6]
                is_plain = causal and not (mask or softcap or sinks) and (spans or q.shape[2] == k.shape[2])
                if is_plain and q.dtype == torch.float32 and q.shape[-1] == v.shape[-1]:
                    reach = (window, spans) if window or spans else ()
                    with builder.before(node):
                        bind(builder, node, q.shape[-1] ** -0.5 if scale is None else scale, reach)
                else:
                    context.note(
                        "Left as it was: attention with a mask, a cap or sinks, or not causal, or not float32."
                    )
        cancel_views(target.graph)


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
