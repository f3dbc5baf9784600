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


def attention(backward: bool, always_causal: bool = False, key_block: int = 0) -> Rule:
    """A fused kernel of `kernels.attention`. Backward takes the gradient first, and makes the scores again."""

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


def joined_attention(backward: bool) -> Rule:
    """Causal attention on one tensor of q, k and v side by side. The count of heads is the last argument but one."""

    def rule(args: Sequence[Any], result: Any) -> Work:
        q = args[backward].unflatten(-1, (3, args[-2], -1))[:, :, 0].transpose(1, 2)
        return attention(backward, always_causal=True)([[q] * 3] * 2, None)._replace(bytes=traffic(args, result))

    return rule


def unfused(work: Work) -> list[Work]:
    """Attention as whole products around a softmax and a dropout, whose scores pass through memory."""
    products = 2 if work.kind == "attention" else 4
    each = Work("product", 2 * work.scores * work.head_dim, work.bytes / products, work.itemsize)
    return [*[each] * products, Work("stream", bytes=_SCORE_TRAFFIC[work.kind] * work.scores * work.itemsize)]


def saved_scores(work: Work) -> int:
    """The bytes that unfused attention keeps for backward: the softmax, the dropout's result and its mask."""
    return work.scores * (2 * work.itemsize + 1)


def _add_product(args: Sequence[Any], result: Any) -> Work:
    total, gradient, x = args[:3]
    return Work("product", 2 * len(total) * x.numel(), traffic(total, total, gradient, x), x.element_size())


def _expert_product(args: Sequence[Any], result: Any) -> Work:
    x, order, _, weight, _ = args
    return Work("product", 2 * order.numel() * weight[0].numel(), traffic(args, result), x.element_size())


def _expert_gradient(args: Sequence[Any], result: Any) -> Work:
    gradient, x, order, _ = args[-4:]
    flops = 2 * order.numel() * gradient.shape[-1] * x.shape[-1]
    return Work("product", flops, traffic(args, result), x.element_size())


def _sorted_product(args: Sequence[Any], result: Any) -> Work:
    return Work("product", 2 * result.numel() * args[0].shape[1], traffic(args, result), args[0].element_size())


def _sorted_gradient(args: Sequence[Any], result: Any) -> Work:
    gradient, rows, _ = args[-3:]
    return Work("product", 2 * gradient.numel() * rows.shape[1], traffic(args, result), rows.element_size())


def _normalise(args: Sequence[Any], result: Any) -> Work:
    return Work("normalise", bytes=traffic(args, result))


def _look_up(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=2 * traffic(result))


def _add_at(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=3 * traffic(args[1:]))


def _fill(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=traffic(result))


def _fill_outside(args: Sequence[Any], result: Any) -> Work:
    size, spans = args
    return Work("stream", bytes=(size - sum(stop - start for start, stop in spans)) * result.element_size())


def _allocate(args: Sequence[Any], result: Any) -> Work:
    return Work("call")


# A kernel function that is not named here costs what the ATen ops cost that it calls on meta tensors.
RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm", "native_linear", "native_matmul"), product(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), product(1)),
    **dict.fromkeys(("add_low_weight_gradient_", "add_native_weight_gradient_"), _add_product),
    "native_weight_gradient": lambda args, result: _add_product([result, *args], None),
    "rows_to_tokens": stream,
    "zeros_outside": _fill_outside,
    "expert_product": _expert_product,
    **dict.fromkeys(("expert_weight_gradient", "add_expert_weight_gradient_"), _expert_gradient),
    **dict.fromkeys(("sorted_product", "native_sorted_product"), _sorted_product),
    **{f"{kind}sorted_weight_gradient": _sorted_gradient for kind in ("", "native_")},
    **{f"add_{kind}sorted_weight_gradient_": _sorted_gradient for kind in ("", "native_")},
    "cpu_attention": attention(False, key_block=_CPU_KEY_BLOCK),
    "cpu_attention_backward": attention(True, key_block=_CPU_KEY_BLOCK),
    **{f"{kind}_attention": attention(False) for kind in ("flash", "cudnn", "efficient", "blocked", "varlen")},
    **{f"{kind}_attention_backward": attention(True) for kind in ("flash", "cudnn", "efficient", "blocked", "varlen")},
    "causal_attention": attention(False, always_causal=True),
    "causal_attention_backward": attention(True, always_causal=True),
    "joined_attention": joined_attention(False),
    "joined_attention_backward": joined_attention(True),
    **dict.fromkeys(("row_loss", "row_loss_", "native_gated", "native_gated_backward"), _normalise),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward", "_softmax", "_log_softmax"), _normalise),
    **dict.fromkeys(("sigmoid", "sigmoid_", "silu", "silu_backward", "gelu", "gelu_backward"), _normalise),
    **dict.fromkeys(("exp", "exp_", "tanh", "bias_gelu", "_softmax_backward_data"), _normalise),
    **dict.fromkeys(("embedding", "gather", "index_select", "index"), _look_up),
    **dict.fromkeys(("index_add_", "index_put_", "scatter_add_"), _add_at),
    **dict.fromkeys(("zero_", "fill_", "zeros_like", "new_zeros", "new_full"), _fill),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _allocate),
}
