"""Samples and batches. What a step trains on depends on the seed and the step, and on nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import DataConfig, TrainConfig
from meshwright.strategies.ir.batch import field_placements
from meshwright.strategies.ir.mesh import Coordinate, Mesh
from meshwright.strategies.kernels.loss import IGNORED
from meshwright.trainer.data.corpus import Corpus
from meshwright.trainer.data.shuffle import shuffled
from meshwright.trainer.data.tokens import TokenStream


class Batch(dict[str, Tensor]):
    """Samples, by the names of `FIELDS`."""

    @property
    def tokens(self) -> Tensor:
        return self["tokens"]

    @property
    def targets(self) -> Tensor:
        return self["targets"]

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORED).sum())

    def counts(self) -> dict[str, int]:
        """What a summand of the objective can be divided by."""
        return {"targets": max(self.target_count, 1), "tokens": self.tokens.numel()}

    def share(self, mesh: Mesh, at: Coordinate, micro_batch_size: int) -> dict[str, Tensor]:
        """One rank's part of each field, by micro-batch."""
        found = {}
        for name, whole in self.items():
            parts = whole.unflatten(0, (-1, mesh.dp * micro_batch_size))
            ((region, _),) = field_placements(name, parts.shape[1:], mesh).blocks(parts.shape[1:], at)
            found[name] = parts[:, *region].contiguous()
        return found


class Batches(Protocol):
    def training_batch(self, step: int) -> Batch:
        """The global batch of a step, counted from 1."""

    def validation_batches(self, size: int) -> Iterator[Batch]:
        """Every validation sample once. The last batch is filled up with ignored targets."""


class Unread:
    """The data of a job that is only planned."""

    def training_batch(self, step: int) -> Batch:
        raise RuntimeError("this job was prepared without its data")

    def validation_batches(self, size: int) -> Iterator[Batch]:
        yield self.training_batch(0)


@dataclass(frozen=True)
class Split:
    """A range of a stream. Its sample i is its tokens i*T to i*T+T inclusive."""

    stream: TokenStream
    span: range
    seq_len: int

    @property
    def samples(self) -> int:
        return max(0, len(self.span) - 1) // self.seq_len

    def read(self, samples: np.ndarray) -> Batch:
        positions = self.span.start + samples[:, None] * self.seq_len + np.arange(self.seq_len + 1)
        rows = self.stream.read(positions)
        tokens, targets = rows[:, :-1].copy(), rows[:, 1:].copy()
        if self.stream.prompts is not None:
            targets[self.stream.prompts.open()[positions[:, 1:]] == 1] = IGNORED
        return Batch(tokens=torch.from_numpy(tokens), targets=torch.from_numpy(targets))


@dataclass(frozen=True)
class Dataset:
    training: Split
    validation: Split
    batch_size: int
    shuffle_seed: int | None

    @classmethod
    def split(cls, corpus: Corpus, data: DataConfig, train: TrainConfig) -> "Dataset":
        """Validation takes the end of the training stream, unless it has files of its own."""
        total = len(corpus.training)
        assert data.seq_len is not None
        too_few = f"tokens, but one sample of data.seq_len={data.seq_len} needs {data.seq_len + 1}"
        if corpus.validation is None:
            held_out = max(int(total * data.val_fraction), data.seq_len + 1) if data.val_fraction else 0
            validation = Split(corpus.training, range(total - held_out, total), data.seq_len)
        else:
            held_out, validation = 0, Split(corpus.validation, range(len(corpus.validation)), data.seq_len)
            if not validation.samples:
                raise ConfigError(
                    f"data.val_path={data.val_path} has {len(corpus.validation)} {too_few}. Use more data, or lower it."
                )
        training = Split(corpus.training, range(total - held_out), data.seq_len)
        if not training.samples:
            holding = f", and data.val_fraction={data.val_fraction} holds out {held_out}" if held_out else ""
            raise ConfigError(
                f"data.path={data.path or '(built in)'} has {total} {too_few}{holding}. "
                f"Use more data, or lower {'those two' if held_out else 'it'}."
            )
        return cls(training, validation, train.global_batch_size, train.seed if data.shuffle else None)

    def training_batch(self, step: int) -> Batch:
        positions = np.arange((step - 1) * self.batch_size, step * self.batch_size)
        epochs, samples = np.divmod(positions, self.training.samples)
        if self.shuffle_seed is not None:
            samples = shuffled(samples, self.training.samples, self.shuffle_seed, epochs)
        return self.training.read(samples)

    def validation_batches(self, size: int) -> Iterator[Batch]:
        count = self.validation.samples
        for first in range(0, count, size):
            batch = self.validation.read(np.minimum(np.arange(first, first + size), count - 1))
            batch.targets[count - first :] = IGNORED
            yield batch
