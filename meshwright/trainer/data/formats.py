"""Reads each format of file as text or as records, in bounded memory."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from meshwright.conf.errors import ConfigError
from meshwright.trainer.data.files import Kind, codec_of

MAX_RECORD = 1 << 24  # characters
BLOCK = 1 << 16  # characters
_MOST_TITLE_LINES = 20  # above a table's header
_NOT_SPACE = re.compile(r"\S")

Records = Iterator[tuple[str, Any]]  # each with its place, as the start of a sentence


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """Its bytes, unpacked, and what tells how much of the file has been read."""
    try:
        with path.open("rb") as raw:
            stream: Any = raw
            if codec := codec_of(path):
                import pyarrow  # slow to import

                stream = pyarrow.CompressedInputStream(raw, codec)
            yield stream, lambda: 0 if raw.closed else raw.tell()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from error


def text_blocks(path: Path, stream: IO[bytes]) -> Iterator[str]:
    with _decoded(stream) as text:
        line = 1
        while block := text.read(BLOCK):
            _check_utf8(path, line, block)
            line += block.count("\n")
            yield block


def read_records(path: Path, kind: Kind, stream: IO[bytes], wanted: Sequence[Collection[str]]) -> Records:
    """`wanted` has the sets of fields that a record may be read by."""
    if kind == "json":
        return _json_records(path, stream)
    return _table_records(path, stream, wanted) if kind == "table" else _arrow_records(path, kind, stream, wanted)


def check_size(where: str, characters: int) -> None:
    if characters > MAX_RECORD:
        raise ConfigError(f"{where} is longer than the limit of {MAX_RECORD:,} characters a record. Split it.")


def _decoded(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")  # bad bytes are found where lines are known


def _check_utf8(path: Path, first_line: int, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise ConfigError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None


def _json_records(path: Path, stream: IO[bytes]) -> Records:
    """One after another, or in one array. Either may be indented."""
    text = _JsonText(path, text_blocks(path, stream))
    if in_array := text.next_character() == "[":
        text.expect("[")
    while (character := text.next_character()) and not (in_array and character == "]"):
        yield f"{path}, line {text.line},", text.value()
        if in_array and text.next_character() != "]":
            text.expect(",")
    if in_array:
        text.expect("]")
        text.expect("")


class _JsonText:
    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self.line, self._path, self._blocks, self._text, self._at = 1, path, blocks, "", 0
        self._decoder = json.JSONDecoder()

    def next_character(self) -> str:
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if found or not self._read_more():
                return found[0] if found else ""

    def expect(self, character: str) -> None:
        if self.next_character() != character:
            raise self._invalid(f"expecting {repr(character) if character else 'the end of the file'}")
        self._advance(self._at + len(character))

    def value(self) -> Any:
        while True:
            try:
                found, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if may_be_cut := self._text.find("\n", error.pos) < 0:
                    check_size(f"{self._path}, line {self.line},", len(self._text) - self._at)
                if not (may_be_cut and self._read_more()):
                    later = self._text.count("\n", self._at, error.pos)
                    raise self._invalid(
                        error.msg.removesuffix(" at") + f", line {self.line + later}" * bool(later)
                    ) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error)) from None
            else:
                check_size(f"{self._path}, line {self.line},", end - self._at)
                self._advance(end)
                return found

    def _advance(self, to: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long record is parsed only a few times."""
        rest = self._text[self._at :]
        if more := "".join(itertools.islice(self._blocks, 1 + len(rest) // BLOCK)):
            self._text, self._at = rest + more, 0
        return bool(more)

    def _invalid(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self._path}, line {self.line}, is not valid JSON ({cause}). Write one object on each line, or one "
            "array of them."
        )


def _table_records(path: Path, stream: IO[bytes], wanted: Sequence[Collection[str]]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    with _decoded(stream) as text:
        lines = _checked_lines(path, text)
        above, delimiter, is_spaced, header = _find_header(path, lines, wanted)
        rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True), above + 1
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} names")
                if any(cell.strip() for cell in cells):
                    yield f"{path}, line {line},", dict(itertools.zip_longest(header, cells[: len(header)]))
                line = above + rows.line_num + 1
        except csv.Error as error:
            raise ConfigError(
                f"{path}, line {line}, is not a row of the table ({error}). Put a cell in quotes if it holds "
                f"{delimiter!r} or a quote, and double its own quotes."
            ) from None


def _checked_lines(path: Path, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        check_size(f"{path}, line {number},", len(line.removesuffix("\n")))
        _check_utf8(path, number, line)
        yield line


def _find_header(
    path: Path, lines: Iterator[str], wanted: Sequence[Collection[str]]
) -> tuple[int, str, bool, list[str]]:
    """The first line that names the wanted columns, in any case: its number, its delimiter, whether a space
    follows each delimiter, and the names."""
    spelling, first = {name.casefold(): name for fields in wanted for name in fields}, ""
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        first = first or line.strip()
        for delimiter in "\t,;|":  # a lone column is split by the rarest
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            header = [
                cell if spelling.get(cell.casefold()) in cells else spelling.get(cell.casefold(), cell)
                for cell in cells
            ]
            if any({*fields} <= {*header} for fields in wanted):
                if twice := [name for name in spelling.values() if header.count(name) > 1]:
                    raise ConfigError(f"{path}, line {number}, names the column '{twice[0]}' twice. Rename one.")
                return number, delimiter, 0 < line.count(f"{delimiter} ") == line.count(delimiter), header
    raise ConfigError(
        f"{path} has no column '{' or '.join(wanted[0])}'. It begins {first[:200]!r}. Give it a header, and set "
        "data.text_field, or data.prompt_field and data.completion_field."
    )


def _arrow_records(path: Path, kind: Kind, stream: IO[bytes], wanted: Sequence[Collection[str]]) -> Records:
    import pyarrow.parquet  # slow to import

    def columns(present: Sequence[str]) -> list[str]:
        is_readable = any({*fields} <= {*present} for fields in wanted)
        return [name for name in present if not is_readable or any(name in fields for fields in wanted)]

    source = io.BytesIO(stream.read()) if codec_of(path) else stream  # these formats are read from their end
    try:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(64, columns=columns(table.schema_arrow.names), use_threads=False)
        else:
            batches = (batch.select(columns(batch.schema.names)) for batch in _arrow_batches(source))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number},", row
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} cannot be read as {kind.capitalize()}: {error}") from error


def _arrow_batches(source: IO[bytes]) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and most other tools its file format."""
    import pyarrow.ipc

    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    if not is_file:
        return iter(pyarrow.ipc.open_stream(source))
    file = pyarrow.ipc.open_file(source)
    return map(file.get_batch, range(file.num_record_batches))
