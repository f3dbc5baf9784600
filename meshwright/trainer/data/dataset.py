"""A run's batches. What a step trains on depends on the seed and the step, and on nothing else."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import DataConfig, TrainConfig
from meshwright.strategies.kernels.loss import IGNORED
from meshwright.trainer.data.batch import Batch
from meshwright.trainer.data.corpus import Corpus, Part
from meshwright.trainer.data.packing import Documents, Samples, Windows
from meshwright.trainer.data.shuffle import shuffled

_WEIGHT_STEPS = 2**20  # to which the shares of a mix are rounded


class Source(NamedTuple):
    label: str
    samples: Samples
    weight: int


class Place(NamedTuple):
    """After this step, the run had taken so many samples of its present data."""

    step: int = 0
    samples: int = 0


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...]
    validation_sets: Mapping[str, Samples]
    batch_size: int
    shuffle_seed: int | None
    place: Place = field(default_factory=Place)

    @classmethod
    def split(cls, corpus: Corpus, data: DataConfig, train: TrainConfig) -> "Dataset":
        """Validation takes the end of each source, unless it has files of its own."""
        share = 0.0 if corpus.reading.held_out else data.val_fraction
        weights = [part.weight for part in data.mix] or [1]
        sources, validation = [], {}
        for part, weight in zip(corpus.sources, weights, strict=True):
            training, validation[part.name] = _cut(part, corpus, data, share)
            _check_enough(part, training, share)
            sources.append(Source(part.label, training, max(1, round(_WEIGHT_STEPS * weight / sum(weights)))))
        if corpus.held_out:
            validation = {part.name: _cut(part, corpus, data, 0)[0] for part in corpus.held_out}
            for part in corpus.held_out:
                _check_enough(part, validation[part.name], 0)
        return cls(tuple(sources), validation, train.global_batch_size, train.seed if data.shuffle else None)

    @property
    def training(self) -> Samples:
        return self.sources[0].samples

    @property
    def validation(self) -> Samples:
        return next(iter(self.validation_sets.values()))

    @property
    def samples(self) -> int:
        """In an epoch."""
        return sum(source.samples.samples for source in self.sources)

    def digest(self) -> str:
        """Of the training tokens, their records and their weights."""
        if len(self.sources) == 1 and isinstance(self.training, Windows):
            return self.training.stream.digest
        digest = hashlib.sha256()
        for _, samples, weight in self.sources:
            digest.update(f"{samples.stream.digest}/{weight}".encode())
            digest.update(samples.starts.tobytes() if isinstance(samples, Documents) else b"")
        return digest.hexdigest()[:32]

    def picks(self, steps: range) -> Iterator[tuple[Samples, np.ndarray, np.ndarray]]:
        """For each source: which of these steps' samples come from it, and which of its own those are.

        Each source in turn takes its share of the places that the earlier ones leave, evenly spread.
        """
        rows, left = np.arange(len(steps) * self.batch_size), sum(source.weight for source in self.sources)
        positions = rows + self.place.samples + (steps.start - 1 - self.place.step) * self.batch_size
        for index, (_, samples, weight) in enumerate(self.sources):
            before = positions * weight // left
            takes = (positions + 1) * weight // left > before
            epochs, own = np.divmod(before[takes], samples.samples)
            if self.shuffle_seed is not None:
                own = shuffled(own, samples.samples, self.shuffle_seed + (index << 40), epochs)
            yield samples, rows[takes], own
            positions, rows, left = (positions - before)[~takes], rows[~takes], left - weight

    def training_batch(self, step: int) -> Batch:
        picks = [pick for pick in self.picks(range(step, step + 1)) if len(pick[1])]
        batches = [samples.read(own) for samples, _, own in picks]
        if len(batches) == 1:
            return batches[0]
        order = torch.from_numpy(np.concatenate([rows for _, rows, _ in picks]).argsort())
        return Batch({name: torch.cat([batch[name] for batch in batches])[order] for name in batches[0]})

    def validation_batches(self, size: int) -> Iterator[Batch]:
        for name, samples in self.validation_sets.items():
            for first in range(0, count := samples.samples, size):
                batch = samples.read(np.minimum(np.arange(first, first + size), count - 1))
                batch.targets[count - first :] = IGNORED
                batch.of_set = name * (len(self.validation_sets) > 1)
                yield batch


def record_bounds(part: Part, corpus: Corpus) -> np.ndarray:
    tokenizer = corpus.tokenizer if part.form is None else None
    end = tokenizer.portable().index(tokenizer.end_of_text) if tokenizer else None
    return np.concatenate([[0], part.stream.record_ends(end)])


def _cut(part: Part, corpus: Corpus, data: DataConfig, share: float) -> Sequence[Samples]:
    """The samples of its start, and those of the `share` at its end, which is at least one sample or record."""
    assert data.seq_len is not None
    if data.packing in (None, "stream"):
        total = len(part.stream)
        kept = total - (max(int(total * share), data.seq_len + 1) if share else 0)
        return [Windows(part.stream, span, data.seq_len) for span in (range(kept), range(kept, total))]
    bounds = record_bounds(part, corpus)
    kept = max(0, len(bounds) - 1 - (max(int((len(bounds) - 1) * share), 1) if share else 0))
    packed = data.packing == "documents"
    return [Documents.of(part.stream, each, data.seq_len, packed) for each in (bounds[: kept + 1], bounds[kept:])]


def _check_enough(part: Part, samples: Samples, share: float) -> None:
    total, length = len(part.stream), samples.seq_len
    if isinstance(samples, Documents) and not samples.counts.records:
        holding = f" once data.val_fraction={share} has held one out. Set it to 0" if share and total else ""
        raise ConfigError(f"{part.label} has no record{holding}.")
    if isinstance(samples, Windows) and not samples.samples:
        holding = f", and data.val_fraction={share} holds out {max(int(total * share), length + 1)}" if share else ""
        raise ConfigError(
            f"{part.label} has {total} tokens, but one sample of data.seq_len={length} needs {length + 1}{holding}. "
            f"Use more data, or lower {'those two' if share else 'it'}."
        )
    if not samples.samples or (part.stream.prompts is not None and not samples.counted().any()):
        is_short = isinstance(samples, Windows) or samples.counts.cut
        raise ConfigError(
            f"{part.label} has nothing to learn from: no answer, completion or label "
            + (f"lies within a sample of data.seq_len={length} tokens. Raise it." if is_short else "is in any record.")
        )
