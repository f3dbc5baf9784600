"""Finds a file in a local folder, in a Hugging Face repository, or in their cache when the hub does not answer.

`key` names the setting in errors, and `source` is its value.
"""

import json
from pathlib import Path
from typing import Any

from meshwright.conf.errors import ConfigError

# A cache that has any of these has been given the repository, so its name is not a typing error.
_LANDMARKS = ("config.json", "tokenizer.json", "model.safetensors", "model.safetensors.index.json")


class _NotCachedError(ConfigError):
    """The cache has other files of the repository, and the hub cannot be asked about this one."""


def find_file(key: str, source: str, filename: str) -> Path | None:
    """An optional file. Without the hub, a cached repository is taken to have only the files that are cached."""
    try:
        return fetch_file(key, source, filename)
    except _NotCachedError:
        return None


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
        if not (unanswered and any(isinstance(try_to_load_from_cache(source, name), str) for name in _LANDMARKS)):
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
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{key}: {path} is not valid JSON ({error}).") from error
