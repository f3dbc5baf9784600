"""What one kernel does: its arithmetic and its memory traffic, as a table of rules by op name."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

Kind = Literal["call", "stream", "normalise", "update", "product", "attention", "attention_backward"]
_CPU_KEY_BLOCK = 512  # the CPU's causal attention skips only whole blocks of keys
# Bytes moved for each byte of scores where attention is not fused: the two products, softmax and dropout.
_SCORE_TRAFFIC = {"attention": 6.5, "attention_backward": 9.5}


class Work(NamedTuple):
    """Kernels of one kind share a rate."""

    kind: Kind
    flops: float = 0
    bytes: float = 0
    itemsize: int = 4
    scores: int = 0  # attention's length x length entries
    head_dim: int = 0


Rule = Callable[[Sequence[Any], Any], Work]  # from a call's arguments and its result, as meta tensors


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from tensors_in(item)


def traffic(*trees: Any) -> int:
    """The bytes of these tensors. A broadcast dim is read once."""
    return sum(
        math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride) * x.element_size()
        for x in tensors_in(trees)
    )


def stream(args: Sequence[Any], result: Any) -> Work:
    """The default: every input is read once, and every output written once."""
    return Work("stream", bytes=traffic(args, result))


def product(left: int) -> Rule:
    """A matrix product, whose argument at `left` has the summed dim last."""

    def rule(args: Sequence[Any], result: Any) -> Work:
        x = args[left]
        return Work("product", 2 * result.numel() * x.shape[-1], traffic(args, result), x.element_size())

    return rule


def attention(backward: bool, causal_at: int | None = None, key_block: int = 0) -> Rule:
    """Fused attention on q, k and v, which follow the gradient in backward. Backward makes the scores again.

    `causal_at` is the argument that says whether it is causal, unless it always is.
    """

    def rule(args: Sequence[Any], result: Any) -> Work:
        q, k = list(tensors_in(args))[backward : backward + 2]
        scores = q.numel() // q.shape[-1] * k.shape[-2]
        causal = causal_at is None or any(args[causal_at : causal_at + 1])
        share = (1 + min(1, key_block / k.shape[-2])) / 2 if causal else 1
        flops = (10 if backward else 4) * scores * q.shape[-1] * share
        kind: Kind = "attention_backward" if backward else "attention"
        return Work(kind, flops, traffic(args, result), q.element_size(), scores, q.shape[-1])

    return rule


def joined_attention(backward: bool) -> Rule:
    """Causal attention on one tensor of q, k and v side by side. The count of heads is the last argument but one."""

    def rule(args: Sequence[Any], result: Any) -> Work:
        q = args[backward].unflatten(-1, (3, args[-2], -1))[:, :, 0].transpose(1, 2)
        return attention(backward)([q] * 3, None)._replace(bytes=traffic(args, result))

    return rule


def unfused(work: Work) -> list[Work]:
    """Attention as whole products around a softmax and a dropout, whose scores pass through memory."""
    products = 2 if work.kind == "attention" else 4
    each = Work("product", 2 * work.scores * work.head_dim, work.bytes / products, work.itemsize)
    return [*[each] * products, Work("stream", bytes=_SCORE_TRAFFIC[work.kind] * work.scores * work.itemsize)]


def saved_scores(work: Work) -> int:
    """The bytes that unfused attention keeps for backward: the softmax, the dropout's result and its mask."""
    return work.scores * (2 * work.itemsize + 1)


def _normalise(args: Sequence[Any], result: Any) -> Work:
    return Work("normalise", bytes=traffic(args, result))


def _look_up(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=2 * traffic(result))


def _add_at(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=3 * traffic(args[1:]))


def _fill(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=traffic(result))


def _allocate(args: Sequence[Any], result: Any) -> Work:
    return Work("call")


# A kernel function that is not named here costs what the ATen ops cost that it calls on meta tensors.
RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm"), product(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), product(1)),
    "_scaled_dot_product_flash_attention_for_cpu": attention(False, 4, _CPU_KEY_BLOCK),
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention(True, 7, _CPU_KEY_BLOCK),
    "_scaled_dot_product_flash_attention": attention(False, 4),
    "_scaled_dot_product_flash_attention_backward": attention(True, 11),
    "_scaled_dot_product_efficient_attention": attention(False, 6),
    "_scaled_dot_product_efficient_attention_backward": attention(True, 11),
    "causal_attention": attention(False),
    "causal_attention_backward": attention(True),
    "joined_attention": joined_attention(False),
    "joined_attention_backward": joined_attention(True),
    **dict.fromkeys(("row_loss", "row_loss_"), _normalise),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward", "_softmax", "_log_softmax"), _normalise),
    **dict.fromkeys(("sigmoid", "sigmoid_", "silu", "silu_backward", "gelu", "gelu_backward"), _normalise),
    **dict.fromkeys(("exp", "exp_", "tanh", "bias_gelu", "_softmax_backward_data"), _normalise),
    **dict.fromkeys(("embedding", "gather", "index_select", "index"), _look_up),
    **dict.fromkeys(("index_add_", "index_put_", "scatter_add_"), _add_at),
    **dict.fromkeys(("zero_", "fill_", "zeros_like", "new_zeros", "new_full"), _fill),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _allocate),
}
