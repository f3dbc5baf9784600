"""Reads the file that `--config-path` and `--config-name` name, such as a run's saved config.yaml."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from meshwright.conf.errors import ConfigError

KEY = "config_file"  # the override that the two flags become
_ONLY_IN_A_SAVED_ONE = {"passes", "rules", "launcher", "compare", "plan"}


def primary_override(folder: str | None, name: str | None) -> list[str]:
    if folder is None and name is None:
        return []
    path = Path(folder or ".").expanduser() / (name or "config")
    found = (each for each in (path.with_name(path.name + end) for end in (".yaml", ".yml")) if each.is_file())
    return [f"{KEY}={next(found, path if path.suffix else path.with_suffix('.yaml'))}"]


def read_primary(path: str, chosen_groups: Collection[str]) -> tuple[list[str], dict[str, Any]]:
    """The groups that it picks, as overrides, and its values. A group that the command line picks replaces its own."""
    try:
        values: Any = OmegaConf.to_container(OmegaConf.create(Path(path).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, yaml.YAMLError, AssertionError) as error:
        raise ConfigError(f"The config {path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict) or not values:
        raise ConfigError(f"The config {path} holds no settings.")
    picks = ["passes=none"] if values.keys() >= _ONLY_IN_A_SAVED_ONE else []
    for entry in values.pop("defaults", None) or ():
        if isinstance(entry, dict):
            picks += [
                f"{group.removeprefix('override ').lstrip('/')}={name or 'null'}" for group, name in entry.items()
            ]
        elif entry not in ("_self_", "config", "schema"):
            raise ConfigError(f"The defaults of {path} have {entry}. Name groups there, as in `- model: gpt2`.")
    return picks, {key: value for key, value in values.items() if key not in (*chosen_groups, "hydra")}
