"""`exact.add_in_units_` as one kernel of torch's native compiler, for GPUs. No step rounds but the one that must."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.strategies.kernels import exact
from meshwright.strategies.kernels.traits import Work, kernel, traffic


def in_units(pieces: Sequence[Tensor], dim: int, terms: int) -> Tensor:
    """Stands for `exact.in_units` in a graph whose passes may use the compiler."""
    return exact.in_units(pieces, dim, terms)


def _cost(args: Sequence[Any], _: None) -> Work:
    total, pieces = args[:2]
    return Work("stream", bytes=2 * traffic(total) + traffic(pieces) * (3 if len(pieces) > 1 else 1))


@kernel(_cost, adds=in_units, fits=lambda *_: True)
def compiled_add_in_units_(total: Tensor, pieces: Sequence[Tensor], dim: int, terms: int) -> None:
    term = exact.joined(pieces, dim).reshape(-1)
    if not total.is_meta:
        _adding(exact.unit_limit(terms))(total.view(-1), term)


@functools.cache
def _adding(limit: float) -> Callable[..., Any]:
    def add_(total: Tensor, term: Tensor) -> None:
        units = (term.float() * 2.0**exact.GRADIENT_BITS).round()
        total.add_(torch.where(units.abs() < limit, units, units * torch.inf).double())

    return torch_private.compile_for_any_rows(add_, threads=1)
