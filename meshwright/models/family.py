"""What the trainer needs of a kind of model."""

import copy
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.conf.layout import ModelConfig
from meshwright.models.recipes import Recipe, Region, Shape

Shapes = Mapping[str, Shape]


class ModelSource(Protocol):
    """One model: its structure without weights, and its weights one at a time."""

    def skeleton(self) -> nn.Module:
        """A new module. Its parameters' values are never read, so they may be on the meta device."""

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """One whole parameter's starting value, on the CPU."""


_structures = WeakIdKeyDictionary()  # by source, and not on it, as sources are sent to the ranks


def structure(source: ModelSource, built: nn.Module | None = None) -> nn.Module:
    """The source's skeleton, built only once, so the caller must not change it. `built` is one that exists already."""
    if source not in _structures:
        _structures[source] = source.skeleton() if built is None else built
    return _structures[source]


def initial_regions(source: ModelSource, name: str, shape: Shape, regions: Sequence[Region]) -> list[Tensor]:
    """A source that can read parts of a parameter alone has a method of this name."""
    if read := getattr(source, "initial_regions", None):
        return read(name, shape, regions)
    whole = source.initial_weight(name, shape)
    return [whole[region] for region in regions]


def coded_regions(source: Any, name: str, shape: Shape, regions: Sequence[Region]) -> list[tuple[Tensor, Tensor]]:
    """Of a parameter that has a `format`: the codes, and a scale for each. A source that wraps another has a `base`."""
    while not hasattr(source, "coded_regions"):
        source = source.base
    return source.coded_regions(name, shape, regions)


def filled(skeleton: nn.Module, value_of: Callable[[str, Shape], Tensor]) -> nn.Module:
    """A copy whose parameters have these values. Tied ones stay tied."""
    weights: dict[int, Any] = {
        id(weight): nn.Parameter(value_of(name, tuple(weight.shape)), weight.requires_grad)
        for name, weight in skeleton.named_parameters()
    }
    return copy.deepcopy(skeleton, weights)


@dataclass(frozen=True)
class Conversion:
    """What a family makes of the tensors in a model's files."""

    recipes: Mapping[str, Recipe]  # by the module's names for its parameters and buffers
    spare: Collection[str] = ()  # stored tensors that are known to be no part of the text model
    optional: Collection[str] = ()  # parameters that are never stored, as the constructor computes them


class Family(Protocol):
    """A run calls `describe`, `settle`, `open` and `convert`, in that order. The rest take a checkpoint's config."""

    shape_keys: tuple[str, ...]  # of `model`, beside `args`; a resumed run cannot change them

    def claims(self, config: ModelConfig, trusted: bool) -> bool:
        """Unless the config is `trusted`, no code that it names may be imported."""

    def describe(self, config: ModelConfig, saved: ModelConfig | None) -> ModelConfig:
        """Fills in all that the data does not decide. `saved` is a checkpoint's account of `config.pretrained`."""

    def summary(self, config: ModelConfig) -> tuple[str, str]:
        """For a run's heading: the name, and what follows the number of layers."""

    def settle(self, config: ModelConfig, vocab_size: int) -> ModelConfig:
        """Fills in the rest. `vocab_size` stays unset if only running the model can tell it."""

    def open(self, config: ModelConfig, seed: int) -> ModelSource:
        """With weights that are drawn."""

    def convert(self, config: ModelConfig, skeleton: nn.Module, stored: Shapes) -> Conversion:
        """`stored` lists the tensors of `config.pretrained`."""

    def rebuild(self, config: ModelConfig) -> nn.Module | None:
        """The skeleton, or None if that would run code which the config names."""

    def usual_storage(self, config: ModelConfig, tensors: Shapes) -> tuple[Shapes, Mapping[str, Recipe]]:
        """How to store a model that came from no files. A stored tensor that is in no recipe holds zeros."""

    def exported_config(
        self, config: ModelConfig, source: dict[str, Any] | None, token_ids: Mapping[str, int | None]
    ) -> dict[str, Any]:
        """The content of config.json. `source` is the pretrained model's, and `token_ids` are the tokenizer's."""


def seed_of(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])
