"""A linear layer's three products in float32."""

from torch import Tensor

from meshwright.strategies.kernels.cpu.library import rows_and_columns, run
from meshwright.strategies.kernels.experts import groups


def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return native_matmul(x, weight.t(), bias)


def native_matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    result = x.new_empty((*x.shape[:-1], matrix.shape[1]))
    _multiply(result, None if bias is None else bias.contiguous(), 0, _rows(x), matrix)
    return result


def native_weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return native_matmul(_rows(gradient).t(), _rows(x))


def add_native_weight_gradient_(total: Tensor, gradient: Tensor, x: Tensor) -> None:
    """`total` is contiguous."""
    _multiply(total, total, total.shape[1], _rows(gradient).t(), _rows(x))


def native_sorted_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    products = rows.new_empty(len(rows), weight.shape[1])
    for expert, own in groups(ends):
        _multiply(products[own], None, 0, rows[own], weight[expert].t())
    return products


def native_sorted_weight_gradient(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    total = rows.new_zeros(len(ends), gradient.shape[1], rows.shape[1])
    add_native_sorted_weight_gradient_(total, gradient, rows, ends)
    return total


def add_native_sorted_weight_gradient_(total: Tensor, gradient: Tensor, rows: Tensor, ends: Tensor) -> None:
    for expert, own in groups(ends):
        add_native_weight_gradient_(total[expert], gradient[own], rows[own])


def _multiply(result: Tensor, start: Tensor | None, start_stride: int, a: Tensor, b: Tensor) -> None:
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    sizes = (*a.shape, b.shape[1], start is not None, start_stride, *a.stride(), *b.stride())
    run("product", "product", (result, result if start is None else start, a, b), sizes)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(rows_and_columns(x))
