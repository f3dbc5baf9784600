"""How a model's tensor is put together from stored ones. A recipe only moves elements, so it can be undone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # one for each dim, with its start and its stop


@dataclass(frozen=True)
class Recipe:
    """Plain data, which a checkpoint holds as JSON."""

    kind: Literal["stored", "joined", "viewed", "row_zeroed", "grown"]
    shape: Shape
    parts: tuple["Recipe", ...] = ()
    key: str = ""  # of the stored tensor
    at: int = 0  # the dim of a join, the offset of a view, or the zeroed row
    strides: Shape = ()  # of a view, within its row-major part

    def sources(self) -> set[str]:
        return {self.key} if self.kind == "stored" else {key for part in self.parts for key in part.sources()}

    def read(self, stored: Callable[[str], Tensor], region: Region | None = None) -> Tensor:
        """Asks only for the stored tensors that the region touches. The result may be a view of one."""
        region = tuple(slice(0, length) for length in self.shape) if region is None else region
        if self.kind == "stored":
            return stored(self.key)[region]
        if self.kind == "viewed":
            whole = self.parts[0].read(stored).contiguous()
            return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.at)[region]
        if self.kind == "row_zeroed":
            rows = torch.arange(region[0].start, region[0].stop)
            return self.parts[0].read(stored, region).masked_fill((rows == self.at)[:, None], 0)
        if self.kind == "grown":  # a new token starts as the mean of the others, which changes the loss least
            old, own = self.parts[0].read(stored), region[0]
            added = max(0, own.stop - max(own.start, len(old)))
            mean = old.mean(0, dtype=torch.float64) if added else old[0]
            return torch.cat([old[own].float(), mean.float().expand(added, *old.shape[1:])])[:, *region[1:]]
        pieces, start, wanted = [], 0, region[self.at]
        for part in self.parts:
            within = slice(max(wanted.start - start, 0), min(wanted.stop - start, part.shape[self.at]))
            if within.start < within.stop:
                pieces.append(part.read(stored, (*region[: self.at], within, *region[self.at + 1 :])))
            start += part.shape[self.at]
        return torch.cat(pieces, self.at) if pieces else torch.empty([part.stop - part.start for part in region])

    def undo(self, value: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The stored tensors that would give `value`, with zeros where the recipe takes nothing from them."""
        if self.kind == "stored":
            yield self.key, value
        elif self.kind == "joined":
            pieces = value.split([part.shape[self.at] for part in self.parts], self.at)
            for part, piece in zip(self.parts, pieces, strict=True):
                yield from part.undo(piece)
        elif self.kind == "viewed":
            whole = value.new_zeros(self.parts[0].shape)
            whole.as_strided(self.shape, self.strides, self.at).copy_(value)
            yield from self.parts[0].undo(whole)
        else:
            yield from self.parts[0].undo(value)

    def stand_in(self) -> Tensor:
        return torch.empty(self.shape, device="meta")

    def viewed_as(self, view: Tensor) -> "Recipe":
        """`view` is one of `stand_in()`."""
        return Recipe("viewed", tuple(view.shape), (self,), at=int(view.storage_offset()), strides=view.stride())


def as_stored(key: str, shape: Sequence[int]) -> Recipe:
    return Recipe("stored", tuple(shape), key=key)


def joined(parts: Sequence[Recipe], dim: int) -> Recipe:
    dim %= len(parts[0].shape)
    if len(others := {(part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        raise ValueError(f"the shapes {sorted({part.shape for part in parts})} cannot be joined")
    before, after = others.pop()
    return Recipe("joined", (*before, sum(part.shape[dim] for part in parts), *after), tuple(parts), at=dim)


def undo_all(recipes: Sequence[tuple[str, Recipe]], value_of: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each stored tensor, as soon as all that are cut from it have been seen."""
    awaited = Counter(key for _, recipe in recipes for key in recipe.sources())
    sums: dict[str, Tensor] = {}
    for name, recipe in recipes:
        for key, share in recipe.undo(value_of(name)):
            sums[key] = sums[key] + share if key in sums else share
        for key in recipe.sources():
            awaited[key] -= 1
            if not awaited[key]:
                yield key, sums.pop(key)
