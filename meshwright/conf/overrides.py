"""Reads the words of a command line as people type them, and spells them for Hydra."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.keys import ALTERNATIVES, OPTIONAL_KEYS, PATH_KEYS, TEXT_KEYS
from meshwright.conf.trees import flattened


def text_override(key: str, text: str) -> str:
    return f"{key}={_quoted(text)}"


def list_override(key: str, texts: Sequence[str]) -> str:
    return f"{key}=[{','.join(map(_quoted, texts))}]"


def unset_if_deleted(override: str) -> str:
    """A deleted key takes its default, so one that can be unset is. So is a callback, which a stored run may have."""
    key = override.removeprefix("~").partition("=")[0]
    can_be_unset = key in OPTIONAL_KEYS or re.fullmatch(r"callbacks\.[^.]+", key)
    return f"{key}=null" if override.startswith("~") and can_be_unset else override


def displaced(overrides: Sequence[str]) -> dict[str, None]:
    """Of the keys that stand for each other, a typed one wins over a file's."""
    given = {key for override in overrides if not override.endswith("=null") for key in typed_keys(override)}
    found: dict[str, None] = {}
    for keys in ALTERNATIVES:
        if len(typed := [key for key in keys if key in given]) > 1:
            raise ConfigError(f"{typed[0]} and {typed[1]} stand for each other. Give one of them.")
        found |= {key: None for key in keys[1:] if typed and key not in typed}
    return found


def typed_keys(override: str) -> list[str]:
    """The keys that a valid override sets. One in braces sets several."""
    key, _, text = override.lstrip("+~").partition("=")
    if not text.startswith("{") or key in TEXT_KEYS:
        return [key]
    value = OverridesParser.create().parse_override(f"{key}={text}").value()
    return [inner for inner, _ in flattened({key: value})]


def spelled_for_hydra(override: str, groups: dict[str, list[str]]) -> str:
    """Lets any key be set with or without `+`, and any path be typed as it is."""
    key, equals, value = override.partition("=")
    key = key.lstrip("+")
    if key.startswith("~"):
        return override
    if not equals:
        raise ConfigError(f"'{override}' is not an override. Write KEY=VALUE, as in parallel.dp=2.")
    if key in ("search", "submit") or key.startswith(("hydra.", "hydra/")):
        raise ConfigError(f"{override} is a setting of a sweep. Add -m.")
    if key == "deepspeed" and key not in groups:  # as other trainers name the file
        raise ConfigError(f"deepspeed is a section, and takes no value. Use deepspeed.config={value}.")
    if key in groups:
        if "," in value:
            raise ConfigError(f"{key}={value} gives several values. Add -m to sweep them.")
        if value not in groups[key] and value != "null":
            advice = suggest(value, groups[key])
            if key == "model" and "/" in value:
                advice = f"For a pretrained model, write model.pretrained={value}."
            raise ConfigError(f"{key}={value} is not a known preset. {advice}")
        return f"{key}={value}"
    if key in PATH_KEYS and re.search(r"^\[(.*, *)?['\"].*\]$", value):
        pass  # a list with quoted paths is in Hydra's own grammar
    elif key in PATH_KEYS and re.fullmatch(r"\[[^]]*\]", value) and not Path(value).exists():
        value = f"[{','.join(_quoted(each.strip()) for each in value[1:-1].split(',') if each.strip())}]"
    elif key in TEXT_KEYS and value != "null" and not value.startswith(("'", '"')):
        value = _quoted(value)
    with contextlib.suppress(HydraException):  # Hydra reports bad syntax itself, when it composes
        if OverridesParser.create().parse_override(f"{key}={value}").is_sweep_override():
            raise ConfigError(
                f"{key}={value} gives several values. Add -m to sweep them, or write [{value}] for a list."
            )
    return f"++{key}={value}"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
