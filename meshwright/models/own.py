"""A user's own model: whatever `model._target_` builds from `model.args`."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra.utils
from safetensors import safe_open
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.faults import user_fault
from meshwright.conf.layout import ModelConfig
from meshwright.conf.targets import import_target
from meshwright.models.building import block_of, build_skeleton, build_weights
from meshwright.models.family import ModelSource, Weights, seed_of
from meshwright.models.stored import stored_tensors

_GPT2_KEYS = ("n_layer", "n_head", "n_embd", "bias", "dropout", "attention_dropout", "layer_norm_eps")
_built = threading.local()  # the block that this rank's thread is reading


def find_target(config: ModelConfig) -> Any:
    assert config.target is not None
    if not callable(found := import_target("model", config.target)):
        raise ConfigError(
            f"model._target_={config.target} is not a class or a function. Name one that builds the model."
        )
    return found


@dataclass(frozen=True)
class OwnSource:
    """Its constructor draws the weights, a block at a time, unless they are `stored` under (file, key)."""

    construct: Callable[[], nn.Module]
    seed: int
    numbers: dict[str, int | None]
    stored: Mapping[str, tuple[Path, str]] = field(default_factory=dict)

    def skeleton(self) -> nn.Module:
        return build_skeleton(self.construct, seed_of(self.seed, ""))[0].float()

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.stored:
            path, key = self.stored[name]
            with safe_open(path, "pt") as stored:
                return stored.get_tensor(key).float()
        if getattr(_built, "source", None) is not self or name not in _built.weights:
            block, _built.source, _built.weights = block_of(name), self, {}
            names = [other for other in self.numbers if block_of(other) == block]
            _built.weights = build_weights(self.construct, self.numbers, names, seed_of(self.seed, block))
        return _built.weights.pop(name)


class OwnFamily:
    def claims(self, config: ModelConfig, trusted: bool) -> bool:
        return True

    def describe(self, config: ModelConfig, saved: ModelConfig | None) -> ModelConfig:
        for key in _GPT2_KEYS:
            if getattr(config, key) != ModelConfig.model_fields[key].default:
                raise ConfigError(
                    f"model.{key}={getattr(config, key)} is a setting of the built-in GPT-2, but the model is "
                    f"{config.target}. Give that model's own settings as model.args.NAME=VALUE."
                )
        return config

    def settle(self, config: ModelConfig, vocab_size: int) -> ModelConfig:
        """The constructor gets `vocab_size` if it takes one and has none."""
        takes_vocabulary = "vocab_size" in inspect.signature(find_target(config)).parameters
        return config.replace(
            vocab_size=None, args=({"vocab_size": vocab_size} if takes_vocabulary else {}) | config.args
        )

    def open(self, config: ModelConfig, seed: int, pretrained: str | None) -> ModelSource:
        build = functools.partial(self._build, config)
        skeleton, numbers = build_skeleton(build, seed_of(seed, ""))
        if not numbers:
            raise ConfigError(f"model._target_={config.target} has no parameters to train.")
        return OwnSource(build, seed, numbers, self._find_stored(pretrained, skeleton) if pretrained else {})

    def rebuild(self, config: ModelConfig) -> nn.Module | None:
        return None

    def export(self, config: ModelConfig, weights: Weights, end_of_text: int | None) -> tuple[dict[str, Any], Weights]:
        return {"_target_": config.target, "args": config.args}, weights

    def construct(self, config: ModelConfig) -> Any:
        return hydra.utils.instantiate({**config.args, "_target_": config.target}, _convert_="all")

    def current_names(self, skeleton: nn.Module, keys: Iterable[str]) -> dict[str, str]:
        """Each stored key, under the name that the model has for it."""
        return {key: key for key in keys}

    def _build(self, config: ModelConfig) -> nn.Module:
        find_target(config)  # a rank's process may not have imported it yet
        try:
            module = self.construct(config)
        except Exception as error:  # the user's code may raise anything
            cause = f"cannot be built from model.args: {user_fault(error)}"
            raise ConfigError(f"model._target_={config.target} {cause}") from error
        if not isinstance(module, nn.Module):
            raise ConfigError(f"model._target_={config.target} gives a {type(module).__name__}, not a torch.nn.Module.")
        return module

    def _find_stored(self, source: str, skeleton: nn.Module) -> dict[str, tuple[Path, str]]:
        """A tied weight may be stored under any of its names, and a base model's without the prefix of its module."""
        tensors, prefix = stored_tensors(source), f"{getattr(skeleton, 'base_model_prefix', '')}."
        spellings: dict[nn.Parameter, list[str]] = {}
        for name, weight in skeleton.named_parameters(remove_duplicate=False):
            spellings.setdefault(weight, []).extend([name, name.removeprefix(prefix)])
        keys = self.current_names(skeleton, tensors)
        found = {}
        for weight, names in spellings.items():
            key = next((keys[name] for name in names if name in keys), None)
            if key is None or tensors[key][1] != tuple(weight.shape):
                raise ConfigError(
                    f"model.pretrained={source}: the model needs {names[0]} of shape {tuple(weight.shape)}, but the "
                    f"weights have {tensors[key][1] if key else 'none'}. Use the model and settings that saved them."
                )
            found[names[0]] = (tensors[key][0], key)
        return found
