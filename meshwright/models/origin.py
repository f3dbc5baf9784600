"""What a model has beside its parameters. Checkpoints carry it, so a resume or an export needs no source at hand."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.models.recipes import Recipe
from meshwright.models.stored import Entry


@dataclass(frozen=True)
class Storage:
    """How the model's files hold it. A tied weight has a recipe for each stored copy."""

    entries: dict[str, Entry]
    recipes: list[tuple[str, Recipe]]


@dataclass(frozen=True)
class Origin:
    buffers: Mapping[str, Tensor] = field(default_factory=dict)  # the persistent ones, by the module's names
    storage: Storage | None = None  # this and the rest are a pretrained model's
    unused: Mapping[str, Tensor] = field(default_factory=dict)  # such as a vision tower, by their stored keys
    files: Mapping[str, bytes] = field(default_factory=dict)  # config.json and its like


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    saved = module.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name in saved}


def with_buffers(module: nn.Module, values: Mapping[str, Tensor]) -> nn.Module:
    for name, buffer in persistent_buffers(module).items() if values else ():
        if name in values:
            if values[name].shape != buffer.shape:
                raise ConfigError(
                    f"The model's buffer {name} has the shape {tuple(buffer.shape)}, but was saved with "
                    f"{tuple(values[name].shape)}. Use the model and settings that saved it."
                )
            owner, _, own_name = name.rpartition(".")
            setattr(module.get_submodule(owner), own_name, values[name].to(buffer.dtype, copy=True))
    return module
