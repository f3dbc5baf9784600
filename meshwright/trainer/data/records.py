"""What a record says: a text, a pair, a chat or token ids. A long text file comes in pieces of bounded size."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import DataConfig
from meshwright.trainer.data.chats import CHAT_FIELDS, OPTIONAL_FIELDS, Chat, chat_of, is_chat, text_of
from meshwright.trainer.data.files import kind_of
from meshwright.trainer.data.formats import BLOCK, check_size, opened, read_records, text_blocks

Form = Literal["text", "pairs", "chats", "ids"]
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class Text(NamedTuple):
    """A record, or a piece of a text file. Its first `prompt` characters do not count."""

    text: str
    prompt: int = 0
    opens: bool = True
    closes: bool = True


class Ids(NamedTuple):
    ids: list[int]
    counted: list[bool]


Piece = Text | Chat | Ids


@dataclass(frozen=True)
class RecordReader:
    files: Sequence[Path]  # none for the built-in corpus
    fields: tuple[str, ...]  # the text's, or the prompt's and the completion's, or none
    first_reading: bool

    def form(self) -> tuple[Form, str | None]:
        """That of the first record, and a notice if it could have been read in another way."""
        if len(self.fields) > 1 or self.first_reading:
            return "pairs" if len(self.fields) > 1 else "text", None
        for path in self.files:
            with opened(path) as (stream, _):
                if (kind := kind_of(path)) == "text":
                    is_json = re.match(r'\s*(\[\s*)?\{\s*"', next(text_blocks(path, stream), ""))
                    return "text", is_json and f"{path} looks like JSON, but is trained on as text. Name it .jsonl."
                for where, record in read_records(path, kind, stream, self._wanted(None)):
                    if record:
                        return self._form_of(where, record)
        return "text", None

    def pieces(self, form: Form, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
        """`on_bytes` hears how much of the files has been read."""
        if not self.files:
            yield from _text_pieces([built_in_text()], closes=False)
        done = 0
        for number, path in enumerate(self.files, 1):
            with opened(path) as (stream, position):
                for piece in self._file_pieces(path, stream, form, number == len(self.files)):
                    on_bytes(done + position())
                    yield piece
            done += path.stat().st_size

    def _file_pieces(self, path: Path, stream: Any, form: Form, is_last: bool) -> Iterator[Piece]:
        if (kind := kind_of(path, self.first_reading)) == "text":
            if form != "text":
                raise ConfigError(f"{path} is plain text, which has no fields for {form}. Name files of records.")
            yield from _text_pieces(text_blocks(path, stream), closes=not is_last)
            return
        for where, record in read_records(path, kind, stream, self._wanted(form)):
            _check_object(where, record)
            if record and form in ("text", "pairs"):
                yield from self._texts(where, record)
            elif record and (piece := (chat_of if form == "chats" else _ids_of)(where, record)):
                yield piece

    def _wanted(self, form: Form | None) -> list[tuple[str, ...]]:
        own = [self.fields] * bool(self.fields)
        others = [*CHAT_FIELDS, ("input_ids",), (*OPTIONAL_FIELDS, "labels", "attention_mask")]
        return own if form in ("text", "pairs") else others if form else own + others

    def _form_of(self, where: str, record: Any) -> tuple[Form, str | None]:
        _check_object(where, record)
        other: Form | None = "ids" if "input_ids" in record else "chats" if is_chat(record) else None
        if self.fields and (self.fields[0] in record or other is None or self.fields != ("text",)):
            advice = f"To read it as {other}, set data.text_field=null."
            return "text", other and f"{where} is trained on by its '{self.fields[0]}'. {advice}"
        return other or "chats", None

    def _texts(self, where: str, record: Mapping[str, Any]) -> Iterator[Text]:
        for field in self.fields or ("text",):
            if field not in record:
                raise ConfigError(
                    f"{where} has no field '{field}', only {repr(list(record))[:200]}. "
                    "Set data.text_field, or data.prompt_field and data.completion_field."
                )
        texts = [text_of(where, field, record[field]) for field in self.fields or ("text",)]
        check_size(where, sum(map(len, texts)))
        if any(texts) and self.first_reading:
            for index, text in enumerate(texts, 1):
                yield from (Text(x, len(x) * (index < len(texts)), False, False) for x in _whole_words([text]))
            yield Text("", opens=False)
        elif any(texts):
            yield Text("".join(texts), len(texts[0]) * (len(texts) > 1))


def fields_of(data: DataConfig) -> tuple[str, ...]:
    if data.prompt_field is None and data.completion_field is None:
        return () if data.text_field is None else (data.text_field,)
    if data.prompt_field is None or data.completion_field is None:
        raise ConfigError("Only one of data.prompt_field and data.completion_field is set. Set both, or neither.")
    return data.prompt_field, data.completion_field


def built_in_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def _check_object(where: str, record: Any) -> None:
    if not isinstance(record, dict):
        raise ConfigError(f'{where} is not an object. Write each record as one, as in {{"text": "..."}}.')


def _ids_of(where: str, record: Mapping[str, Any]) -> Ids | None:
    """Labels line up with the ids, as in `transformers`."""
    ids = record.get("input_ids")
    if not isinstance(ids, list) or not all(type(each) is int and 0 <= each < 2**31 for each in ids):
        raise ConfigError(f"{where} needs a list of token ids in 'input_ids'.")
    labels, seen = record.get("labels") or ids, record.get("attention_mask") or [1] * len(ids)
    if not all(isinstance(each, list) and len(each) == len(ids) for each in (labels, seen)):
        raise ConfigError(f"{where} needs 'labels' and 'attention_mask', if it has them, as long as its 'input_ids'.")
    kept = [(token, label) for token, label, is_seen in zip(ids, labels, seen, strict=True) if is_seen]
    if any(label not in (token, -100) for token, label in kept):
        raise ConfigError(f"{where} has a label that is neither -100 nor its own input id. Do not shift the labels.")
    return Ids([token for token, _ in kept], [label != -100 for _, label in kept]) if kept else None


def _text_pieces(blocks: Iterable[str], closes: bool) -> Iterator[Text]:
    yield from (Text(part, opens=not index, closes=False) for index, part in enumerate(_whole_words(blocks)))
    if closes:
        yield Text("", opens=False)


def _whole_words(texts: Iterable[str]) -> Iterator[str]:
    """The same text, cut where a word ends so that no token is."""
    rest = ""
    for text in texts:
        for start in range(0, len(text), BLOCK):
            if len(rest) >= BLOCK:
                cut = words.end() if (words := _LAST_WORD_END.match(rest)) else len(rest)
                yield rest[:cut]
                rest = rest[cut:]
            rest += text[start : start + BLOCK]
    if rest:
        yield rest
