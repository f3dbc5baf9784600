"""The twins of `kernels.rotary` for four dims, which read their inputs where they lie."""

import torch
from torch import Tensor

from meshwright.strategies.kernels.attention import dense_rows
from meshwright.strategies.kernels.cpu.library import run


def native_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _turn("forward", x, cos, sin)


def native_rotary_backward(gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _turn("backward", gradient, cos, sin)


def _turn(function: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    inputs, result = [each.expand(x.shape) for each in dense_rows([x, cos.float(), sin.float()])], x.new_empty(x.shape)
    sizes = *x.shape, *(step for each in inputs for step in each.stride()[:3])
    run("rotary", function, (inputs[0], result), sizes, others=[(table, torch.float32) for table in inputs[1:]])
    return result
