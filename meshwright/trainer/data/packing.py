"""Cuts a stream of tokens into samples: as one text, or record by record."""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from meshwright.strategies.kernels.loss import IGNORED
from meshwright.trainer.data.batch import Batch
from meshwright.trainer.data.tokens import TokenStream

_CHUNK = 1 << 22  # tokens whose marks are counted at a time


@dataclass(frozen=True)
class Windows:
    """A range of a stream. Its sample i is its tokens i*T to i*T+T inclusive."""

    stream: TokenStream
    span: range
    seq_len: int

    @property
    def samples(self) -> int:
        return max(0, len(self.span) - 1) // self.seq_len

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len

    def counted(self) -> np.ndarray:
        """For each sample, its targets that count."""
        starts = self.span.start + self.seq_len * np.arange(self.samples)
        return _counted(self.stream, starts, np.full(self.samples, self.seq_len))

    def read(self, samples: np.ndarray) -> Batch:
        return _read(self.stream, self.span.start + samples[:, None] * self.seq_len + np.arange(self.seq_len))


class RecordCounts(NamedTuple):
    """What became of the records that a sample could not take as they were."""

    records: int = 0
    split: int = 0  # texts, which go on in further samples
    cut: int = 0
    cut_tokens: int = 0
    dropped: int = 0  # as nothing in them counts, at least within the length


@dataclass(frozen=True)
class Documents:
    """Sample i holds the documents `firsts[i]` to `firsts[i + 1]`, and then padding.

    A document of n tokens has n - 1 inputs, which is its length here, so none predicts the start of another.
    """

    stream: TokenStream
    starts: np.ndarray
    lengths: np.ndarray
    firsts: np.ndarray
    seq_len: int
    counts: RecordCounts

    @classmethod
    def of(cls, stream: TokenStream, bounds: np.ndarray, seq_len: int, packed: bool) -> "Documents":
        """Record i is the tokens `bounds[i]` to `bounds[i + 1]`."""
        starts, whole = bounds[:-1], np.diff(bounds) - 1
        long = int((whole > seq_len).sum())
        if stream.prompts is None:
            pieces = -(-whole // seq_len)
            within = seq_len * (np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces))
            starts, lengths = starts.repeat(pieces) + within, np.minimum(whole.repeat(pieces) - within, seq_len)
            counts = RecordCounts(len(whole), split=long, dropped=int((whole == 0).sum()))
        else:
            kept = _counted(stream, starts, lengths := np.minimum(whole, seq_len)) > 0
            counts = RecordCounts(len(whole), 0, long, int((whole - lengths).sum()), int((~kept).sum()))
            starts, lengths = starts[kept], lengths[kept]
        homes = _best_fit(lengths, seq_len) if packed else np.arange(len(lengths))
        order = np.argsort(homes, kind="stable")
        firsts = np.searchsorted(homes[order], np.arange(homes.max(initial=-1) + 2))
        return cls(stream, starts[order], lengths[order], firsts, seq_len, counts)

    @property
    def samples(self) -> int:
        return len(self.firsts) - 1

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def counted(self) -> np.ndarray:
        order = np.argsort(self.starts)
        counts = np.empty_like(self.lengths)
        counts[order] = _counted(self.stream, self.starts[order], self.lengths[order])
        return np.diff(np.concatenate([[0], counts.cumsum()])[self.firsts])

    def read(self, samples: np.ndarray) -> Batch:
        """`documents` counts from 1, and is 0 for padding, which is a document of its own to attention."""
        places, positions, documents = np.zeros((3, len(samples), self.seq_len), np.int64)
        for row, sample in enumerate(samples):
            own = slice(self.firsts[sample], self.firsts[sample + 1])
            lengths = np.append(self.lengths[own], self.seq_len - self.lengths[own].sum())
            positions[row] = np.arange(self.seq_len) - np.repeat(lengths.cumsum() - lengths, lengths)
            documents[row] = np.repeat([*range(1, len(lengths)), 0], lengths)
            places[row] = np.repeat(np.append(self.starts[own], 0), lengths) + positions[row] * (documents[row] > 0)
        batch = _read(self.stream, places)
        batch.update(positions=torch.from_numpy(positions), documents=torch.from_numpy(documents))
        batch.targets[batch["documents"] == 0] = IGNORED
        return batch


Samples = Windows | Documents


def _read(stream: TokenStream, places: np.ndarray) -> Batch:
    tokens, targets = stream.read(np.stack([places, places + 1]))
    if stream.prompts is not None:
        targets[stream.prompts.open()[places + 1] == 1] = IGNORED
    return Batch(tokens=torch.from_numpy(tokens), targets=torch.from_numpy(targets))


def _counted(stream: TokenStream, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many targets count in each of these runs of inputs, which are in the stream's order."""
    if stream.prompts is None or not len(starts):
        return lengths
    marks, found = stream.prompts.open(), []
    for group in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts // _CHUNK)) + 1):
        first, ends = starts[group[0]], starts[group] + lengths[group]
        totals = (marks[first : ends[-1] + 1] == 0).cumsum()
        found.append(totals[ends - first] - totals[starts[group] - first])
    return np.concatenate(found)


def _best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Each document's sample: longest first, into the fullest that takes it. Samples follow their first documents."""
    homes, count = np.empty(len(lengths), np.int64), 0
    by_room, rooms = defaultdict[int, list[int]](list), list[int]()
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            home, left, count = count, room - length, count + 1
        else:
            home, left = by_room[rooms[at]].pop(), rooms[at] - length
            if not by_room[rooms[at]]:
                del rooms[at]
        if not by_room[left]:
            bisect.insort(rooms, left)
        by_room[left].append(home)
        homes[document] = home
    return np.argsort(np.argsort(np.unique(homes, return_index=True)[1]))[homes]
