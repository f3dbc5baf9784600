"""Describes what a rank holds as boxes of global tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from meshwright.strategies.ir.mesh import Coordinate
from meshwright.strategies.ir.stage_graph import Slot

Index = tuple[int, ...]


class Box(NamedTuple):
    name: str
    shape: Index  # of the global tensor
    offsets: Index
    values: Tensor

    @classmethod
    def whole(cls, name: str, values: Tensor) -> "Box":
        return cls(name, tuple(values.shape), (0,) * values.dim(), values)

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offsets, self.values.shape, strict=True))


def slot_boxes(prefix: str, slot: Slot, at: Coordinate, flat: Tensor, held: range, wanted: range) -> Iterator[Box]:
    """Views of the slot's elements within `wanted`. `flat` is the bucket's elements in `held`."""
    parameter = slot.parameter
    blocks = list(parameter.placements.blocks(parameter.shape, at))
    start, stop = max(slot.offset, wanted.start), min(slot.end, wanted.stop)
    position = start - held.start
    for offsets, sizes in cover(slot.shape, start - slot.offset, stop - slot.offset):
        values = flat[position : position + math.prod(sizes)].view(sizes)
        position += values.numel()
        for there, here in blocks:
            inside = [
                slice(max(part.start - first, 0), max(part.stop - first, 0))
                for part, first in zip(here, offsets, strict=True)
            ]
            if (overlap := values[tuple(inside)]).numel():
                corner = (
                    far.start + max(first - near.start, 0)
                    for far, near, first in zip(there, here, offsets, strict=True)
                )
                yield Box(prefix + parameter.name, parameter.shape, tuple(corner), overlap)


def cover(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The offsets and sizes of the boxes that make up a range of a row-major tensor's elements, in order."""
    if not shape and start < stop:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        if not within and (rows := (stop - start) // row_size):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, within + stop - start)
            yield from (((row, *offsets), (1, *sizes)) for offsets, sizes in cover(shape[1:], within, end))
            start += end - within
