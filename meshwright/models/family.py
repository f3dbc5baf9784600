"""What the trainer needs of a kind of model."""

import hashlib
from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from meshwright.conf.layout import ModelConfig

Weights = Mapping[str, Tensor]


class ModelSource(Protocol):
    """One model: its structure without weights, and its weights one at a time."""

    def skeleton(self) -> nn.Module:
        """The module. Its parameters' values are never read, so they may be on the meta device."""

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """One whole parameter's starting value, on the CPU."""


class Family(Protocol):
    """A run calls `describe`, `settle` and `open`, in that order. The other two take a checkpoint's config."""

    def claims(self, config: ModelConfig, trusted: bool) -> bool:
        """Unless the config is `trusted`, no code that it names may be imported."""

    def describe(self, config: ModelConfig, saved: ModelConfig | None) -> ModelConfig:
        """Fills in all that the data does not decide. `saved` is a checkpoint's account of `config.pretrained`."""

    def settle(self, config: ModelConfig, vocab_size: int) -> ModelConfig:
        """Fills in the rest. `vocab_size` stays unset if only running the model can tell it."""

    def open(self, config: ModelConfig, seed: int, pretrained: str | None) -> ModelSource:
        """Its weights are read from `pretrained`, or else drawn."""

    def rebuild(self, config: ModelConfig) -> nn.Module | None:
        """The skeleton, or None if that would run code which the config names."""

    def export(self, config: ModelConfig, weights: Weights, end_of_text: int | None) -> tuple[dict[str, Any], Weights]:
        """The content of config.json, and the tensors as the family stores them."""


def seed_of(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])
