"""Sums whose bits do not depend on who adds what: a fixed tree over a model's blocks, and whole numbers elsewhere.

A float64 adds whole numbers below 2**53 without rounding, so in any order, and unlike an integer it keeps a NaN.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from meshwright.strategies.kernels.loss import IGNORED
from meshwright.strategies.kernels.traits import kernel

_DIGITS = 53
GRADIENT_BITS = 43  # after the point, which leaves a gradient's elements a range of 1,024
_METRIC_BITS = 22
_SQUARE_BITS = (22, 70)  # after the point: of the first level of a squared norm, and at least of its last
_AT_ONCE = {"cpu": 2**16, "cuda": 2**26}  # elements


def add_pairs(terms: Sequence[Tensor]) -> Tensor:
    """The first levels of the tree, which a run of neighbouring blocks can add without the others. Stacked."""
    terms = [x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for x in terms]
    while len(terms) % 2 == 0:
        terms = _next_level(terms)
    return torch.stack(terms) if len(terms) > 1 else terms[0].unsqueeze(0)


def add_rest(stacked: Tensor, dtype: torch.dtype) -> Tensor:
    terms = list(stacked.unbind())
    while len(terms) > 1:
        terms = _next_level(terms)
    return terms[0].to(dtype)


def _next_level(terms: Sequence[Tensor]) -> list[Tensor]:
    return [*map(torch.add, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]


def by_receiver(stacked: Tensor, ranks: int) -> Tensor:
    """From (terms, blocks, ...), a row for each rank with its blocks of every term."""
    return stacked.reshape(len(stacked), ranks, -1).transpose(0, 1).reshape(ranks, -1)


def one_row_each(ranks: int) -> Tensor:
    return torch.ones(ranks, ranks, dtype=torch.int64, device="cpu")


def own_copy(x: Tensor) -> Tensor:
    """A library may round by its operands' strides and addresses, so a block gets memory of its own."""
    return x.clone(memory_format=torch.contiguous_format)


def count_targets(targets: Tensor) -> int | None:
    return None if targets.is_meta else int((targets != IGNORED).sum())


def copy_of_block(x: Tensor, dim: int, ranges: Sequence[Sequence[int]]) -> Tensor:
    return torch.cat([x.narrow(dim, start, size) for start, size in ranges], dim).contiguous()


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(pieces), dim) if len(pieces) > 1 else pieces[0]


def in_units(pieces: Sequence[Tensor], dim: int, terms: int) -> Tensor:
    """One of so many terms of a gradient, which comes in pieces along `dim`.

    It becomes infinite if the terms could add up to more than float64 holds.
    """
    room = 2.0**128 / unit_limit(terms)  # float32 ends at 2**128
    units = (joined(pieces, dim).float() * 2.0**GRADIENT_BITS).round_().mul_(room).mul_(1 / room)
    return units.to(pieces[0].dtype)  # they have no more digits than the pieces had


def unit_limit(terms: int) -> float:
    """The first size, in units, that is too large for one of so many terms."""
    return 2.0 ** (_DIGITS - (terms - 1).bit_length())


@kernel(adds=in_units, fits=lambda *_: True)
def add_in_units_(total: Tensor, pieces: Sequence[Tensor], dim: int, terms: int) -> None:
    """Adds `in_units` of them, a cache's worth at a time."""
    term = joined(pieces, dim)
    size = term.numel() if term.is_meta else _AT_ONCE[term.device.type]
    for sums, part in zip(total.view(-1).split(size), term.reshape(-1).split(size), strict=True):
        sums.add_(in_units([part], 0, terms).double())


def from_units(total: Tensor, dtype: torch.dtype) -> Tensor:
    return total.to(dtype, copy=True).mul_(2.0**-GRADIENT_BITS)


def rounded_metric(term: Tensor) -> Tensor:
    """Sums of these are exact up to 2**31."""
    return (term * 2.0**_METRIC_BITS).round() * 2.0**-_METRIC_BITS


def square_levels(elements: int) -> tuple[int, ...]:
    """The bits after the point of each level. What so many elements leave over at one level fits in the next."""
    step = _DIGITS - elements.bit_length()
    return tuple(range(_SQUARE_BITS[0], _SQUARE_BITS[1] + step, step))


def square_sums(flats: Iterable[Tensor], levels: Sequence[int], like: Tensor) -> Tensor:
    """For each level, the sum of the squares' parts, in its units. Exact for a norm up to 46,000."""
    totals = like.new_zeros(len(levels), dtype=torch.float64)
    for block in (block for flat in flats for block in flat.split(_AT_ONCE[flat.device.type])):
        rest, parts = block.to(torch.float64, copy=True).square_(), []
        for before, bits in zip((0, *levels), levels, strict=False):
            whole = rest.mul_(2.0 ** (bits - before)).round()
            parts.append(whole.sum())
            rest.sub_(whole)
        totals += torch.stack(parts)
    return totals


def squared_norm(totals: Tensor, levels: Sequence[int]) -> Tensor:
    return sum((total * math.ldexp(1, -bits) for total, bits in zip(totals, levels, strict=True)), totals.new_zeros(()))
