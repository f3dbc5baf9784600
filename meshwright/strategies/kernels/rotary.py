"""Rotary positions, which pair each entry of the last dim's first half with that of its second."""

import torch
from torch import Tensor


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotary_backward(gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = (gradient * sin).chunk(2, -1)
    return gradient * cos + torch.cat([second, -first], -1)
