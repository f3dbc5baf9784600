"""What the trainer needs of an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.conf.schema import OptimConfig


class Step(NamedTuple):
    """The numbers of one update. They stay on the device, so that the host never waits for it."""

    rate: float | Tensor
    updates: Tensor  # so far, this one included
    divisor: Tensor  # of the gradients, for clipping and for fp16's scale
    skip: Tensor  # 1 if nothing may change, and else 0


class Optimizer(ABC):
    """By default, group 0 has the matrices, which decay, and group 1 the rest."""

    state: Mapping[str, str]  # torch's name for each tensor that it keeps of a parameter -> what to call it
    elementwise = True  # `update` then gets any runs of elements, and otherwise whole parameters

    def __init__(self, config: OptimConfig) -> None:
        self.config = config

    def group_of(self, name: str, shape: Sequence[int]) -> int:
        return int(len(shape) < 2)

    def weight_decay(self, group: int) -> float:
        return 0.0 if group else self.config.weight_decay

    @abstractmethod
    def update(
        self, group: int, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: Step
    ) -> None:
        """Changes the weights and their state in place. The state starts as zeros."""

    @abstractmethod
    def eager(self, group: int, weights: list[Tensor]) -> torch.optim.Optimizer:
        """The plain twin that `compare` holds it against."""
