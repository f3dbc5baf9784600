"""cuDNN's attention for a cp rank's two pieces of a sample, as its causal mask lines up only with the first key.

A piece attends causally to its own keys and fully to the earlier ones, and the results join by their log-sum-exps.
`starts` is on the host, and has each piece's first position.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from meshwright.strategies.kernels.attention import attention_cost, cudnn_attention, cudnn_attention_backward
from meshwright.strategies.kernels.traits import Tensors, Work, kernel, with_fields

PIECES = 2


def piece_starts(spans: Tensor) -> Tensor:
    starts = spans[0, :: spans.shape[1] // PIECES, 1]
    return starts.clone() if starts.is_meta else starts.cpu()


def _by_blocks(arithmetic: Work, _args: object, seen: Sequence[Work]) -> list[Work]:
    """The calls for its blocks, and those that join them, move the bytes."""
    return [*seen, arithmetic._replace(bytes=0)]


@kernel(with_fields(attention_cost(backward=False), for_hopper=True), steps=_by_blocks)
def piecewise_attention(qkv: Tensors, starts: Tensor, causal: bool, scale: float | None) -> Tensors:
    q, k, v = qkv
    out, log_sums = torch.empty_like(q.transpose(1, 2), memory_format=torch.contiguous_format).transpose(1, 2), []
    for rows, blocks in _pieces(qkv, starts):
        (own, log_sum, *state), *earlier = (
            cudnn_attention([q[:, :, rows], k[:, :, keys], v[:, :, keys]], None, is_own, scale)
            for keys, is_own in blocks
        )
        if earlier:
            other, other_log_sum = earlier[0][:2]
            share = torch.sigmoid(other_log_sum - log_sum).view(*own.shape[:3], 1)
            torch.lerp(own, other, share.to(own.dtype), out=out[:, :, rows])
            log_sum = torch.logaddexp(log_sum, other_log_sum)
        else:
            out[:, :, rows] = own
        log_sums.append(log_sum)
    return out, torch.cat(log_sums, 2), *state


@kernel(with_fields(attention_cost(backward=True), for_hopper=True), steps=_by_blocks)
def piecewise_attention_backward(
    gradient: Tensor, qkv: Tensors, saved: Tensors, starts: Tensor, causal: bool, scale: float | None
) -> Tensors:
    """With the joined result and log-sum-exp, each block of keys gives its own part of the gradients."""
    (q, k, v), (out, log_sum, *state) = qkv, saved
    of_q = torch.empty_like(out)
    of_k, of_v = torch.zeros_like(k), torch.zeros_like(v)
    for rows, blocks in _pieces(qkv, starts):
        joined, terms = [out[:, :, rows], log_sum[:, :, rows].contiguous(), *state], []
        for keys, is_own in blocks:
            block = [q[:, :, rows], k[:, :, keys], v[:, :, keys]]
            term, *of_keys = cudnn_attention_backward(gradient[:, :, rows], block, joined, None, is_own, scale)
            terms.append(term)
            for total, part in zip((of_k, of_v), of_keys, strict=True):
                total[:, :, keys].add_(part)
        if len(terms) > 1:
            torch.add(*terms, out=of_q[:, :, rows])
        else:
            of_q[:, :, rows] = terms[0]
    return of_q, of_k, of_v


def _pieces(qkv: Tensors, starts: Tensor) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Each one's rows, and its blocks of keys with whether they are its own. All ranks have as much work."""
    length, middle = qkv[0].shape[2] // PIECES, qkv[1].shape[2] // 2
    for index, start in enumerate([middle - length, middle] if starts.is_meta else starts.tolist()):
        earlier = [(slice(0, start), False)] if start else []
        yield slice(index * length, (index + 1) * length), [(slice(start, start + length), True), *earlier]
