"""A gated MLP's activation times its other branch. SiLU and the tanh GELU are both x times a sigmoid of a cubic."""

import torch
from torch import Tensor

from meshwright.strategies.kernels.activation import GELU_CUBIC, GELU_LINEAR

COEFFICIENTS = {"silu": (1.0, 0.0), "gelu": (GELU_LINEAR, GELU_CUBIC)}  # of x and of its cube


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    x = _wide(gate)
    return (x * _sigmoid(x, activation) * up).to(gate.dtype)


def gated_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """The gradients of `gate` and `up` side by side, as the one product that made them both wants them."""
    (linear, cubic), x = COEFFICIENTS[activation], _wide(gate)
    sigmoid = _sigmoid(x, activation)
    slope = sigmoid + x * sigmoid * (1 - sigmoid) * (linear + 3 * cubic * x * x if cubic else linear)
    return torch.cat([(slope * up * gradient).to(gate.dtype), (x * sigmoid * gradient).to(gate.dtype)], -1)


def _sigmoid(x: Tensor, activation: str) -> Tensor:
    linear, cubic = COEFFICIENTS[activation]
    return torch.sigmoid(x * (linear + cubic * x * x) if cubic else x)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
