"""What the trainer needs of an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.conf.patterns import matches
from meshwright.conf.schema import OptimConfig, OptimGroup


class Step(NamedTuple):
    """The numbers of one update. They stay on the device, so that the host never waits for it."""

    rate: float | Tensor  # the group's
    updates: Tensor  # so far, this one included
    divisor: Tensor  # of the gradients, for clipping and for fp16's scale
    skip: Tensor  # 1 if nothing may change, and else 0


MATRIX, VECTOR, HIDDEN_MATRIX = KINDS = range(3)
_UNGROUPED = OptimGroup(pattern="*")


class Optimizer(ABC):
    """A group's number tells its parameters' kind, and which of `optim.groups` they match. Vectors do not decay."""

    state: Mapping[str, str]  # torch's name for each tensor that it keeps of a parameter -> what to call it
    elementwise = True  # `update` then gets any runs of elements, and otherwise whole parameters
    map_gain = 0.0  # the most that `map_matrix` magnifies rounding by

    def __init__(self, config: OptimConfig) -> None:
        self.config = config

    def group_of(self, name: str, shape: Sequence[int], in_layer: bool = False) -> int:
        matching = (number for number, each in enumerate(self.config.groups, 1) if matches(each.pattern, name))
        return next(matching, 0) * len(KINDS) + (VECTOR if len(shape) < 2 else MATRIX)

    def weight_decay(self, group: int) -> float:
        own = self._settings(group).weight_decay
        return own if own is not None else 0.0 if group % len(KINDS) == VECTOR else self.config.weight_decay

    def rate_scale(self, group: int) -> float:
        return self._settings(group).lr_scale

    def _settings(self, group: int) -> OptimGroup:
        return (_UNGROUPED, *self.config.groups)[group // len(KINDS)]

    def maps_matrices(self, group: int) -> bool:
        """Whether only one part of the group's update needs whole matrices, so that the rest can run on shards.

        Then `direction` runs on the shards, `map_matrix` on one rank, and `update` gets its result as the gradient.
        """
        return False

    def direction(self, gradient: Tensor, state: Mapping[str, Tensor], step: Step) -> Tensor:
        raise NotImplementedError

    def map_matrix(self, matrix: Tensor) -> Tensor:
        raise NotImplementedError

    def map_flops(self, shape: Sequence[int]) -> int:
        raise NotImplementedError

    @abstractmethod
    def update(
        self, group: int, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: Step
    ) -> None:
        """Changes the weights and their state in place. The state starts as zeros."""

    @abstractmethod
    def eager(self, group: int, weights: list[Tensor]) -> torch.optim.Optimizer:
        """The plain twin that `compare` holds it against."""
