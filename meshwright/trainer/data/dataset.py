"""Samples and batches. What a step trains on depends on the seed and the step, and on nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.strategies.kernels.loss import IGNORED
from meshwright.trainer.data.corpus import Corpus
from meshwright.trainer.data.shuffle import shuffled
from meshwright.trainer.data.tokens import TokenStream


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORED).sum())

    def share(self, replica: int, replicas: int, micro_batch_size: int) -> list[Tensor]:
        """One dp rank's tokens and targets, by micro-batch."""
        shape = (-1, replicas, micro_batch_size, self.tokens.shape[1])
        return [part.reshape(shape)[:, replica].contiguous() for part in self]


class Batches(Protocol):
    def training_batch(self, step: int) -> Batch:
        """The global batch of a step, counted from 1."""

    def validation_batches(self, size: int) -> Iterator[Batch]:
        """Every validation sample once. The last batch is filled up with ignored targets."""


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
        return Batch(torch.from_numpy(tokens), torch.from_numpy(targets))


@dataclass(frozen=True)
class Dataset:
    training: Split
    validation: Split
    batch_size: int
    shuffle_seed: int | None

    @classmethod
    def split(cls, corpus: Corpus, config: Config) -> "Dataset":
        """Validation takes the end of the training stream, unless it has files of its own."""
        data, total = config.data, len(corpus.training)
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
        return cls(training, validation, config.train.global_batch_size, config.train.seed if data.shuffle else None)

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
