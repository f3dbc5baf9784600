"""What ATen's kernels cost, and what a kernel's own rule cannot know. Ours have theirs where they are defined."""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.strategies.ir.graph import op_name
from meshwright.strategies.kernels import attention, exact_experts, experts, piecewise_attention, relay, routing
from meshwright.strategies.kernels.cpu import causal_attention
from meshwright.strategies.kernels.cpu import product as native_product
from meshwright.strategies.kernels.traits import (
    COSTS,
    Rule,
    Work,
    normalise,
    plain_product,
    product,
    tensors_in,
    traffic,
)
from meshwright.strategies.torch_private import OpOverload

_PIECEWISE = (piecewise_attention.piecewise_attention, piecewise_attention.piecewise_attention_backward)
_FOR_HOPPER = (attention.cudnn_attention, attention.cudnn_attention_backward, *_PIECEWISE)
_AT_PEAK = (causal_attention.__name__, native_product.__name__)
# Once the counts have come, the host makes about this many small calls and kernels of them.
_PLANNING_TRAVEL = (Work("wait"), *[Work("call")] * 40, *[Work("stream")] * 8)
_PLANNING_RELAY = (Work("wait"), *[Work("call")] * 30, *[Work("stream")] * 3)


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
    if target in (routing.plan_travel, exact_experts.plan_travel):
        return list(_PLANNING_TRAVEL)
    if target is relay.plan_relay:
        return list(_PLANNING_RELAY)
    if (rule := rule_of(target)) is None:
        return None
    module = getattr(target, "__module__", None)
    work = rule(args, result)._replace(for_hopper=target in _FOR_HOPPER, at_peak=module in _AT_PEAK)
    if target in _PIECEWISE:  # the calls for its blocks, and those that join them, move the bytes
        return [*seen, work._replace(bytes=0)]
    if module != experts.__name__:
        return [work]
    ends = next(x for x in tensors_in(args) if x.dtype == torch.int32)
    order = next((x for x in tensors_in(args) if x.dtype == torch.int64), None)  # if the rows come unsorted
    rows = next(len(x) for x in tensors_in(args) if x.dim() == 2) if order is None else order.numel()
    sorting = [each for each in seen if each.kind != "product"]  # of the rows, to their experts and back
    return [*sorting, work._replace(experts=len(ends), rows=rows)]


def rule_of(target: Any) -> Rule | None:
    return _ATEN_RULES.get(op_name(target)) if isinstance(target, OpOverload) else COSTS.get(target)
