"""`exact.add_in_units_` in one pass, with the same bits."""

from torch import Tensor

from meshwright.strategies.kernels import exact
from meshwright.strategies.kernels.cpu.library import run


def native_add_in_units_(total: Tensor, term: Tensor, terms: int) -> None:
    tensors, limit = (total, term.float().contiguous()), 2.0**128 / exact.headroom(terms)
    run("units", "add_in_units", tensors, [total.numel()], 2.0**exact.GRADIENT_BITS, limit)
