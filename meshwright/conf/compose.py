"""Composes the Hydra groups and the command line into a checked Config."""

import dataclasses
import functools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from meshwright.conf import primary, saved, unnamed
from meshwright.conf.deepspeed.keys import nested, tuning_options
from meshwright.conf.deepspeed.reading import import_ds_config
from meshwright.conf.environment import hidden_values
from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.foreign_keys import translation
from meshwright.conf.keys import BUDGETS, keys_of
from meshwright.conf.overrides import displaced, spelled_for_hydra, typed_keys, unset_if_deleted
from meshwright.conf.own_groups import search_path, yaml_files
from meshwright.conf.provenance import Provenance
from meshwright.conf.schema import Config
from meshwright.conf.trees import dotted, flattened, leaves

ModelT = TypeVar("ModelT", bound=BaseModel)

_LARGEST_PASS_OPTION = 1e18
_NO_PACKAGE = "An experiment's file must begin with the line '# @package _global_'. Add it."

ConfigStore.instance().store(name="schema", node=unnamed.marked_defaults(), provider="meshwright")


def load_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """The config that these Hydra overrides give. `config_dir` adds a folder of the user's own groups."""
    files = [word.partition("=")[2] for word in overrides if word.startswith(f"{primary.KEY}=")]
    overrides = [unset_if_deleted(word) for word in overrides if not word.startswith(f"{primary.KEY}=")]
    file = primary.read_primary(files[-1], [word.partition("=")[0] for word in overrides]) if files else primary.NONE
    values, provenance = _compose([*file.picks, *overrides], config_dir, file.values)
    typed = [key for override in overrides for key in typed_keys(override)]
    if file.is_saved:
        saved.refuse_code(files[-1], file.values, values, typed)
    saved.refuse_concealed(values)
    values = nested(displaced(overrides), values)
    config = validate(Config, values)
    _check_pass_options(config)
    tuning_options(config.deepspeed.options)
    if config.deepspeed.config is not None:
        changes, settings, shares = import_ds_config(config, typed)
        config = validate(Config, nested(changes, values))
        provenance = dataclasses.replace(provenance, rate_shares=shares, file_settings=settings)
    typed_passes = frozenset(key.split(".")[1] for key in typed if key.startswith("passes."))
    return config.with_provenance(**vars(provenance) | {"typed_passes": typed_passes})


def _check_pass_options(config: Config) -> None:
    """Each pass checks the rest. A user's own sets its own limits."""
    for (name, *option), value in leaves(config.passes):
        is_absurd = isinstance(value, int | float) and abs(value) > _LARGEST_PASS_OPTION
        if is_absurd and "_target_" not in config.passes[str(name)]:
            key = dotted(("passes", name, *option))
            raise ConfigError(f"{key}={value} is more than the limit of {_LARGEST_PASS_OPTION:g}.")


def _compose(overrides: Sequence[str], config_dir: str | Path | None, own: dict[str, Any]) -> tuple[Any, Provenance]:
    arguments = search_path(config_dir)
    try:
        ConfigStore.instance().store(name="primary_values", node=own, provider="meshwright")
        with hydra.initialize_config_module("meshwright.conf", version_base="1.3"):
            groups = _groups(config_dir)
            arguments += [spelled_for_hydra(override, groups) for override in overrides]
            composed = hydra.compose("config", arguments, return_hydra_config=True)
            values, provenance = _resolved(composed)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = error.__cause__ or error
        if "@experiment." in str(cause):
            raise ConfigError(_NO_PACKAGE) from error
        raise ConfigError(f"The config cannot be read: {' '.join(str(cause).split())}") from error
    if "experiment" in values:
        raise ConfigError(_NO_PACKAGE)
    callbacks = values["callbacks"] if isinstance(values.get("callbacks"), dict) else {}
    removed = frozenset(name for name, settings in callbacks.items() if settings is None)
    for name in removed:
        del callbacks[name]
    picked = str(composed.hydra.runtime.choices["passes"])
    preset = picked if picked != "default" or "passes=default" in arguments else None
    return values, dataclasses.replace(provenance, preset=preset, removed_callbacks=removed)


def _resolved(composed: DictConfig) -> tuple[Any, Provenance]:
    """`${hydra:...}` reads a global, which a sweep or the caller may be using."""
    shared = HydraConfig.instance()
    before = shared.cfg
    shared.set_config(composed)
    try:
        ours = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        raw: Any = OmegaConf.to_container(ours)
        values = unnamed.named_values(ours, raw)
        return values, Provenance(hidden_values(raw, values), unnamed.assumptions(ours, raw))
    finally:
        shared.cfg = before


def _groups(config_dir: str | Path | None) -> dict[str, list[str]]:
    groups = {group: list(options) for group, options in _built_in_groups().items()}
    for folder in Path(config_dir).glob("[!.]*/") if config_dir is not None else ():
        for path in yaml_files(folder):
            if path.stem in _built_in_groups().get(folder.name, ()):
                raise ConfigError(f"{path} has the name of a built-in config, which would hide it. Rename it.")
            groups.setdefault(folder.name, []).append(path.stem)
    return groups


@functools.cache
def _built_in_groups() -> dict[str, list[str]]:
    """Hydra would take as long to list them as to compose."""
    files = {folder.name: yaml_files(folder) for folder in sorted(Path(__file__).parent.glob("*/"))}
    return {group: [path.stem for path in paths] for group, paths in files.items() if paths}


def load_comparison(overrides: Sequence[str], config_dir: str | Path | None = None) -> tuple[Config, dict[str, Config]]:
    """A comparison's config, and that of each of its strategies. A strategy is a line of further overrides."""
    if not any(word.lstrip("+").partition("=")[0] in BUDGETS for word in overrides):
        overrides = ["train.steps=10", *overrides]  # enough to show most faults, and quick
    config = load_config(overrides, config_dir)
    if config.compare.strategies and config.compare.runs:
        raise ConfigError("compare.strategies and compare.runs are both set. Compare either strategies or two runs.")
    try:
        lines = {line or "as given": shlex.split(line) for line in config.compare.strategies}
    except ValueError as error:
        raise ConfigError(f"compare.strategies={list(config.compare.strategies)} cannot be read: {error}.") from error
    return config, {label: load_config([*overrides, *words], config_dir) for label, words in lines.items()}


def validate(schema: type[ModelT], values: Any, prefix: str = "", other_keys: Sequence[str] = ()) -> ModelT:
    """Checks values against a schema, and words the first fault for the user."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = prefix + ".".join(map(str, fault["loc"]))
        leaf, _ = next(flattened({key: fault["input"]}))
        ours = translation(leaf) if schema is Config else None
        if fault["type"] == "extra_forbidden":
            known = [name for name, _ in keys_of(schema, prefix)] + [prefix + name for name in other_keys]
            message = f"{key} is not a config key. {ours or suggest(leaf, known)}"
        elif fault["type"] == "missing":
            message = f"{key} is missing. Give it a value."
        elif fault["type"] == "dict_type":
            message = f"{key}={fault['input']} takes options, as in {key}.enabled=true."
        elif fault["type"] == "model_type" and ours:
            message = f"{key} is a section, and takes no value. {ours}"
        else:
            message = f"{key}={fault['input']} is not valid. {fault['msg']}."
        raise ConfigError(message) from None
