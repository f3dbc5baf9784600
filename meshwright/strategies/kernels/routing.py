"""Moves rows between their tokens and the ranks that hold their experts. The counts depend on the data.

A pair is a token with one of its choices. On meta tensors, every count is the `rows` that the plan stands in for it.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.strategies.kernels.traits import kernel, planned_on_host, stream


def own_choices(choices: Tensor, experts: int, coordinates: Sequence[Tensor], copies: Sequence[int]) -> Tensor:
    """Of ranks with copies of these tokens, each sends its own share. The others' choose the number of `experts`."""
    if copies:
        index = sum(at * math.prod(copies[place + 1 :]) for place, at in enumerate(coordinates))
        is_own = torch.arange(len(choices), device=choices.device) % math.prod(copies) == index
        choices = torch.where(is_own.unsqueeze(1), choices, experts)
    return choices


def sort_pairs(
    choices: Tensor, experts: int, coordinates: Sequence[Tensor], copies: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """This rank's pairs by expert, and each expert's count."""
    keys = own_choices(choices, experts, coordinates, copies).reshape(-1).long()
    return keys.argsort(stable=True), keys.new_zeros(experts + 1).index_add_(0, keys, torch.ones_like(keys))[:experts]


travel_planner = planned_on_host(calls=40, kernels=8)


@travel_planner
def plan_travel(counts: Tensor, pairs: Tensor, coordinate: Tensor, held: Sequence[int], rows: int) -> Sequence[Tensor]:
    """From every member's counts: the traffic there and back, the pairs to send, the order that sorts the arrivals by
    expert and the one that undoes it, where each expert's end, and each one's expert. `held` is how many experts each
    member has.
    """
    ranks, slots = len(held), max(held)
    if counts.is_meta:
        shapes = (ranks, ranks), (ranks, ranks), (rows,), (rows,), (rows,), (slots,), (rows,)
        return [counts.new_empty(shape, dtype=torch.int32 if at == 5 else None) for at, shape in enumerate(shapes)]
    by_holder, index = counts.cpu().split(list(held), 1), int(coordinate)
    traffic, own = torch.stack([each.sum(1) for each in by_holder], 1), by_holder[index]
    experts, order = (
        torch.arange(held[index]).repeat(ranks).repeat_interleave(own.flatten()).to(pairs.device).sort(stable=True)
    )
    ends = F.pad(own.sum(0), (0, slots - held[index])).cumsum(0).to(pairs.device, torch.int32)
    leaving = pairs[: int(traffic[index].sum())]
    return traffic, traffic.t(), leaving, order, undoing(order), ends, experts + sum(held[:index])


def rows_of_pairs(x: Tensor, pairs: Tensor, choices: int) -> Tensor:
    """`x` has a row for each token, or for each of its choices."""
    return x.index_select(0, pairs // choices) if x.dim() == 2 else x.flatten(0, 1).index_select(0, pairs)


@kernel(stream)
def rows_to_tokens(rows: Tensor, pairs: Tensor, tokens: int, choices: int, summed: bool) -> Tensor:
    """A pair that another rank sent gets zeros."""
    if summed and len(rows):
        ranked, places = pairs.sort(stable=True)
        firsts = torch.searchsorted(ranked, torch.arange(tokens, device=rows.device) * choices)
        return F.embedding_bag(places, rows, firsts, mode="sum")
    by_pair = rows.new_zeros(tokens * choices, rows.shape[1]).index_copy_(0, pairs, rows)
    by_token = by_pair.unflatten(0, (tokens, choices))
    return by_token.sum(1) if summed else by_token


def undoing(order: Tensor) -> Tensor:
    return torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))


def slice_gradient(gradient: Tensor, sizes: Sequence[int], *where: int) -> Tensor:
    """As ATen's, for any number of rows."""
    return torch.ops.aten.slice_backward(gradient, [len(gradient), *sizes[1:]], *where)
