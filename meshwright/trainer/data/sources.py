"""Finds a config's sources of data and their forms. It reads no more than a first record."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import DataConfig, Paths, listed, spelled
from meshwright.trainer.data.cache import TextSource
from meshwright.trainer.data.files import find_files, kind_of
from meshwright.trainer.data.id_files import open_ids
from meshwright.trainer.data.reading import Reading
from meshwright.trainer.data.records import Form, RecordReader, fields_of
from meshwright.trainer.data.tokens import TokenFile

_MOST_NAMED = 8  # of the files that a folder skips


class Found(NamedTuple):
    label: str  # the setting that names it
    name: str  # in metrics
    source: TextSource | list[TokenFile]


class SourceFinder:
    def __init__(self, data: DataConfig, reading: Reading, console: Console) -> None:
        self._data, self._reading, self._console, self.notices = data, reading, console, list[str]()

    def training(self) -> list[Found]:
        data, held_out = self._data, set[Path]()
        if data.mix and data.path is not None:
            raise ConfigError("data.mix and data.path are both set. Name each source in data.mix, or set one of them.")
        for path in self._reading.held_out:
            with contextlib.suppress(ConfigError):  # a resumed run may have other validation files by now
                held_out |= {file.resolve() for file in find_files("", path, self._reading.is_first)[0]}
        named: list[tuple[str, Paths | None]] = [(f"data.mix.{n}.path", part.path) for n, part in enumerate(data.mix)]
        return [self.open(key, paths, held_out) for key, paths in named or [("data.path", data.path)]]

    def open(self, key: str, paths: Paths | None, held_out: Collection[Path] = ()) -> Found:
        label, fields, first = f"{key}={spelled(paths)}", fields_of(self._data), self._reading.is_first
        files = []
        for path in listed(paths):
            taken, skipped = find_files(key, path, first)
            files += taken
            self._name_skipped(key, path, [file for file in skipped if file.resolve() not in held_out])
        files = [file for file in files if file.resolve() not in held_out] or files
        name, by_kind = _short_name(paths), {kind_of(file, first) == "ids": file for file in files}
        if len(by_kind) > 1:
            raise ConfigError(
                f"{label} mixes token ids ({by_kind[True].name}) with text ({by_kind[False].name}). "
                "Name one kind, with a pattern such as '*.bin'."
            )
        if len(fields) > 1 and False not in by_kind:
            raise ConfigError("data.prompt_field is set, but the data has no fields. Name JSONL or Parquet files.")
        if True in by_kind:
            return Found(label, name, [open_ids(file, self._data.bin_dtype, first) for file in files])
        reader = RecordReader(files, fields, first)
        try:
            form, notice = reader.form()
        except ConfigError as error:
            raise ConfigError(f"{label}: {error}") from error
        self.notices += [notice] if notice else []
        return Found(label, name, TextSource(label, reader, form, self._reading, self._console))

    def _name_skipped(self, key: str, folder: str, files: list[Path]) -> None:
        if names := [str(file.relative_to(Path(folder).expanduser().absolute())) for file in files]:
            shown = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (
                len(names) > _MOST_NAMED
            )
            self.notices.append(f"{key}={folder} skips {shown}. To take such a file, name it or a pattern for it.")


def is_by_records(data: DataConfig) -> bool:
    """Whether the data is at hand, and its records decide the shape of a batch."""
    try:
        found = SourceFinder(data, Reading.fresh(()), Console(quiet=True)).training()
    except (ConfigError, OSError):
        return False
    return packing_of(data, (each.source.form for each in found if isinstance(each.source, TextSource))) != "stream"


def packing_of(data: DataConfig, forms: Iterable[Form | None]) -> str:
    return data.packing or ("documents" if {"chats", "ids"} & set(forms) else "stream")


def _short_name(paths: Paths | None) -> str:
    parts = Path(next(iter(listed(paths)), "built-in")).parts
    return next((name for part in reversed(parts) if (name := part.partition(".")[0].strip("*?-_"))), "data")
