"""The model's own arithmetic, which balances stages and is the numerator of MFU."""

from typing import cast

from torch import Tensor, fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import arguments, operands, value
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.torch_private import aten


def flops(node: fx.Node) -> int:
    """A forward op's arithmetic. Anything but a product counts one for each element that it makes."""
    if node.target in (ops.linear, ops.joined_linear, ops.linear_cross_entropy):
        x, weights = arguments(node)[:2]
        weights = weights if node.target is ops.joined_linear else [weights]
        return 2 * value(x).numel() * sum(value(weight).shape[0] for weight in weights)
    if node.target is ops.experts:
        _, choices, weight, _ = arguments(node)
        return 2 * value(choices).numel() * value(weight)[0].numel()
    if node.target is ops.routed_experts:
        return 2 * value(node).numel() * value(operands(node)[0]).shape[1]
    if node.target is ops.attention:
        q, k, _, _, causal = arguments(node)[:5]
        keys, window = value(k).shape[-2], cast(int | None, node.kwargs.get("window"))
        beyond_window = (keys - window) ** 2 // keys if window else 0
        return 2 * value(q).numel() * (keys - beyond_window if causal else 2 * keys)
    if node.target in (aten.matmul.default, aten.mm.default, aten.bmm.default):
        return 2 * value(node).numel() * value(operands(node)[0]).shape[-1]
    return value(node).numel() if node.op == "call_function" and isinstance(value(node), Tensor) else 0


def training_ratio(model: ModelGraph) -> float:
    """Backward costs a product once for each operand that needs a gradient, and anything else twice."""
    if all(node.meta["trainable"] for node in model.inputs("parameter").values()):
        return 3
    trained, forward, backward = model.trained(), 0, 0
    for node in model.graph.nodes:
        forward += flops(node)
        if node.target in (ops.linear, ops.joined_linear, ops.linear_cross_entropy, ops.experts, ops.routed_experts):
            x, *weights = operands(node)
            backward += flops(node) * ((x in trained) + any(weight in trained for weight in weights))
        else:
            backward += flops(node) * 2 * (node in trained)
    return 1 + backward / forward
