"""What ATen's kernels cost. Ours have their rules where they are defined."""

from collections.abc import Sequence
from typing import Any

from meshwright.strategies.ir.graph import op_name
from meshwright.strategies.kernels.traits import (
    COSTS,
    STEPS,
    Rule,
    Work,
    normalise,
    plain_product,
    product,
    traffic,
)
from meshwright.strategies.torch_private import OpOverload


def _look_up(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=2 * traffic(result))


def _add_at(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=3 * traffic(args[1:]))


def _fill(args: Sequence[Any], result: Any) -> Work:
    return Work("stream", bytes=traffic(result))


def _log_sum(args: Sequence[Any], result: Any) -> Work:
    """ATen takes the maximum, subtracts it, exponentiates and sums, in a kernel each."""
    return Work("normalise", bytes=6 * traffic(args))


def _allocate(args: Sequence[Any], result: Any) -> Work:
    return Work("call")


_ATEN_RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm"), plain_product),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), product(lambda y, _, x, *__: 2 * y.numel() * x.shape[-1])),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward", "_softmax", "_log_softmax"), normalise),
    **dict.fromkeys(("sigmoid", "sigmoid_", "silu", "silu_backward", "gelu", "gelu_backward"), normalise),
    **dict.fromkeys(("exp", "exp_", "tanh", "_softmax_backward_data"), normalise),
    "logsumexp": _log_sum,
    **dict.fromkeys(("embedding", "gather", "index_select", "index"), _look_up),
    **dict.fromkeys(("index_add_", "index_put_", "scatter_add_"), _add_at),
    **dict.fromkeys(("zero_", "fill_", "zeros_like", "new_zeros", "new_full"), _fill),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _allocate),
}


def ruled_work(target: Any, args: Sequence[Any], result: Any, seen: Sequence[Work]) -> list[Work] | None:
    """None if the kernel has no rule, and so costs what it was `seen` to call."""
    if (rule := rule_of(target)) is None:
        return None
    work = rule(args, result)
    return STEPS[target](work, args, seen) if target in STEPS else [work]


def rule_of(target: Any) -> Rule | None:
    return _ATEN_RULES.get(op_name(target)) if isinstance(target, OpOverload) else COSTS.get(target)
