"""The CPU's causal attention that skips the hidden half of the scores.

The joined form works on what the linear layers around attention give and take, so it needs no view and no copy:
q, k and v lie side by side in the last dim of one (batch, length, 3 * heads * width) tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies.kernels.attention import attention_cost, dense_rows
from meshwright.strategies.kernels.cpu.library import native_kernel, run
from meshwright.strategies.kernels.traits import Rule, Tensors, Work, traffic


def _reaching_cost(backward: bool) -> Rule:
    """In the order of arguments that the rule knows, so that a window counts."""

    def rule(args: Sequence[Any], result: Any) -> Work:
        tensors, settings = args[: 1 + 2 * backward], args[1 + 2 * backward :]
        return attention_cost(backward)([*tensors, None, True, *settings], result)

    return rule


def _joined_cost(backward: bool) -> Rule:
    def rule(args: Sequence[Any], result: Any) -> Work:
        q = args[backward].unflatten(-1, (3, args[-2], -1))[:, :, 0].transpose(1, 2)
        return attention_cost(backward, always_causal=True)([[q] * 3] * 2, None)._replace(bytes=traffic(args, result))

    return rule


@native_kernel(_reaching_cost(backward=False))
def causal_attention(
    qkv: Tensors, scale: float, window: int | None = None, spans: Tensor | None = None, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp."""
    out, log_sums = _empty_heads(qkv[0]), qkv[0].new_empty(qkv[0].shape[:-1], dtype=torch.float32)
    _run_apart("forward", [*dense_rows(qkv), out], log_sums, scale, window, spans, softcap)
    return out, log_sums


@native_kernel(_reaching_cost(backward=True))
def causal_attention_backward(
    gradient: Tensor,
    qkv: Tensors,
    saved: Tensors,
    scale: float,
    window: int | None = None,
    spans: Tensor | None = None,
    softcap: float | None = None,
) -> list[Tensor]:
    gradients = [_empty_heads(x) for x in qkv]
    tensors = [*dense_rows([*qkv, saved[0], gradient]), *gradients]
    _run_apart("backward", tensors, saved[1].contiguous(), scale, window, spans, softcap)
    return gradients


@native_kernel(_joined_cost(backward=False))
def joined_attention(qkv: Tensor, heads: int, scale: float) -> tuple[Tensor, Tensor]:
    qkv, (shape, of_qkv, of_out) = qkv.contiguous(), _joined_layouts(qkv, heads)
    out = qkv.new_empty((shape[0], shape[2], heads * shape[3]))
    log_sums = qkv.new_empty(shape[:3], dtype=torch.float32)
    _run("forward", (qkv, qkv, qkv, out, log_sums), None, (*shape, *_plain(shape), *of_qkv, *of_out), scale)
    return out, log_sums


@native_kernel(_joined_cost(backward=True))
def joined_attention_backward(gradient: Tensor, qkv: Tensor, saved: Tensors, heads: int, scale: float) -> Tensor:
    qkv, (shape, of_qkv, of_out) = qkv.contiguous(), _joined_layouts(qkv, heads)
    result, (out, log_sums) = torch.empty_like(qkv), saved
    tensors = (*[qkv] * 3, out.contiguous(), gradient.contiguous(), *[result] * 3, log_sums.contiguous())
    _run("backward", tensors, None, (*shape, *_plain(shape), *of_qkv, *of_out, *of_out, *of_qkv), scale)
    return result


def _plain(shape: Sequence[int]) -> tuple[int, ...]:
    """No groups, no window and no spans."""
    return 1, shape[2], 0, -1


def _joined_layouts(qkv: Tensor, heads: int) -> tuple[tuple[int, ...], ...]:
    """The shape by heads, the layouts of q, k and v, and the output's. A layout is an offset and three strides."""
    batch, length, columns = qkv.shape
    each, width = columns // 3, columns // 3 // heads
    strides = (length * columns, width, columns)
    return (
        (batch, heads, length, width),
        (0, *strides, each, *strides, 2 * each, *strides),
        (0, length * each, width, each),
    )


def _empty_heads(like: Tensor) -> Tensor:
    """With a position's heads side by side, as the linear layers around attention want them."""
    _, heads, length, width = like.shape
    return like.new_empty_strided(like.shape, (length * heads * width, width, heads * width, 1))


def _run_apart(
    function: str,
    tensors: Tensors,
    log_sums: Tensor,
    scale: float,
    window: int | None,
    spans: Tensor | None,
    softcap: float | None,
) -> None:
    layouts = [number for x in tensors for number in (0, *x.stride()[:3])]
    group = tensors[0].shape[1] // tensors[1].shape[1]
    stride = -1 if spans is None else spans[0].numel() * (len(spans) > 1)
    sizes = (*tensors[0].shape, group, tensors[1].shape[2], window or 0, stride, *layouts)
    _run(function, (*tensors, log_sums), None if spans is None else spans.contiguous(), sizes, scale, softcap or 0)


def _run(
    function: str, tensors: Tensors, spans: Tensor | None, sizes: Sequence[int], scale: float, softcap: float = 0
) -> None:
    """The last tensor has the log-sum-exps."""
    others = [(tensors[-1], torch.float32), (spans, torch.int64)]
    run("causal_attention", function, tensors[:-1], sizes, scale, softcap, others=others)
