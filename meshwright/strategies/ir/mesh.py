"""The device mesh, and how a tensor lies on it. A mesh has axes; a tensor has dims."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from torch import Tensor

from meshwright.conf.layout import ParallelConfig

# The axes that tensors are placed on, outermost first, and what each splits: a dim of the batch's fields, by its name,
# or the weights, by rules. Where two axes shard one dim, the later one cuts up the earlier one's shard.
AXES = {"dp": "samples", "cp": "sequence", "mp": "weights"}
EXPERTS = "ep"  # splits experts' weights over runs of a stage's ranks, so it adds none
PIPELINE = "pp"  # splits the graph instead
WORLD = "world"
_POSITIONAL = ("dp", "mp", PIPELINE)  # these are also shown when they are not in use
ItemT = TypeVar("ItemT")


class ByAxis(Generic[ItemT]):
    """One item for each axis, read as `x.dp` or `x["dp"]`. It never changes."""

    default: ClassVar[Any]

    def __init__(self, *positional: ItemT, **named: ItemT) -> None:
        given = dict(zip(_POSITIONAL, positional, strict=False), **named)
        self._items = {axis: item for axis, item in given.items() if item != self.default}

    def __getitem__(self, axis: str) -> ItemT:
        return self._items.get(axis, self.default)

    def __getattr__(self, axis: str) -> ItemT:
        if axis not in (*AXES, EXPERTS, PIPELINE):
            raise AttributeError(axis)
        return self[axis]

    def on(self, axis: str, item: ItemT) -> Self:
        return self if self[axis] == item else type(self)(**self._items | {axis: item})

    def shown(self) -> dict[str, ItemT]:
        return {axis: self[axis] for axis in (*AXES, EXPERTS, PIPELINE) if axis in _POSITIONAL or axis in self._items}

    def __iter__(self) -> Iterator[ItemT]:
        return iter(self.shown().values())

    def __eq__(self, other: object) -> bool:
        return other is self or (type(other) is type(self) and vars(other) == vars(self))

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{axis}={item!r}' for axis, item in self.shown().items())})"


class Coordinate(ByAxis[int]):
    default = 0

    def __str__(self) -> str:
        return ", ".join(f"{axis}={index}" for axis, index in self.shown().items())


class Mesh(ByAxis[int]):
    """Ranks count along the last of `AXES` first, and along pp last, so the chattiest axis stays within a machine."""

    default = 1

    @classmethod
    def of(cls, parallel: ParallelConfig) -> "Mesh":
        return cls(**{axis: getattr(parallel, axis) for axis in (*AXES, EXPERTS, PIPELINE)})

    @property
    def size(self) -> int:
        return math.prod(self[axis] for axis in (*AXES, PIPELINE))

    @property
    def split_axes(self) -> list[str]:
        return [axis for axis in AXES if self[axis] > 1]

    def coordinate(self, rank: int) -> Coordinate:
        found = {axis: rank // stride % self[axis] for axis, stride in self._strides().items()}
        return Coordinate(**found, ep=rank % self.ep)

    def rank(self, at: Coordinate) -> int:
        return sum(at[axis] * stride for axis, stride in self._strides().items())

    def replica(self) -> list[Coordinate]:
        """The ranks that share one stage of one copy of the model. Only they can have shards of different shapes."""
        return [self.coordinate(rank) for rank in range(self._strides()["dp"])]

    def index_in_replica(self, rank: int) -> int:
        return rank % self._strides()["dp"]

    @property
    def data_group(self) -> str:
        """The ranks that run one shard of the weights on different tokens."""
        return "+".join(axis for axis in self.split_axes if splits_batch(axis)) or "dp"

    @property
    def within_stage(self) -> str:
        return "+".join(self.split_axes) or "dp"

    @property
    def expert_group(self) -> str:
        """The ranks that hold the same experts."""
        return f"{self.within_stage}%{self.ep}"

    def members(self, group: str, rank: int) -> tuple[int, ...]:
        """The ranks that `rank` meets in a group: `WORLD`, an axis, part of one ("pp:0,3"), or several ("dp+mp").

        Of those, "dp[4]" has a run of four, and "dp%4" every fourth.
        """
        return tuple(self._members(group, rank))

    def index_in(self, group: str, rank: int) -> int:
        return self._members(group, rank).index(rank)

    @functools.lru_cache(maxsize=256)  # noqa: B019 (meshes are small, and every bucket asks)
    def group_size(self, group: str) -> int:
        return len(self._members(group, 0))

    def _members(self, group: str, rank: int) -> Sequence[int]:
        if group in (WORLD, EXPERTS):
            return range(self.size) if group == WORLD else range(rank - rank % self.ep, rank - rank % self.ep + self.ep)
        if part_of := re.fullmatch(r"(.+)(?:\[(\d+)\]|%(\d+))", group):
            whole, count = self._members(part_of[1], rank), int(part_of[2] or part_of[3])
            before, within = divmod(whole.index(rank), count)
            return whole[before * count : (before + 1) * count] if part_of[2] else whole[within::count]
        strides, spans = self._strides(), [span.partition(":") for span in group.split("+")]
        step, size = min(strides[axis] for axis, _, _ in spans), math.prod(self[axis] for axis, _, _ in spans)
        if ":" not in group and step * size == max(strides[axis] * self[axis] for axis, _, _ in spans):
            first = rank - rank // step % size * step
            return range(first, first + step * size, step)  # which answers at once, however large
        at, found = self.coordinate(rank), [rank]
        for axis, _, part in spans:
            steps = [int(index) - at[axis] for index in (part.split(",") if part else range(self[axis]))]
            found = [member + each * strides[axis] for member in found for each in steps]
        return sorted(found)

    def _strides(self) -> dict[str, int]:
        axes = (PIPELINE, *AXES)
        return {axis: math.prod(self[inner] for inner in axes[index + 1 :]) for index, axis in enumerate(axes)}

    @property
    def product(self) -> str:
        """How the ranks come about, for messages."""
        return " x ".join(f"parallel.{axis}={size}" for axis, size in self.shown().items() if axis != EXPERTS)

    def __str__(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in self.shown().items())


def splits_batch(axis: str) -> bool:
    return AXES[axis] != "weights"


def stage_group(stages: Sequence[int]) -> str:
    """Names the group of ranks that differ only in being on these stages."""
    return f"{PIPELINE}:" + ",".join(map(str, sorted(stages)))


def stages_of(group: str) -> tuple[int, ...]:
    return tuple(map(int, group.partition(":")[2].split(",")))


def spans_stages(group: str) -> bool:
    return group == WORLD or PIPELINE in group


@dataclass(frozen=True)
class Replicate:
    """Every rank of the axis holds the whole value."""

    def __str__(self) -> str:
        return "Replicate"


@dataclass(frozen=True)
class Partial:
    """The value is the sum of what the ranks of the axis hold."""

    def __str__(self) -> str:
        return "Partial"


@dataclass(frozen=True)
class Shard:
    """Rank i of the axis holds `sizes[i]` consecutive entries of `dim`.

    A dim that is made of several `parts`, as a fused weight is, has each of them split in that way.
    """

    dim: int
    sizes: tuple[int, ...]
    parts: tuple[tuple[int, ...], ...] = ()  # each one's sizes, if there are several

    @classmethod
    def of_parts(cls, dim: int, parts: Sequence[Sequence[int]]) -> "Shard":
        return cls(dim, tuple(map(sum, zip(*parts, strict=True))), tuple(map(tuple, parts)) if len(parts) > 1 else ())

    @classmethod
    def balanced(cls, dim: int, length: int, ranks: int, unit: int = 1) -> "Shard":
        each, extra = divmod(length // unit, ranks)
        return cls(dim, tuple((each + (index < extra)) * unit for index in range(ranks)))

    @property
    def is_even(self) -> bool:
        return len(set(self.sizes)) == 1

    @property
    def each_part(self) -> tuple[tuple[int, ...], ...]:
        return self.parts or (self.sizes,)

    def ranges(self, index: int) -> list[range]:
        """The entries that a rank holds, part by part."""
        found, start = [], 0
        for sizes in self.each_part:
            found.append(range(start + sum(sizes[:index]), start + sum(sizes[: index + 1])))
            start += sum(sizes)
        return found

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (shards are small, and layers repeat them)
    def scaled(self, dim: int, times: int, over: int) -> "Shard | None":
        """The same split of another dim, which has `times` entries for every `over` of this one, if it cuts none."""
        if any(size * times % over for sizes in self.each_part for size in sizes):
            return None
        return Shard.of_parts(dim, [[size * times // over for size in sizes] for sizes in self.each_part])

    def within(self, piece: range) -> "Shard | None":
        """The split of a range of the dim, if that is made of whole parts and leaves each rank something."""
        starts = list(itertools.accumulate(map(sum, self.each_part), initial=0))
        if not piece or piece.start not in starts or piece.stop not in starts:
            return None
        shard = Shard.of_parts(self.dim, self.each_part[starts.index(piece.start) : starts.index(piece.stop)])
        return shard if all(shard.sizes) else None

    def __str__(self) -> str:
        sizes = f"{len(self.sizes)} x {self.sizes[0]}" if self.is_even else " + ".join(map(str, self.sizes))
        return f"Shard(dim {self.dim}: {sizes}{f', in {len(self.parts)} parts' if self.parts else ''})"


Region = tuple[slice, ...]
Placement = Replicate | Partial | Shard


class Placements(ByAxis[Placement]):
    default = Replicate()

    def shards(self) -> dict[str, Shard]:
        items = self._items
        return {axis: item for axis in (*AXES, EXPERTS) if isinstance(item := items.get(axis), Shard)} if items else {}

    @property
    def is_partial(self) -> bool:
        return Partial() in self._items.values()

    def fit(self, shape: Sequence[int]) -> bool:
        """Whether each shard's sizes add up to its dim, or to the equal parts that an earlier axis leaves of it."""
        lengths: dict[int, int | None] = dict(enumerate(shape))
        for shard in self.shards().values():
            if lengths.get(shard.dim) != sum(shard.sizes):
                return False
            lengths[shard.dim] = shard.sizes[0] if shard.is_even and not shard.parts else None
        return True

    def blocks(self, shape: Sequence[int], at: Coordinate) -> Iterator[tuple[Region, Region]]:
        """Each block of a global tensor that the rank at a coordinate holds, and where it lies in the local tensor."""
        held = [[range(length)] for length in shape]
        for axis, shard in self.shards().items():
            (outer,) = held[shard.dim]
            held[shard.dim] = [outer[each.start : each.stop] for each in shard.ranges(at[axis]) if each]
        starts = (itertools.accumulate(map(len, ranges), initial=0) for ranges in held)
        for block in itertools.product(*map(zip, held, starts)):
            yield (
                tuple(slice(each.start, each.stop) for each, _ in block),
                tuple(slice(start, start + len(each)) for each, start in block),
            )

    def take(self, whole: Tensor, at: Coordinate) -> Tensor:
        """A copy of what the rank at a coordinate holds of a global tensor."""
        local = whole.new_zeros(self.local_shape(whole.shape, at))
        for there, here in self.blocks(whole.shape, at):
            local[here] = whole[there]
        return local

    def local_shape(self, shape: Sequence[int], at: Coordinate) -> tuple[int, ...]:
        """Every rank has room for as many experts as the fullest, so that all can run one program."""
        sizes = {x.dim: max(x.sizes) if axis == EXPERTS else x.sizes[at[axis]] for axis, x in self.shards().items()}
        return tuple(sizes.get(dim, length) for dim, length in enumerate(shape))

    def __str__(self) -> str:
        return ", ".join(f"{axis}: {placement}" for axis, placement in self.shown().items() if axis != PIPELINE)
