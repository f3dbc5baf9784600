"""A linear layer's three products, of float32 or bfloat16 operands. Their sums are float32.

Given `real` rows, they spend nothing on the others, which are padding: its gradients are zero, and nothing that
counts reads its values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies.kernels import exact
from meshwright.strategies.kernels.cpu.library import native_kernel, rows_and_columns, run
from meshwright.strategies.kernels.experts import by_expert, by_token, product_cost, sorted_cost, unsorted_cost
from meshwright.strategies.kernels.gradients import cost_of_adding
from meshwright.strategies.kernels.traits import Tensors, Work, plain_product, traffic

Real = Sequence[slice] | None  # in order, and at least one
_RESULT_TYPES = torch.bfloat16, torch.float32, torch.float64


@native_kernel(plain_product, fresh=True)
def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, real: Real = None) -> Tensor:
    """Padding gets a real row's result, as a model may divide by a row's norm."""
    result = _real_products(x, weight.t(), bias, real)
    if real:
        for gap in _gaps(result, real):
            gap.copy_(_rows(result)[real[0].start])
    return result


@native_kernel(plain_product, fresh=True)
def native_matmul(x: Tensor, matrix: Tensor, real: Real = None) -> Tensor:
    result = _real_products(x, matrix, None, real)
    if real:
        for gap in _gaps(result, real):
            gap.zero_()
    return result


@native_kernel(lambda args, result: cost_of_adding([result, *args], None))
def native_weight_gradient(gradient: Tensor, x: Tensor, real: Real = None) -> Tensor:
    total = x.new_empty(gradient.shape[-1], x.shape[-1], dtype=torch.float32)
    add_native_weight_gradient_(total, gradient, x, real, overwrite=True)
    return total.to(x.dtype)


def _is_float_sum(_capability: float | None, _term: torch.dtype, total: torch.dtype) -> bool:
    return total == torch.float32


@native_kernel(cost_of_adding, adds=native_weight_gradient, fits=_is_float_sum)
def add_native_weight_gradient_(
    total: Tensor, gradient: Tensor, x: Tensor, real: Real = None, overwrite: bool = False
) -> None:
    """`total` is contiguous."""
    for index, (own_gradient, own_x) in enumerate(_parts(real, gradient, x)):
        _multiply("product", total, None if overwrite and not index else total, own_gradient.t(), own_x)


def _cost_in_units(args: Sequence[Any], result: Tensor | None) -> Work:
    gradients, inputs = args[-4:-2]
    flops = sum(2 * gradient.shape[-1] * x.numel() for gradient, x in zip(gradients, inputs, strict=True))
    return Work("product", flops, traffic(args, args[0] if result is None else result), inputs[0].itemsize)


@native_kernel(_cost_in_units)
def weight_gradient_in_units(gradients: Tensors, inputs: Tensors, dim: int, terms: int) -> Tensor:
    """`exact.in_units` of the weight gradients that these pairs give."""
    return exact.in_units(list(map(native_weight_gradient, gradients, inputs)), dim, terms)


@native_kernel(_cost_in_units, adds=weight_gradient_in_units, fits=lambda *_: True)
def add_weight_gradient_in_units_(total: Tensor, gradients: Tensors, inputs: Tensors, dim: int, terms: int) -> None:
    """With the same bits, and no term in memory."""
    sizes = [each.shape[-1] for each in (gradients, inputs)[dim]]
    for part, gradient, x in zip(total.split(sizes, dim), gradients, inputs, strict=True):
        _multiply("product", part, part, _rows(gradient).t(), _rows(x), limit=exact.unit_limit(terms))


@native_kernel(plain_product)
def native_sorted_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    products = rows.new_empty(len(rows), weight.shape[1])
    _multiply("sorted_product", products, None, rows, weight.mT, ends)
    return products


@native_kernel(sorted_cost)
def native_sorted_weight_gradient(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    total = rows.new_zeros(len(ends), gradient.shape[1], rows.shape[1], dtype=torch.float32)
    add_native_sorted_weight_gradient_(total, gradient, rows, ends)
    return total.to(rows.dtype)


@native_kernel(sorted_cost, adds=native_sorted_weight_gradient, fits=_is_float_sum)
def add_native_sorted_weight_gradient_(total: Tensor, gradient: Tensor, rows: Tensor, ends: Tensor) -> None:
    """`total` is contiguous."""
    _multiply("add_sorted_gradient", total, total, gradient.t(), rows, ends)


@native_kernel(product_cost, fresh=True)
def native_expert_product(x: Tensor, order: Tensor, ends: Tensor, weight: Tensor, summed: bool) -> Tensor:
    return by_token(native_sorted_product(by_expert(x, order), ends, weight), order, summed)


@native_kernel(unsorted_cost)
def native_expert_weight_gradient(gradient: Tensor, x: Tensor, order: Tensor, ends: Tensor) -> Tensor:
    return native_sorted_weight_gradient(by_expert(gradient, order), by_expert(x, order), ends)


@native_kernel(unsorted_cost, adds=native_expert_weight_gradient, fits=_is_float_sum)
def add_native_expert_weight_gradient_(total: Tensor, gradient: Tensor, x: Tensor, order: Tensor, ends: Tensor) -> None:
    add_native_sorted_weight_gradient_(total, by_expert(gradient, order), by_expert(x, order), ends)


def _real_products(x: Tensor, matrix: Tensor, bias: Tensor | None, real: Real) -> Tensor:
    result = x.new_empty((*x.shape[:-1], matrix.shape[1]))
    start = None if bias is None else bias.float().contiguous()
    for own_result, own_x in _parts(real, result, x):
        _multiply("product", own_result, start, own_x, matrix)
    return result


def _parts(real: Real, first: Tensor, second: Tensor) -> list[tuple[Tensor, Tensor]]:
    first, second = _rows(first), _rows(second)
    return [(first[rows], second[rows]) for rows in real] if real else [(first, second)]


def _gaps(x: Tensor, real: Sequence[slice]) -> Sequence[Tensor]:
    return _rows(x).tensor_split([end for rows in real for end in (rows.start, rows.stop)])[::2]


def _multiply(
    function: str,
    result: Tensor,
    start: Tensor | None,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    limit: float = 0,
) -> None:
    """`start` is the result or a bias. With `ends`, either the result or `b` has a matrix for each expert.

    A float64 result is a sum in exact mode's units, with that `limit`.
    """
    if not a.shape[1] and start is not result:  # the kernel writes nothing for a sum of no terms
        result.copy_(result.new_zeros(()) if start is None else start)
    a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (a, b))
    stack = b if b.dim() == 3 else result
    narrow, floats, units = (result if result.dtype == dtype else None for dtype in _RESULT_TYPES)
    others = [(narrow, a.dtype), (floats, torch.float32), (start if units is None else None, torch.float32)]
    others += [(units, torch.float64), (ends, torch.int32)]
    strides = result.stride(-2), result.stride(-2) * (start is result), *a.stride(), *b.stride()[-2:]
    sizes = *a.shape, b.shape[-1], *strides, len(stack), stack.stride(0)
    run("product", function, (a, b), sizes, 2.0**exact.GRADIENT_BITS, limit, others=others)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(rows_and_columns(x))
