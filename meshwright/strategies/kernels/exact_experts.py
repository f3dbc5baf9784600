"""Exact mode's twins of the kernels on routed rows. What one sender has for one expert makes a product of its own.

Such a product has the same rows wherever the expert is held. `ends` has an entry for each expert and each sender.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.strategies.kernels import exact, routing
from meshwright.strategies.kernels.experts import groups, sorted_cost
from meshwright.strategies.kernels.traits import kernel, plain_product

_WHOLE_VECTORS = 64  # rows. A CPU rounds the elements that are left over after its last vector in another way.
_ALIGNMENT = 64  # bytes


@routing.travel_planner
def plan_travel(counts: Tensor, pairs: Tensor, coordinate: Tensor, held: Sequence[int], rows: int) -> Sequence[Tensor]:
    """The sorted arrivals end in copies of the first, which no product reads and which never go back."""
    plain = routing.plan_travel(counts, pairs, coordinate, held, rows)
    if counts.is_meta:
        return plain
    there, back, leaving, order, undoing, _, experts = plain
    own = counts.split(list(held), 1)[int(coordinate)]
    ends = F.pad(own, (0, max(held) - own.shape[1])).t().flatten().cumsum(0)
    return there, back, leaving, F.pad(order, (0, -len(order) % _WHOLE_VECTORS)), undoing, ends, experts


@kernel(plain_product)
def product_by_sender(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    products, senders = rows.new_zeros(len(rows), weight.shape[1]), len(ends) // len(weight)
    is_aligned = weight.stride(0) * weight.itemsize % _ALIGNMENT == 0
    for index, own in groups(ends):
        matrix = weight[index // senders]
        products[own] = exact.own_copy(rows[own]) @ (matrix if is_aligned else matrix.clone()).t()
    return products


@kernel(sorted_cost)
def gradient_in_units(experts: int, terms: int, gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """Of the experts' weights. Each sender's product is one of so many `terms`."""
    total = rows.new_zeros(experts, gradient.shape[1], rows.shape[1], dtype=torch.float64)
    for index, own in groups(ends):
        term = exact.own_copy(gradient[own]).t() @ exact.own_copy(rows[own])
        total[index * experts // len(ends)] += exact.in_units([term], 0, terms)
    return total
