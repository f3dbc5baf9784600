"""A user's own model: whatever `model._target_` builds from `model.args`."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import hydra.utils
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.faults import user_fault
from meshwright.conf.layout import GPT2Keys, ModelConfig
from meshwright.conf.targets import import_target
from meshwright.models.building import Survey, block_of, build_skeleton, build_weights
from meshwright.models.family import Conversion, ModelSource, Shapes, seed_of, structure
from meshwright.models.recipes import Recipe, as_stored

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
    """Its constructor draws the weights, a block at a time."""

    construct: Callable[[], nn.Module]
    seed: int
    survey: Survey

    def skeleton(self) -> nn.Module:
        return build_skeleton(self.construct, seed_of(self.seed, ""), self.survey)[0].float()

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if getattr(_built, "source", None) is not self or name not in _built.weights:
            block, _built.source, _built.weights = block_of(name), self, {}
            names = [other for other in self.survey.numbers if block_of(other) == block]
            _built.weights = build_weights(self.construct, self.survey, names, seed_of(self.seed, block))
        return _built.weights.pop(name)


class OwnFamily:
    shape_keys: tuple[str, ...] = ("n_positions", "vocab_size")

    def claims(self, config: ModelConfig, trusted: bool) -> bool:
        return True

    def describe(self, config: ModelConfig, saved: ModelConfig | None) -> ModelConfig:
        for key, field in GPT2Keys.model_fields.items():
            if getattr(config, key) != field.default:
                raise ConfigError(
                    f"model.{key}={getattr(config, key)} is a setting of the built-in GPT-2, but the model is "
                    f"{config.target}. Give that model's own settings as model.args.NAME=VALUE."
                )
        return config

    def summary(self, config: ModelConfig) -> tuple[str, str]:
        return str(config.target), ""

    def settle(self, config: ModelConfig, vocab_size: int) -> ModelConfig:
        """The constructor gets `vocab_size` if it takes one and has none."""
        takes_vocabulary = "vocab_size" in inspect.signature(find_target(config)).parameters
        return config.replace(
            vocab_size=None, args=({"vocab_size": vocab_size} if takes_vocabulary else {}) | config.args
        )

    def open(self, config: ModelConfig, seed: int) -> ModelSource:
        build = functools.partial(self._build, config)
        module, survey = build_skeleton(build, seed_of(seed, ""))
        if not survey.numbers:
            raise ConfigError(f"model._target_={config.target} has no parameters to train.")
        source = OwnSource(build, seed, survey)
        structure(source, built=module.float())
        return source

    def convert(self, config: ModelConfig, skeleton: nn.Module, stored: Shapes) -> Conversion:
        """A base model's tensors may be stored without the prefix of its module."""
        buffers, saved = dict(skeleton.named_buffers(remove_duplicate=False)), skeleton.state_dict(keep_vars=True)
        prefix, recipes = f"{getattr(skeleton, 'base_model_prefix', '')}.", {}
        for name in (*dict(skeleton.named_parameters(remove_duplicate=False)), *buffers):
            if (key := name if name in stored else name.removeprefix(prefix)) in stored:
                recipes[name] = as_stored(key, stored[key])
        return Conversion(recipes, spare=buffers.keys() - saved.keys())

    def rebuild(self, config: ModelConfig) -> nn.Module | None:
        return None

    def usual_storage(self, config: ModelConfig, tensors: Shapes) -> tuple[Shapes, Mapping[str, Recipe]]:
        return tensors, {name: as_stored(name, shape) for name, shape in tensors.items()}

    def exported_config(
        self, config: ModelConfig, source: dict[str, Any] | None, token_ids: Mapping[str, int | None]
    ) -> dict[str, Any]:
        return (source or {}) | {"_target_": config.target, "args": config.args}

    def construct(self, config: ModelConfig) -> Any:
        return hydra.utils.instantiate({**config.args, "_target_": config.target}, _convert_="all")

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
