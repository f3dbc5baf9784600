"""Stand-ins for ATen ops that need their input laid out in a certain way, which a graph does not promise."""

import torch
from torch import Tensor


def as_complex(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0], x[..., 1])


def dense(x: Tensor) -> Tensor:
    return x.contiguous()
