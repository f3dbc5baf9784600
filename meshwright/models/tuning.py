"""Decides what trains: `model.lora` and `model.freeze`, on top of any model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.layout import LoraConfig, ModelConfig
from meshwright.conf.patterns import matches
from meshwright.models import adopting, expert_adapters, lora
from meshwright.models.adapter_files import StoredAdapter
from meshwright.models.family import ModelSource, initial_regions, structure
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
        if self._is_added(name):
            return lora.initial_value(name, shape, self.seed)
        return self.base.initial_weight(name, shape)

    def initial_regions(self, name: str, shape: Shape, regions: Sequence[Region]) -> list[Tensor]:
        if name not in self.adapter and not self._is_added(name):
            return initial_regions(self.base, name, shape, regions)
        whole = self.initial_weight(name, shape)
        return [whole[region] for region in regions]

    def _is_added(self, name: str) -> bool:
        return self.config.lora.is_on and name.endswith(lora.PARTS)


def tuned(
    config: ModelConfig, base: ModelSource, seed: int, saved: LoraConfig | None, new_tokens: bool, has_weights: bool
) -> tuple[ModelConfig, ModelSource]:
    """Settles `config.lora`. `saved` is a checkpoint's, which stands in for the adapter that its run began from.

    With `new_tokens`, the table and the head train whole. Without `has_weights`, the base is only for planning.
    """
    given = config.lora
    if not given.is_on:
        if idle := [key for key, value in given if value != LoraConfig.model_fields[key].default]:
            raise ConfigError(f"model.lora.{idle[0]} is set, but LoRA is off. Set model.lora.rank too.")
        return config, TunedSource(base, config, seed) if config.freeze else base
    model, adapter = structure(base), None
    if saved and saved.is_on:
        given = _as_saved(given, saved, model)
    else:
        given = lora.with_expert_targets(given, model)
        if given.pretrained is not None:
            adapter = adopting.with_stacks_named(StoredAdapter.open(given.pretrained), model)
            adapter = adopting.with_copies_settled(adapter, config, base, has_weights)
            given = adopting.settings_of(given, adapter, model)
    stacks = expert_adapters.targeted(model, given.experts)
    if given.gate_up_rank and not any(stack.endswith(expert_adapters.GATE_UP) for stack in stacks):
        raise ConfigError(
            "model.lora.gate_up_rank is set, but no routed experts' gate and up are adapted. Leave it out."
        )
    given = given.replace(experts=expert_adapters.shortest_names(model, stacks))
    whole = lora.matching(dict(model.named_modules()), given.modules_to_save, "modules_to_save")
    whole += lora.vocabulary_modules(model) if new_tokens else ()
    weights = {weight for path in whole for weight in model.get_submodule(path).parameters()}
    # PEFT would untie a module that trains from one that does not.
    whole = [path for path, each in model.named_modules() if weights & set(each.parameters(recurse=False))]
    paths = [path for path in lora.target_paths(model, given.targets) if path not in whole]
    targets = lora.shortest_targets(model, paths)
    if saved and saved.targets == tuple(dict.fromkeys(path.rpartition(".")[2] for path in paths)):
        is_the_same = {*lora.target_paths(model, saved.targets)} == {*paths}
        targets = saved.targets if is_the_same else targets  # as an early release spelt them for a mixture
    settled = given.replace(alpha=given.alpha or 2.0 * (given.rank or 0), targets=targets, modules_to_save=tuple(whole))
    config = config.replace(lora=settled)
    source = TunedSource(base, config, seed)
    if adapter is None:
        return config, source
    adapter = adopting.merged_into_whole(adapter, whole, base)
    return config, replace(source, adapter=adopting.starting_values(adapter, structure(source), given.pretrained))


def _as_saved(given: LoraConfig, saved: LoraConfig, model: nn.Module) -> LoraConfig:
    """The run may have come to train modules that its command does not name."""
    unset = ("modules_to_save", *(("rank", "alpha", "targets", "experts", "gate_up_rank") if given.pretrained else ()))
    given = given.replace(**{key: getattr(saved, key) for key in unset if not getattr(given, key)})
    if saved.experts and given.targets != saved.targets:  # an early release's targets left the experts alone
        given = lora.with_expert_targets(given, model)
    unnamed = [path for path in saved.modules_to_save if given.pretrained or path in lora.vocabulary_modules(model)]
    return given.replace(modules_to_save=(*given.modules_to_save, *unnamed))


def _freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (names := [name for name in weights if matches(pattern, name)]):
            raise ConfigError(f"model.freeze has {pattern}, which matches no parameter. {suggest(pattern, weights)}")
        for name in names:
            weights[name].requires_grad_(False)
