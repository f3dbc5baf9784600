"""Decides what trains: `model.lora` and `model.freeze`, on top of any model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.layout import LoraConfig, ModelConfig
from meshwright.conf.patterns import matches
from meshwright.models import lora
from meshwright.models.adapter_files import StoredAdapter
from meshwright.models.family import ModelSource, initial_regions
from meshwright.models.recipes import Region, Shape


@dataclass(frozen=True)
class TunedSource:
    base: ModelSource
    config: ModelConfig
    seed: int
    adapter: Mapping[str, Tensor] = field(default_factory=dict)

    def skeleton(self) -> nn.Module:
        model = self.base.skeleton()
        if self.config.lora.is_on:
            lora.add_adapters(model, self.config.lora)
        _freeze(model, self.config.freeze)
        return model

    def initial_weight(self, name: str, shape: Shape) -> Tensor:
        if name in self.adapter:
            return self.adapter[name].clone()
        return (
            lora.initial_value(name, shape, self.seed)
            if self._is_added(name)
            else self.base.initial_weight(name, shape)
        )

    def initial_regions(self, name: str, shape: Shape, regions: Sequence[Region]) -> list[Tensor]:
        if name not in self.adapter and not self._is_added(name):
            return initial_regions(self.base, name, shape, regions)
        whole = self.initial_weight(name, shape)
        return [whole[region] for region in regions]

    def _is_added(self, name: str) -> bool:
        return self.config.lora.is_on and name.endswith((lora.DOWN, lora.UP))


def tuned(
    config: ModelConfig, base: ModelSource, seed: int, saved: LoraConfig | None, resized: bool
) -> tuple[ModelConfig, ModelSource]:
    """Settles `config.lora`. `saved` is a checkpoint's, which stands in for the adapter that its run began from."""
    given = config.lora
    if not given.is_on:
        if idle := [key for key, value in given if value != LoraConfig.model_fields[key].default]:
            raise ConfigError(f"model.lora.{idle[0]} is set, but LoRA is off. Set model.lora.rank too.")
        return config, TunedSource(base, config, seed) if config.freeze else base
    model, adapter = base.skeleton(), None
    if saved and saved.is_on:
        unset = ("modules_to_save", *(("rank", "alpha", "targets") if given.pretrained else ()))
        given = given.replace(**{key: getattr(saved, key) for key in unset if not getattr(given, key)})
    elif given.pretrained is not None:
        given = _as_stored(given, adapter := StoredAdapter.open(given.pretrained), model)
    whole = lora.matching(dict(model.named_modules()), given.modules_to_save, "modules_to_save")
    whole += lora.vocabulary_modules(model) if resized else ()
    weights = {weight for path in whole for weight in model.get_submodule(path).parameters()}
    # PEFT would untie a module that trains from one that does not.
    whole = [path for path, each in model.named_modules() if weights & set(each.parameters(recurse=False))]
    paths = [path for path in lora.target_paths(model, given.targets) if path not in whole]
    settled = given.replace(
        alpha=given.alpha or 2.0 * (given.rank or 0),
        targets=lora.shortest_targets(model, paths),
        modules_to_save=tuple(whole),
    )
    source = TunedSource(base, config := config.replace(lora=settled), seed)
    return config, source if adapter is None else TunedSource(base, config, seed, _fitted(adapter, source))


def _as_stored(given: LoraConfig, adapter: StoredAdapter, model: nn.Module) -> LoraConfig:
    if foreign := {*adapter.targets, *adapter.whole_modules} - dict(model.named_modules()).keys():
        raise ConfigError(f"model.lora.pretrained={given.pretrained} adapts {min(foreign)}, which the model lacks.")
    theirs = {"rank": adapter.rank, "alpha": adapter.alpha, "targets": {*adapter.targets}}
    ours = {
        "rank": given.rank,
        "alpha": given.alpha,
        "targets": given.targets and {*lora.target_paths(model, given.targets)},
    }
    for key in (key for key in ours if ours[key] not in (None, theirs[key])):
        raise ConfigError(f"model.lora.{key} is not that of model.lora.pretrained={given.pretrained}. Leave it unset.")
    whole = (*given.modules_to_save, *adapter.whole_modules)
    return given.replace(rank=adapter.rank, alpha=float(adapter.alpha), targets=adapter.targets, modules_to_save=whole)


def _fitted(adapter: StoredAdapter, source: TunedSource) -> dict[str, Tensor]:
    """Its tensors, under the first name of each weight."""
    model, label, found = (
        source.skeleton(),
        f"model.lora.pretrained={source.config.lora.pretrained}",
        dict[str, Tensor](),
    )
    first = {weight: name for name, weight in model.named_parameters()}
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name in {*adapter.tensors, *(name for name in weights if name.endswith((lora.DOWN, lora.UP)))}:
        theirs, ours = (tuple(each[name].shape) if name in each else "none" for each in (adapter.tensors, weights))
        if theirs != ours:
            raise ConfigError(
                f"{label}: for {name}, it has {theirs} and the model {ours}. Name the model that it tunes."
            )
        if not torch.equal(found.setdefault(first[weights[name]], adapter.tensors[name]), adapter.tensors[name]):
            raise ConfigError(f"{label} has other values for {name} than for the weight that the model ties it to.")
    return found


def _freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (names := [name for name in weights if matches(pattern, name)]):
            raise ConfigError(f"model.freeze has {pattern}, which matches no parameter. {suggest(pattern, weights)}")
        for name in names:
            weights[name].requires_grad_(False)
