"""`exact.add_in_units_` in one pass, with the same bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.strategies.kernels import exact
from meshwright.strategies.kernels.cache import has_compiler
from meshwright.strategies.kernels.cpu.library import run
from meshwright.strategies.kernels.traits import kernel


@kernel(adds=exact.in_units, fits=lambda capability, *_: capability is None and has_compiler())
def native_add_in_units_(total: Tensor, pieces: Sequence[Tensor], dim: int, terms: int) -> None:
    """`total` is dense."""
    by_rows, start = total.view(total.shape[:dim].numel(), -1), 0
    for piece in (piece.float().contiguous() for piece in pieces if piece.numel()):
        columns = piece.shape[dim:].numel()
        sizes, own = (len(by_rows), columns, by_rows.shape[1]), [(by_rows[:, start:], torch.float64)]
        run("units", "add_term", [piece], sizes, 2.0**exact.GRADIENT_BITS, exact.unit_limit(terms), others=own)
        start += columns
