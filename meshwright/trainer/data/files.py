"""Finds the files that a path, a folder or a glob names."""

import glob
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from meshwright.conf.errors import ConfigError

Kind = Literal["text", "json", "table", "parquet", "arrow", "ids"]

_FIRST_KINDS: dict[str, Kind] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".bin": "ids",
}
_KINDS: dict[str, Kind] = {
    **_FIRST_KINDS,
    ".csv": "table",
    ".tsv": "table",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "ids",
}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_TEXT = (".txt", ".md")
_ABOUT_THE_DATA = ("readme", "license")
_SETTINGS = {f"{stem}.json" for stem in ("dataset_info", "dataset_infos", "dataset_dict", "state", "metadata", "info")}


def codec_of(path: Path) -> str | None:
    return _CODECS.get(path.suffix.lower())


def suffix_of(path: Path) -> str:
    """Under that of its compression."""
    return (Path(path.stem) if codec_of(path) else path).suffix.lower()


def kind_of(path: Path, first_reading: bool = False) -> Kind:
    return (_FIRST_KINDS if first_reading else _KINDS).get(suffix_of(path), "text")


def find_files(key: str, given: str, first_reading: bool = False) -> tuple[list[Path], list[Path]]:
    """The files in the order of their names, and those of a folder that are skipped. `key` names the setting."""
    path = Path(given).expanduser()
    skipped: list[Path] = []
    if path.is_file():  # which is never read as a pattern
        files = [path.absolute()]
    elif path.is_dir():
        found = _matches(f"{glob.escape(str(path))}/**")
        files = [*filter(_was_data, found)] if first_reading else _data_files(path.absolute(), found)
        skipped = [file for file in sorted({*found} - {*files}) if not _is_index(file)]
        if not files:
            raise ConfigError(
                f"{key}={given} holds no {', '.join((*_TEXT, *_KINDS))} file. "
                f"Name other files with a pattern, as in '{path / '*.py'}'."
            )
    elif _is_index(index := Path(f"{path}.idx")) and index.is_file():  # Megatron names its pair by their prefix
        files = [index.absolute()]
    elif not (files := _matches(str(path).replace("[", "[[]")) or _matches(str(path))):
        raise ConfigError(f"{key}={given} is not a file or a folder, and matches no file. Check the path.")
    return list(dict.fromkeys(file.with_suffix(".bin") if _is_index(file) else file for file in files)), skipped


def _matches(pattern: str) -> list[Path]:
    found = (Path(name).absolute() for name in glob.iglob(pattern, recursive=True))  # noqa: PTH207 (skips hidden files)
    return sorted(path for path in found if not path.is_dir())


def _data_files(folder: Path, found: Iterable[Path]) -> list[Path]:
    """Of what `datasets` has saved, only the train split's own files: the others are held out, or are its caches."""
    if (folder / "dataset_dict.json").is_file() and (folder / "train").is_dir():
        found = [file for file in found if file.is_relative_to(folder / "train")]
    known = [file for file in found if suffix_of(file) in (*_TEXT, *_KINDS) and not _is_about_data(file)]
    return [file for file in known if kind_of(file) != "arrow" or _is_in_its_state(file)]


def _is_in_its_state(file: Path) -> bool:
    try:
        state = json.loads(file.with_name("state.json").read_bytes())
        return any(each["filename"] == file.name for each in state["_data_files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # `datasets` did not save this folder
        return True


def _is_index(path: Path) -> bool:
    return path.suffix == ".idx" and path.with_suffix(".bin").is_file()


def _is_about_data(path: Path) -> bool:
    name = path.name.lower()
    return name.partition(".")[0] in _ABOUT_THE_DATA or name in _SETTINGS


def _was_data(path: Path) -> bool:
    """What the first reading took from a folder."""
    name = path.name.lower()
    known = name.removesuffix(".gz").endswith((*_TEXT, *_FIRST_KINDS)) and not name.endswith(".json")
    return known and name.partition(".")[0] not in _ABOUT_THE_DATA
