"""Torch's fused attention kernels behind one signature, and the explicit form that exact dropout needs.

`qkv` are (batch, heads, positions, width), and k and v may have fewer heads, each shared by a group of queries. A
mask is additive. `window` is how many keys a causal query sees, its own included. `spans` (samples, queries, 2) has
each query's first key and its own, where those are not 0 and its index. A fused forward returns its output, then
whatever its backward needs.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.strategies.kernels.dropout import apply_mask
from meshwright.strategies.kernels.traits import Kind, Rule, Tensors, Work, kernel, traffic, with_fields

_CPU_KEY_BLOCK = 512  # the CPU's causal attention skips only whole blocks of keys


def attention_cost(backward: bool, always_causal: bool = False, key_block: int = 0) -> Rule:
    """Of a fused kernel. Backward takes the gradient first, and makes the scores again."""

    def rule(args: Sequence[Any], result: Any) -> Work:
        q, k = args[backward][:2]
        causal, _, window = (True, None, None) if always_causal else (*args[2 + 2 * backward :], None)[:3]
        keys = k.shape[-2]
        scores = q.numel() // q.shape[-1] * keys
        share = (1 + min(1, key_block / keys)) / 2 if causal else 1
        share -= (1 - window / keys) ** 2 / 2 if window else 0
        flops = (10 if backward else 4) * scores * q.shape[-1] * share
        kind: Kind = "attention_backward" if backward else "attention"
        return Work(kind, flops, traffic(args, result), q.element_size(), scores, q.shape[-1])

    return rule


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)


def hidden_keys(
    queries: range, keys: range, window: int | None, device: torch.device, spans: Tensor | None = None
) -> Tensor:
    """Which keys lie after a query, or too far before it."""
    rows, columns = (torch.arange(each.start, each.stop, device=device) for each in (queries, keys))
    own = None if spans is None else spans[:, None, queries.start : queries.stop]
    distance = (rows if own is None else own[..., 1]).unsqueeze(-1) - columns
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return hidden if own is None else hidden | (columns < own[..., :1])


def explicit_attention(
    qkv: Tensors,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    keep: Tensor | None = None,
    boost: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    """A fourth entry of `qkv` holds each head's sink: a score that takes part in the softmax and has no value."""
    q, k, v, *sinks = qkv
    k, v = (_for_each_query_head(x, q.shape[1]) for x in (k, v))
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.transpose(-2, -1)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if causal:
        scores = scores.masked_fill(
            hidden_keys(range(q.shape[2]), range(k.shape[2]), window, q.device, spans), -math.inf
        )
    if mask is not None:
        blind = (mask == -math.inf).all(-1, keepdim=True)  # such a query gives zeros, as in torch's kernels
        scores = scores + mask.masked_fill(blind, 0)
    if sinks:
        scores = torch.cat([scores, sinks[0].reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]] if sinks else scores.softmax(-1)
    result = (weights if keep is None or boost is None else apply_mask(weights, keep, boost)) @ v
    return result if mask is None else result.masked_fill(blind, 0)


@kernel(attention_cost(backward=False, key_block=_CPU_KEY_BLOCK))
def cpu_attention(qkv: Tensors, mask: Tensor | None, causal: bool, scale: float | None) -> Tensors:
    return torch_private.cpu_flash_attention(*dense_rows(qkv), 0.0, causal, attn_mask=mask, scale=scale)


@kernel(attention_cost(backward=True, key_block=_CPU_KEY_BLOCK))
def cpu_attention_backward(
    gradient: Tensor, qkv: Tensors, saved: Tensors, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensors:
    inputs = dense_rows([gradient, *qkv])
    return torch_private.cpu_flash_attention_backward(*inputs, *saved, 0.0, causal, attn_mask=mask, scale=scale)


@kernel(attention_cost(backward=False))
def flash_attention(qkv: Tensors, mask: None, causal: bool, scale: float | None, window: int | None = None) -> Tensors:
    lengths = (qkv[0].shape[2], qkv[1].shape[2])
    out, log_sum, state, unused, _ = torch_private.cuda_flash_attention(
        *_swap_heads(dense_rows(qkv)), None, None, *lengths, 0.0, causal, False, scale=scale, **window_sizes(window)
    )
    return out.transpose(1, 2), log_sum, state, unused


@kernel(attention_cost(backward=True))
def flash_attention_backward(
    gradient: Tensor,
    qkv: Tensors,
    saved: Tensors,
    mask: None,
    causal: bool,
    scale: float | None,
    window: int | None = None,
) -> Tensors:
    out, log_sum, state, unused = saved
    tensors, lengths = _swap_heads(dense_rows([gradient, *qkv, out])), (qkv[0].shape[2], qkv[1].shape[2])
    return _swap_heads(
        torch_private.cuda_flash_attention_backward(
            *tensors, log_sum, None, None, *lengths, 0.0, causal, state, unused, scale=scale, **window_sizes(window)
        )
    )


@kernel(with_fields(attention_cost(backward=False), for_hopper=True))
def cudnn_attention(qkv: Tensors, mask: None, causal: bool, scale: float | None) -> Tensors:
    out, log_sum, _, _, _, _, seed, offset, _ = torch_private.cudnn_attention(
        *dense_rows(qkv), None, True, 0.0, causal, scale=scale
    )
    return out, log_sum, seed, offset


@kernel(with_fields(attention_cost(backward=True), for_hopper=True))
def cudnn_attention_backward(
    gradient: Tensor, qkv: Tensors, saved: Tensors, mask: None, causal: bool, scale: float | None
) -> Tensors:
    lengths = (qkv[0].shape[2], qkv[1].shape[2])
    return torch_private.cudnn_attention_backward(
        *dense_rows([gradient, *qkv]), *saved, None, None, None, *lengths, 0.0, causal, scale=scale
    )


@kernel(attention_cost(backward=False))
def efficient_attention(qkv: Tensors, mask: Tensor | None, causal: bool, scale: float | None) -> Tensors:
    """It knows no groups, so keys and values are repeated for the length of the call."""
    tensors = dense_rows([_for_each_query_head(x, qkv[0].shape[1]) for x in qkv])
    return torch_private.cuda_efficient_attention(*tensors, _full_mask(mask, qkv), True, 0.0, causal, scale=scale)


@kernel(attention_cost(backward=True))
def efficient_attention_backward(
    gradient: Tensor, qkv: Tensors, saved: Tensors, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensors:
    tensors = dense_rows([gradient, *(_for_each_query_head(x, qkv[0].shape[1]) for x in qkv)])
    found = torch_private.cuda_efficient_attention_backward(
        *tensors, _full_mask(mask, qkv), *saved, 0.0, [True, True, True, False], causal, scale=scale
    )
    return [
        each if each.shape == x.shape else each.unflatten(1, (x.shape[1], -1)).sum(2)
        for each, x in zip(found, qkv, strict=False)
    ]


def dense_rows(tensors: Tensors) -> list[Tensor]:
    """The fused kernels read the last dim as contiguous without checking."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _for_each_query_head(x: Tensor, heads: int) -> Tensor:
    batch, shared, *rest = x.shape
    return x if shared == heads else x.unsqueeze(2).expand(batch, shared, heads // shared, *rest).flatten(1, 2)


def _swap_heads(tensors: Tensors) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def window_sizes(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def _full_mask(mask: Tensor | None, qkv: Tensors) -> Tensor | None:
    if mask is None:
        return None
    rows = mask.expand(*mask.shape[:-1], qkv[1].shape[2]).contiguous()
    return rows.expand(*qkv[0].shape[:-1], -1)
