"""Turns records into token ids as the tokenizer itself would, and marks those that do not count."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.trainer.data.chats import Chat
from meshwright.trainer.data.records import Ids, Piece, Text
from meshwright.trainer.data.templates import ChatTemplate, Span
from meshwright.trainer.data.tokenizers import Tokenizer

_BATCH_PIECES, _CHARACTERS_A_CORE = 1 << 13, 1 << 18
_WORD = "a"  # goes before a piece that continues a text, which some tokenizers would give a space of its own


class Encoded(NamedTuple):
    ids: np.ndarray
    uncounted: np.ndarray | bool
    closes: bool  # a record


def encoded(
    pieces: Iterable[Piece], tokenizer: Tokenizer | None, template: ChatTemplate | None, first_reading: bool, cores: int
) -> Iterator[Encoded]:
    """The library spreads each batch over the cores."""
    for batch in _batches(pieces, _CHARACTERS_A_CORE * max(cores, 4)):
        if chats := [piece for piece in batch if isinstance(piece, Chat)]:
            assert tokenizer is not None and template is not None
            yield from _marked(tokenizer, *zip(*map(template.marked, chats), strict=True))
        if texts := [piece for piece in batch if isinstance(piece, Text)]:
            assert tokenizer is not None
            yield from _texts(tokenizer, texts, first_reading)
        yield from (Encoded(np.array(x.ids), ~np.array(x.counted), True) for x in batch if isinstance(x, Ids))


def _texts(tokenizer: Tokenizer, pieces: Sequence[Text], first_reading: bool) -> Iterator[Encoded]:
    end, texts = tokenizer.encode([tokenizer.end_of_text or "\n"])[0], [piece.text for piece in pieces]
    start = np.array([] if first_reading else tokenizer.prefix, np.uint32)
    if first_reading:
        bodies = [Encoded(ids, x.prompt > 0, False) for ids, x in zip(tokenizer.encode(texts), pieces, strict=True)]
    elif any(piece.prompt for piece in pieces):
        bodies = list(_marked(tokenizer, texts, [[(piece.prompt, len(piece.text) + 1)] for piece in pieces]))
    else:
        bodies = [Encoded(ids, False, False) for ids in _in_context(tokenizer, pieces)]
    for piece, body in zip(pieces, bodies, strict=True):
        if piece.opens and len(start):
            yield Encoded(start, True, False)
        yield body._replace(closes=False)
        if piece.closes:
            yield Encoded(end, False, True)


def _in_context(tokenizer: Tokenizer, pieces: Sequence[Text]) -> Iterator[np.ndarray]:
    leads = [_WORD * (not piece.opens and piece.text[:1].isspace()) for piece in pieces]
    word, *found = tokenizer.encode([_WORD, *(lead + x.text for lead, x in zip(leads, pieces, strict=True))])
    for lead, piece, ids in zip(leads, pieces, found, strict=True):
        if lead:
            ids = ids[len(word) :] if np.array_equal(ids[: len(word)], word) else tokenizer.encode([piece.text])[0]
        yield ids


def _marked(tokenizer: Tokenizer, texts: Sequence[str], counted: Sequence[Sequence[Span]]) -> Iterator[Encoded]:
    """A token counts if any of its characters does."""
    for (ids, offsets), spans in zip(tokenizer.portable().encode_with_offsets(texts), counted, strict=True):
        uncounted = np.ones(len(ids), bool)
        for start, end in spans:
            uncounted &= (offsets[:, 1] <= start) | (offsets[:, 0] >= end)
        yield Encoded(ids, uncounted, True)


def _batches(pieces: Iterable[Piece], most: int) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += sum(len(turn["content"]) for turn in piece.messages) if isinstance(piece, Chat) else len(piece[0])
        if size >= most or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch
