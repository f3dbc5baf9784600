"""Binds attention to the fastest kernel that the device has for its structure."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from meshwright.strategies.differentiate.autograd import call_with_autograd
from meshwright.strategies.differentiate.local import LocalBuilder, Lowered, pair_terms
from meshwright.strategies.ir.graph import arguments, value
from meshwright.strategies.ir.stage_graph import Gpu
from meshwright.strategies.kernels import attention, blocked_attention

Kernels = tuple[Callable[..., Any], Callable[..., Any]]  # forward and backward

_CPU = attention.cpu_attention, attention.cpu_attention_backward
_CUDNN = attention.cudnn_attention, attention.cudnn_attention_backward
_FLASH = attention.flash_attention, attention.flash_attention_backward
_EFFICIENT = attention.efficient_attention, attention.efficient_attention_backward
_BLOCKED = blocked_attention.blocked_attention, blocked_attention.blocked_attention_backward


def choose_kernels(gpu: Gpu | None, qkv: list[Tensor], masked: bool, causal: bool, structure: set[str]) -> Kernels:
    """`structure` names what the call has beyond plain attention: `window`, `softcap`. A fourth tensor is sinks."""
    q, k, v, *sinks = qkv
    width, is_even = q.shape[-1], q.shape[-1] == v.shape[-1]
    if sinks or "softcap" in structure:
        return _BLOCKED
    if gpu is None:
        return _CPU if is_even and not structure else _BLOCKED
    if q.dtype == torch.float64 or width % 8 or v.shape[-1] % 8 or (q.dtype == torch.bfloat16 and gpu.capability < 8):
        return _BLOCKED
    if (
        q.dtype.itemsize == 2
        and gpu.capability >= 8
        and is_even
        and not masked
        and (q.shape[2] == k.shape[2] or not causal)
    ):
        # cuDNN's is the fastest on Hopper, but its backward has no deterministic form.
        if int(gpu.capability) == 9 and not (gpu.deterministic or structure) and width <= 128 and k.shape[2] % 64 == 0:
            return _CUDNN
        if width <= (256 if gpu.capability in (8, 9, 10) else 192):  # the others have too little shared memory
            return _FLASH
    return _BLOCKED if structure or (masked and k.shape[2] % 8) else _EFFICIENT


def local_call(builder: LocalBuilder, node: fx.Node) -> tuple[list[fx.Node], tuple[Any, ...], dict[str, Any]]:
    """q, k, v and any sinks, of the placed graph; and the local args and kwargs of `explicit_attention`."""
    *inputs, mask, causal, scale, rate, _ = arguments(node)
    structure: dict[str, Any] = dict(node.kwargs)
    inputs += [structure.pop("sinks")] if "sinks" in structure else []
    mask = mask and builder.call(attention.additive_mask, builder.local[mask], value(inputs[0]).dtype)
    drop = builder.dropout_mask(node, inputs[0], value(inputs[1]).shape[-2]) if rate else ()
    return inputs, ([builder.local[x] for x in inputs], mask, causal, scale, *drop), structure


def lower_attention(builder: LocalBuilder, node: fx.Node) -> Lowered:
    inputs, args, structure = local_call(builder, node)
    qkv, mask, causal, scale, *drop = args
    if drop or builder.needs_gradient(arguments(node)[3]):
        inputs += [arguments(node)[3]] if mask else []
        wanted = [*map(builder.needs_gradient, inputs), *[False] * len(drop)]
        result, pullback = call_with_autograd(builder, attention.explicit_attention, args, structure, wanted)
        return result, lambda seed: pair_terms(inputs, pullback(seed))
    forward, backward = choose_kernels(builder.stage.gpu, list(map(value, qkv)), bool(mask), causal, set(structure))
    rest = (mask, causal, scale, *([structure.get("window")] if structure else []))
    rest += (structure["softcap"],) if "softcap" in structure else ()
    saved = builder.unpack(builder.call(forward, qkv, *rest))
    return saved[0], lambda seed: pair_terms(inputs, builder.unpack(builder.call(backward, seed, qkv, saved, *rest)))
