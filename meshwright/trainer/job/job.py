"""A config with its model, its data and its plan."""

import contextlib
import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from torch import nn

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.patterns import matches
from meshwright.conf.schema import Config
from meshwright.models.family import ModelSource, structure
from meshwright.models.few_bits import Quantised
from meshwright.models.origin import Origin
from meshwright.strategies.compiler import compile_model
from meshwright.strategies.frozen import compile_beside
from meshwright.strategies.plan import Plan
from meshwright.trainer.checkpoints.agreement import check_agreement, place_after, takes_other_files
from meshwright.trainer.checkpoints.attachments import saved_tokenizer
from meshwright.trainer.checkpoints.manifest import Base, Checkpoint, DataIdentity
from meshwright.trainer.data.batch import Batches, Unread
from meshwright.trainer.data.corpus import load_corpus
from meshwright.trainer.data.dataset import Dataset
from meshwright.trainer.data.findings import data_notices
from meshwright.trainer.data.pace import Place
from meshwright.trainer.data.sources import forms_at_hand, packing_of
from meshwright.trainer.data.tokenizers import CharTokenizer, Tokenizer
from meshwright.trainer.engines.protocol import EngineSetup
from meshwright.trainer.job.frozen import Frozen, outline_frozen
from meshwright.trainer.job.model import described, open_model, with_weights, without_weights
from meshwright.trainer.job.objective import answering
from meshwright.trainer.job.phases import announce
from meshwright.trainer.job.recipe import follows_the_data, with_batch, with_recipe
from meshwright.trainer.launch import launch
from meshwright.trainer.launch.torchrun import TorchrunRank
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
    base: Base | None = None
    quantised: Quantised = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None
    data_identity: DataIdentity | None = None
    start: Checkpoint | None = None  # replaces the model's initial weights
    frozen: Frozen | None = None  # a teacher, or a reference that is another model


@dataclass(frozen=True)
class Job(Draft):
    """`config` has every automatic value settled."""

    plan: Plan
    staging: Path | None = None  # where ranks write checkpoints; without it they neither save nor stop early
    inspected: bool = False  # ranks send their gradients and state after every step, and a NaN is not an error
    best_loss: float = math.inf  # of the checkpoint that `checkpoint.keep_best` holds

    @property
    def first_step(self) -> int:
        return self.assignment().steps.start

    def recompiled(self, **changes: Any) -> Self:
        """The same model and data, under other settings of the compiler."""
        config = self.config.replace(**changes)
        return replace(self, config=config, plan=compile_job(structure(self.model), config))

    def assignment(self, send_weights: bool = False, after_step: StepHook | None = None) -> Assignment:
        config, data_digest = self.config, repr((self.data_identity, self.config.data.shuffle))
        optimizer = optimizer_for(config.optim)
        engine = EngineSetup(
            self.plan,
            self.model,
            optimizer,
            config.train,
            self.start,
            self.inspected,
            config.run.timeout,
            self.base.parameters if self.base else frozenset(),
            self.frozen.model if self.frozen else None,
        )
        return Assignment(
            engine,
            self.data,
            data_digest,
            config.run,
            config.checkpoint,
            config.profile,
            self.staging,
            send_weights,
            after_step,
            self.best_loss,
            asks=config.loss.target is not None,
        )

    def launch(self, stop: threading.Event | None = None, **options: Any) -> AbstractContextManager[Iterator[Event]]:
        """Runs the job while its events are read. `options` are those of `assignment`."""
        events = launch(self.assignment(**options), self.config.launcher, stop or threading.Event())
        return contextlib.closing(answering(events, self.config.loss))

    def run_under(self, torchrun: TorchrunRank, stop: threading.Event) -> AbstractContextManager[Iterator[Event]]:
        """The same, for this process's one rank."""
        return contextlib.closing(answering(torchrun.run(self.assignment(), stop), self.config.loss))


