"""RMS norm over the last dim. Backward needs only the input and one number a row."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and each row's inverse root mean square."""
    inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * inverse * weight, inverse


def rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight."""
    normalised, weighted = x * inverse, gradient * weight
    of_x = (weighted - normalised * (weighted * normalised).mean(-1, keepdim=True)) * inverse
    return of_x, (gradient * normalised).reshape(-1, x.shape[-1]).sum(0)
