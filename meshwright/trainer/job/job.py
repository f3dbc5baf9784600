"""A config with its model, its data and its plan."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from torch import nn

from meshwright.conf.schema import Config
from meshwright.models.families import describe_model
from meshwright.models.family import ModelSource
from meshwright.models.origin import Origin
from meshwright.strategies.compiler import compile_model
from meshwright.strategies.plan import Plan
from meshwright.trainer.checkpoints.agreement import check_agreement
from meshwright.trainer.checkpoints.attachments import saved_tokenizer
from meshwright.trainer.checkpoints.manifest import Checkpoint, DataIdentity
from meshwright.trainer.data.corpus import load_corpus
from meshwright.trainer.data.dataset import Batches, Dataset, Unread
from meshwright.trainer.data.tokenizers import Tokenizer
from meshwright.trainer.engines.protocol import EngineSetup
from meshwright.trainer.job.model import open_model, with_weights
from meshwright.trainer.launch import launch
from meshwright.trainer.optim.registry import optimizer_for
from meshwright.trainer.runtime.assignment import Assignment, StepHook
from meshwright.trainer.runtime.events import Event


@dataclass(frozen=True)
class Draft:
    """A job whose layout may still be open."""

    config: Config
    model: ModelSource
    data: Batches
    _: KW_ONLY
    origin: Origin = field(default_factory=Origin)
    notices: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None
    data_identity: DataIdentity | None = None
    start: Checkpoint | None = None  # replaces the model's initial weights


@dataclass(frozen=True)
class Job(Draft):
    """`config` has every automatic value settled."""

    plan: Plan
    staging: Path | None = None  # where ranks write checkpoints; without it they neither save nor stop early
    inspected: bool = False  # ranks send their gradients and state after every step, and a NaN is not an error

    @property
    def first_step(self) -> int:
        return self.assignment().steps.start

    def recompiled(self, **changes: Any) -> Self:
        """The same model and data, under other settings of the compiler."""
        config = self.config.replace(**changes)
        return replace(self, config=config, plan=compile_job(self.model.skeleton(), config))

    def assignment(self, send_weights: bool = False, after_step: StepHook | None = None) -> Assignment:
        config, data_digest = self.config, repr((self.data_identity, self.config.data.shuffle))
        optimizer = optimizer_for(config.optim)
        engine = EngineSetup(
            self.plan, self.model, optimizer, config.train, self.start, self.inspected, config.run.timeout
        )
        sections = config.run, config.checkpoint, config.profile
        return Assignment(engine, self.data, data_digest, *sections, self.staging, send_weights, after_step)

    def launch(self, stop: threading.Event | None = None, **options: Any) -> AbstractContextManager[Iterator[Event]]:
        """Runs the job while its events are read. `options` are those of `assignment`."""
        return launch(self.assignment(**options), self.config.launcher, stop or threading.Event())


def draft(config: Config, console: Console | None = None, start: Checkpoint | None = None) -> Draft:
    """Reads the data and opens the model. `console` shows the progress of tokenising."""
    config = config.replace(model=describe_model(config.model, start.manifest.model if start else None))
    corpus = load_corpus(config.data, config.model.pretrained, console, _resumed_tokenizer(config, start))
    config, model = open_model(config, corpus)
    data = Dataset.split(corpus, config.data, config.train)
    identity = DataIdentity(digest=corpus.training.digest, tokens=len(corpus.training), samples=data.training.samples)
    if start is not None:
        check_agreement(start, config, identity)
    model, origin, said = with_weights(config.model, model, start)
    return Draft(
        config,
        model,
        data,
        origin=origin,
        notices=(*said,),
        tokenizer=corpus.tokenizer,
        data_identity=identity,
        start=start,
    )


def outline(config: Config, console: Console | None = None) -> Draft:
    """A draft that can be planned and not run. It reads no weights, and data only to learn the vocabulary."""
    config = config.replace(model=describe_model(config.model, None))
    corpus = None if config.model.vocab_size else load_corpus(config.data, config.model.pretrained, console)
    return Draft(*open_model(config, corpus), Unread())


def compile_job(module: nn.Module, config: Config) -> Plan:
    return compile_model(module, config, optimizer_for(config.optim))


def _resumed_tokenizer(config: Config, start: Checkpoint | None) -> Tokenizer | None:
    """A resumed run does not need the folder or the hub that its tokenizer came from."""
    if start is None or (config.data.tokenizer or config.model.pretrained) in (None, "bytes", "chars"):
        return None
    saved = start.manifest.settings["data.tokenizer"], start.manifest.model.pretrained
    return saved_tokenizer(start) if saved == (config.data.tokenizer, config.model.pretrained) else None