def draft(config: Config, console: Console | None = None, start: Checkpoint | None = None) -> Draft:
    """Reads the data and opens the model. `console` shows how far that has come."""
    notices: list[str] = []
    announce(console, "Finding the model")
    config = config.replace(model=described(config.model, start, notices.append))
    reading = start.manifest.data.reading if start and not takes_other_files(start, config) else None
    announce(console, "Reading the data")
    earlier = start.manifest.data.reading if start else None
    corpus = load_corpus(config.data, config.model.source, console, resumed_tokenizer(config, start), reading, earlier)
    announce(console, "Opening the model")
    model = with_weights(open_model(config, corpus, start), start)
    config = with_batch(model.config, corpus)
    data = Dataset.split(corpus, config.data, config.train, config.loss)
    tokens = sum(len(part.stream) for part in corpus.sources)
    identity = DataIdentity(digest=data.digest(), tokens=tokens, samples=data.samples, reading=corpus.reading)
    identity.keeps_records_whole = data.keeps_records_whole
    if start is not None:
        identity.place = place_after(start, config, identity)
        data = replace(data, pace=data.pace._replace(place=Place(*identity.place)))
    config = with_recipe(config, data, start)
    if start is not None:
        check_agreement(start, config, identity)
    notices += (
        *model.notices,
        *corpus.notices,
        *data_notices(data, range(start.step + 1 if start else 1, config.train.steps + 1)),
    )
    return Draft(
        config,
        model.source,
        data,
        origin=model.origin,
        base=model.base,
        quantised=model.quantised,
        notices=(*notices,),
        tokenizer=corpus.tokenizer,
        data_identity=identity,
        start=start,
    )


def outline(config: Config, console: Console | None = None) -> Draft:
    """A draft that can be planned and not run. It reads no weights, and data only where a default follows it."""
    config = config.replace(model=described(config.model, None, lambda _: None))
    forms = forms_at_hand(config.data)
    counts_epochs = config.train.epochs or (forms and follows_the_data(config))
    by_records = forms and (packing_of(config.data, forms) != "stream" or config.loss.is_of_records)
    needs_data = by_records or counts_epochs or not config.model.vocab_size
    corpus = load_corpus(config.data, config.model.source, console) if needs_data else None
    model = without_weights(open_model(config, corpus))
    config = with_batch(model.config, corpus)
    needs_samples = counts_epochs or config.train.records_per_step
    data = Dataset.split(corpus, config.data, config.train, config.loss) if corpus and needs_samples else None
    return Draft(with_recipe(config, data), model.source, data or Unread())


def compile_job(module: nn.Module, config: Config, checked: bool = True) -> Plan:
    names = [name for name, weight in module.named_parameters() if weight.requires_grad]
    for group in config.optim.groups if checked and names else ():
        if not any(matches(group.pattern, name) for name in names):
            raise ConfigError(
                f"optim.groups has {group.pattern}, which matches no parameter that trains. "
                f"{suggest(group.pattern, names)}"
            )
    if config.loss.frozen_model is None:
        return compile_model(module, config, optimizer_for(config.optim), checked)
    frozen_config, frozen = outline_frozen(config)
    return compile_beside(module, frozen, frozen_config, config, optimizer_for(config.optim), checked)


def resumed_tokenizer(config: Config, start: Checkpoint | None) -> Tokenizer | None:
    """A resumed run does not need the folder or the hub that its tokenizer came from."""
    if start is None or (name := config.data.tokenizer or config.model.pretrained) in (None, "bytes"):
        return None
    settings, data = start.manifest.settings, config.data
    then = settings["data.tokenizer"] or start.manifest.model.pretrained, settings.get("data.chat_template")
    saved = saved_tokenizer(start) if then == (name, data.chat_template) else None
    if saved is None or name != "chars":
        return saved
    return CharTokenizer(saved.decode(range(saved.vocab_size)))
