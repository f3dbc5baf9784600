"""The products of a mixture of experts. Rows are sorted by expert only inside a kernel, and none is dropped.

`order` lists the (token, choice) pairs by expert, and `ends` says where each expert's end in it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.strategies.kernels.routing import rows_of_pairs, undoing
from meshwright.strategies.kernels.traits import Work, kernel, plain_product, product, tensors_in

_ALIGNMENT = 8  # entries of a row, for torch's grouped product
_MOST_GROUPS = 1023  # that it takes at once on a GPU
product_cost = product(lambda _, x, order, ends, weight, summed: 2 * order.numel() * weight[0].numel())
# Of a weight's gradient. A form that adds itself up has the same last arguments.
unsorted_cost = product(lambda *args: 2 * args[-2].numel() * args[-4].shape[-1] * args[-3].shape[-1])
sorted_cost = product(lambda *args: 2 * args[-3].numel() * args[-2].shape[1])


def route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    ranked, order = choices.contiguous().view(-1).sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(experts, device=choices.device), right=True, out_int32=True)
    return order.view(choices.shape), ends


def count(choices: Tensor, experts: int, counted: Tensor | None = None) -> Tensor:
    ones = torch.ones_like(choices, dtype=torch.float64) * (1 if counted is None else counted)
    return ones.new_zeros(experts).index_add_(0, choices.flatten(), ones.flatten())


def load(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The busiest expert's count as a multiple of the mean, and how many experts got nothing."""
    return counts.max() / counts.mean(), (counts == 0).sum()


def toward_even_load(bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    """An expert that got less than the mean rises by `rate`, and one that got more falls."""
    direction = (counts.sum() - counts * len(counts)).sign()
    return bias + rate * direction.to(bias.dtype).view(bias.shape)


def is_grouped(weight: Tensor) -> bool:
    """Whether one call serves all the experts. Otherwise each gets its own, and the host must read `ends`."""
    return weight.dtype == torch.bfloat16 and not any(size % _ALIGNMENT for size in weight.shape[1:])


def _grouped(products: Work, args: Sequence[Any], seen: Sequence[Work]) -> list[Work]:
    ends = next(x for x in tensors_in(args) if x.dtype == torch.int32)
    order = next((x for x in tensors_in(args) if x.dtype == torch.int64), None)  # if the rows come unsorted
    rows = next(len(x) for x in tensors_in(args) if x.dim() == 2) if order is None else order.numel()
    sorting = [each for each in seen if each.kind != "product"]  # of the rows, to their experts and back
    return [*sorting, products._replace(experts=len(ends), rows=rows)]


@kernel(product_cost, steps=_grouped, fresh=True)
def expert_product(x: Tensor, order: Tensor, ends: Tensor, weight: Tensor, summed: bool) -> Tensor:
    return by_token(sorted_product(by_expert(x, order), ends, weight), order, summed)


@kernel(unsorted_cost, steps=_grouped)
def expert_weight_gradient(gradient: Tensor, x: Tensor, order: Tensor, ends: Tensor) -> Tensor:
    return sorted_weight_gradient(by_expert(gradient, order), by_expert(x, order), ends)


@kernel(unsorted_cost, steps=_grouped, adds=expert_weight_gradient)
def add_expert_weight_gradient_(total: Tensor, gradient: Tensor, x: Tensor, order: Tensor, ends: Tensor) -> None:
    add_sorted_weight_gradient_(total, by_expert(gradient, order), by_expert(x, order), ends)


@kernel(plain_product, steps=_grouped)
def sorted_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    if is_grouped(weight) and not rows.is_meta and len(rows):
        return _grouped_product(rows.contiguous(), ends, weight)
    products = rows.new_empty(len(rows), weight.shape[1])
    for expert, own in groups(ends):
        torch.mm(rows[own], weight[expert].t(), out=products[own])
    return products


@kernel(sorted_cost, steps=_grouped)
def sorted_weight_gradient(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    shape = len(ends), gradient.shape[-1], rows.shape[-1]
    if is_grouped(rows.new_empty(shape, device="meta")) and not rows.is_meta and len(rows):
        return _grouped_weight_gradient(gradient.contiguous(), rows.contiguous(), ends)
    add_sorted_weight_gradient_(total := rows.new_zeros(shape), gradient, rows, ends)
    return total


@kernel(sorted_cost, steps=_grouped, adds=sorted_weight_gradient)
def add_sorted_weight_gradient_(total: Tensor, gradient: Tensor, rows: Tensor, ends: Tensor) -> None:
    for expert, own in groups(ends):
        total[expert].addmm_(gradient[own].t(), rows[own])


def _grouped_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    products = F.grouped_mm(rows, weight[:_MOST_GROUPS].mT, offs=ends[:_MOST_GROUPS])
    for own, start in _further_calls(ends):
        part = F.grouped_mm(_rolled(rows, start), weight[own].mT, offs=ends[own] - start)
        is_earlier = torch.arange(len(rows), device=rows.device) < start
        products = torch.where(is_earlier.unsqueeze(1), products, _rolled(part, -start))
    return products


def _grouped_weight_gradient(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """A GPU may leave the matrix of an expert with no rows unwritten."""
    parts = [F.grouped_mm(gradient.t(), rows, offs=ends[:_MOST_GROUPS])]
    for own, start in _further_calls(ends):
        parts.append(F.grouped_mm(_rolled(gradient, start).t(), _rolled(rows, start), offs=ends[own] - start))
    is_idle = ends == F.pad(ends[:-1], (1, 0))
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).masked_fill_(is_idle.view(-1, 1, 1), 0)


def _further_calls(ends: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The experts of each grouped product after the first, and the row at which theirs start."""
    for first in range(_MOST_GROUPS, len(ends), _MOST_GROUPS):
        yield slice(first, first + _MOST_GROUPS), ends[first - 1]


def _rolled(rows: Tensor, start: Tensor) -> Tensor:
    """With the row at `start` first. A slice would make the host wait for that number."""
    return rows.index_select(0, (torch.arange(len(rows), device=rows.device) + start) % len(rows))


def by_expert(x: Tensor, order: Tensor) -> Tensor:
    return rows_of_pairs(x, order.flatten(), order.shape[1])


def by_token(products: Tensor, order: Tensor, summed: bool) -> Tensor:
    places = undoing(order.flatten()).view(order.shape)
    return F.embedding_bag(places, products, mode="sum") if summed else F.embedding(places, products)


def groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    bounds = itertools.pairwise([0, *([] if ends.is_meta else ends.tolist())])
    return ((expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if start < stop)
