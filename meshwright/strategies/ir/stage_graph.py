"""One rank's share of a step, as a functional graph on local tensors, and the flat buffers that it uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from meshwright.strategies.ir.graph import TensorSpec
from meshwright.strategies.ir.mesh import Coordinate, Mesh, Placements

ALIGNMENT = 16  # elements; vector kernels need aligned starts


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: Placements
    stages: tuple[int, ...]  # more than one for a tied weight

    @property
    def decays(self) -> bool:
        return len(self.shape) >= 2

    @property
    def largest_shard(self) -> int:
        """The same on every mp rank, so that choices made by size agree between them."""
        return math.prod(self.placements.local_shape(self.shape, Coordinate(0, 0, 0)))


@dataclass(frozen=True)
class Slot:
    parameter: Parameter
    shape: tuple[int, ...]  # of this mp rank's shard
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Parameters laid end to end in a flat buffer, those that decay first.

    mp splits a parameter, and dp then splits the bucket: the optimizer's state from `sharding` 1, the gradients
    from 2 and the weights at 3.
    """

    slots: tuple[Slot, ...]
    size: int
    reductions: tuple[str, ...]  # the groups that its gradients are summed over, in order
    sharding: int = 0
    updated_here: bool = True  # if not, another stage keeps the optimizer's state

    @classmethod
    def pack(cls, parameters: Sequence[Parameter], reductions: tuple[str, ...], mesh: Mesh, mp: int) -> "Bucket":
        slots, offset = [], 0
        for parameter in sorted(parameters, key=lambda parameter: not parameter.decays):
            slots.append(
                Slot(parameter, parameter.placements.local_shape(parameter.shape, Coordinate(0, mp, 0)), offset)
            )
            offset = _round_up(slots[-1].end, ALIGNMENT)
        return cls(tuple(slots), _round_up(offset, ALIGNMENT * mesh.dp), reductions)

    @property
    def parameters(self) -> list[Parameter]:
        return [slot.parameter for slot in self.slots]

    @property
    def dtype(self) -> torch.dtype:
        return self.slots[0].parameter.dtype

    @property
    def decay_end(self) -> int:
        return next((slot.offset for slot in self.slots if not slot.parameter.decays), self.size)

    @property
    def kind(self) -> tuple[object, ...]:
        """Only buckets of one kind may merge.

        Replicated parameters stay apart from split ones so that their buckets are laid out alike on every rank
        that holds them. Sums then round alike, and the copies stay bit-identical.
        """
        first = self.slots[0].parameter
        return (self.reductions, self.dtype, bool(first.placements.shards()), first.stages)

    def shard(self, dp: int, ranks: int) -> range:
        return range(self.size // ranks * dp, self.size // ranks * (dp + 1))

    def held(self, from_stage: int, dp: int, ranks: int) -> range:
        """The elements that a dp rank holds of a buffer that is split from that sharding stage on."""
        if from_stage == 1 and not self.updated_here:
            return range(0)
        return self.shard(dp, ranks) if self.sharding >= from_stage else range(self.size)


@dataclass(frozen=True)
class Gpu:
    """What the choice of a GPU's kernels depends on."""

    capability: float  # 7.0 for a V100, 8.0 for an A100, 9.0 for an H100
    deterministic: bool

    @staticmethod
    def capability_here() -> float | None:
        """That of this machine's oldest GPU."""
        found = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        return min((major + minor / 10 for major, minor in found), default=None)


@dataclass
class StageGraph:
    """The joint graph that the ranks of one stage with the same local shapes run. `mp` is one such coordinate.

    Nodes that view a parameter or contribute to its gradient hold its name in `meta["parameter"]`.
    """

    graph: fx.Graph
    mesh: Mesh
    stage: int
    mp: int
    device: str
    layers: tuple[str, ...]
    gpu: Gpu | None = None
    buckets: list[Bucket] = field(default_factory=list)
    incoming: dict[tuple[str, int], dict[str, TensorSpec]] = field(default_factory=dict)  # by (direction, chunk)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
