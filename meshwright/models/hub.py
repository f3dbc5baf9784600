"""Finds a file in a local folder, in a Hugging Face repository, or in their cache when the hub does not answer.

`key` names the setting in errors, and `source` is its value.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from meshwright.conf.errors import ConfigError

# A cache that has any of these has been given the repository, so its name is not a typing error.
_LANDMARKS = ("config.json", "tokenizer.json", "model.safetensors", "model.safetensors.index.json")
SETTINGS_FILES = (
    *("config.json", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_TEMPLATES = "additional_chat_templates"
_BESIDE_A_TOKENIZER = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "merges.txt", "vocab.txt"),
)


class _NotCachedError(ConfigError):
    """The cache has other files of the repository, and the hub cannot be asked about this one."""


def find_file(key: str, source: str, filename: str) -> Path | None:
    """An optional file. Without the hub, a cached repository is taken to have only the files that are cached."""
    try:
        return fetch_file(key, source, filename)
    except _NotCachedError:
        return None


def find_files(key: str, source: str, filenames: Iterable[str]) -> dict[str, Path]:
    """Optional files. A hub that has once not answered is not waited for again."""
    found, answers = {}, True
    for name in filenames:
        try:
            path = fetch_file(key, source, name) if answers else _cached(source, name)
        except _NotCachedError:
            path, answers = None, False
        if path is not None:
            found[name] = path
    return found


def tokenizer_files(key: str, source: str) -> dict[str, bytes]:
    """All that belongs to a tokenizer, apart from its tokenizer.json."""
    found = find_files(key, source, _BESIDE_A_TOKENIZER)
    if template := found.get("chat_template.jinja"):  # a default one, which named ones may come with
        names = {f"{_TEMPLATES}/{path.name}" for path in template.parent.glob(f"{_TEMPLATES}/*.jinja")}
        if not Path(source).expanduser().is_dir():
            from huggingface_hub import list_repo_tree

            with contextlib.suppress(Exception):  # there is no such folder, or no hub and so only the cache
                names |= {each.path for each in list_repo_tree(source, _TEMPLATES)}
        found |= find_files(key, source, sorted(names))
    return {name: path.read_bytes() for name, path in found.items()}


def is_model_file(name: str) -> bool:
    """Whether `tokenizer_files` or `SETTINGS_FILES` could have this name."""
    return name in (*SETTINGS_FILES, *_BESIDE_A_TOKENIZER) or bool(re.fullmatch(rf"{_TEMPLATES}/[^/\\]+\.jinja", name))


def _cached(source: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(source, filename)
    return Path(path) if isinstance(path, str) else None


def require_file(key: str, source: str, filename: str, advice: str) -> Path:
    """`advice` ends the error for a source that is known to lack the file."""
    if (path := fetch_file(key, source, filename)) is None:
        raise ConfigError(f"{key}={source} has no {filename}. {advice}")
    return path


def fetch_file(key: str, source: str, filename: str) -> Path | None:
    """None only if the source is known to lack the file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow, and a folder needs none

    try:
        return Path(hf_hub_download(source, filename))
    except Exception as error:  # the hub client raises its own, its HTTP library's and the OS's errors
        # The second is also what a gated or private repository answers without a token.
        unanswered = isinstance(error, errors.LocalEntryNotFoundError | errors.RepositoryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unanswered:
            return None
        hides_cause = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None
        cause = type(error.__cause__ if hides_cause else error).__name__
        if not (unanswered and any(_cached(source, name) for name in _LANDMARKS)):
            raise ConfigError(
                f"{key}={source} is not a folder, and Hugging Face did not serve it ({cause}). "
                "Check the path or the name, and the network."
            ) from error
        if try_to_load_from_cache(source, filename) is not None:  # the cache has noted that there is no such file
            return None
        raise _NotCachedError(
            f"{key}={source} is cached without its {filename}, and Hugging Face did not serve that ({cause}). "
            f"Run `hf download {source}` where the hub can be reached."
        ) from error


def read_json(key: str, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{key}: {path} is not valid JSON ({error}).") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{key}: {path} is not a JSON object.")
    return content


def read_config(source: str | None) -> dict[str, Any]:
    """A pretrained model's config.json. A user's own model needs none."""
    path = source and fetch_file("model.pretrained", source, "config.json")
    return read_json("model.pretrained", path) if path else {}
