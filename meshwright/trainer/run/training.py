"""A training run across its attempts: where it starts, its checkpoints, and its restarts."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from meshwright.conf.errors import ConfigError, RunError
from meshwright.conf.schema import Config
from meshwright.strategies.compiler import capture_setting
from meshwright.trainer.checkpoints.agreement import allowed_changes, settings_of
from meshwright.trainer.checkpoints.attachments import attach
from meshwright.trainer.checkpoints.base import kept_in, with_checksum
from meshwright.trainer.checkpoints.manifest import Base, Checkpoint, Manifest, health_of
from meshwright.trainer.checkpoints.shards import ShardReader
from meshwright.trainer.checkpoints.store import CheckpointStore, Notify, find_checkpoint
from meshwright.trainer.job.manifest_settings import concealed
from meshwright.trainer.launch.failures import RankError
from meshwright.trainer.launch.processes import start_fork_server
from meshwright.trainer.launch.signals import stop_on_signals
from meshwright.trainer.launch.torchrun import TorchrunRank
from meshwright.trainer.planner.prepare import PlannedJob, prepare
from meshwright.trainer.run.folder import RunFolder
from meshwright.trainer.run.validation_samples import ValidationSamples
from meshwright.trainer.runtime.events import Asked, Event, SamplesDue, ShardsWritten, StepDone, WeightRead

_PRODUCT_TYPES: dict[Any, Any] = {None: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


@dataclass
class TrainingRun:
    """Only the process that holds this writes to the run folder, apart from the ranks' shards."""

    job: PlannedJob
    folder: RunFolder
    notify: Notify
    torchrun: TorchrunRank | None
    step: int  # the last that is done
    saved: Path | None  # the checkpoint that a resume would start from
    base: Future[Base] | None  # with its checksum, which is worked out while the ranks start
    first_loss: float = math.inf  # of this attempt, so of the weights that it started from
    samples: ValidationSamples | None = None
    on_samples: Callable[[list[dict[str, Any]]], None] = lambda rows: None
    on_save: Callable[[int, Path], None] = lambda step, path: None

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore.of_run(self.folder.path)

    def events(self, stop: threading.Event) -> Generator[Event, None, None]:
        """After a restart, the steps since the last checkpoint come again.

        A step's row must be in the folder before the next event is asked for, so that no checkpoint is ahead of them.
        """
        restarts, allowed = 0, self.job.config.run.max_restarts
        while self.job.first_step <= self.job.config.train.steps or self.job.assignment().is_scripted:
            try:
                yield from self._attempt(stop)
                return
            except RankError as error:
                if restarts == allowed or stop.is_set():
                    raise
                restarts += 1
                self.notify(f"{error}\nRestart {restarts} of {allowed}.")
            except RunError as error:
                raise RunError(f"{error}{self.way_back()}") from error
            self.rewind(self.store.newest(self.notify) or self.job.start)

    def way_back(self) -> str:
        if (sound := self.store.last_sound() or self.job.start) is None:
            return ""
        return f" The last sound checkpoint is of step {sound.step}: go back with checkpoint.resume={sound.path}"

    def _attempt(self, stop: threading.Event) -> Iterator[Event]:
        job, torchrun = self.job, self.torchrun
        with job.run_under(torchrun, stop) if torchrun else job.launch(stop=stop) as events:
            for event in events:
                if isinstance(event, ShardsWritten):
                    self.folder.sync_metrics()
                    self.saved = self._commit(event)
                    self.on_save(event.step, self.saved)
                    continue
                if self.samples is not None and self._takes_samples(self.samples, event):
                    continue
                if isinstance(event, StepDone):
                    self.step = int(event.row["step"])
                    self.first_loss = self.first_loss if math.isfinite(self.first_loss) else event.row["loss"]
                yield event

    def _takes_samples(self, samples: ValidationSamples, event: Event) -> bool:
        """Whether the event was for them."""
        if isinstance(event, WeightRead):
            samples.take(event)
            return True
        if isinstance(event, Asked) and isinstance(event.question, SamplesDue):
            rows = samples.sample(event.question.step)
            self.folder.append_samples(rows)
            self.on_samples(rows)
            event.answer(None)
            return True
        return False

    def _commit(self, written: ShardsWritten) -> Path:
        job, config = self.job, self.job.config
        assert job.staging is not None and job.data_identity is not None
        val_loss = written.val_loss if math.isfinite(written.val_loss or 0) else None
        end_of_text = job.tokenizer.end_of_text if job.tokenizer else None
        sound = self.store.last_sound() or job.start
        sound_loss = sound and sound.manifest.data.digest == job.data_identity.digest and sound.manifest.loss
        if (health := health_of(written.loss, sound_loss or self.first_loss)) != "sound":
            self.notify(f"The checkpoint of step {written.step} has a loss of {written.loss:.4g}.{self.way_back()}")
        manifest = Manifest(
            loss=written.loss if math.isfinite(written.loss or 0) else None,
            health=health,
            step=written.step,
            base=self.base.result() if self.base else job.base,
            quantised=dict(job.quantised),
            frozen_crc32=job.frozen.crc32 if job.frozen else None,
            val_loss=val_loss,
            model=config.model,
            settings=settings_of(config),
            data=job.data_identity,
            end_of_text=end_of_text,
            computed_in=_PRODUCT_TYPES[capture_setting(config).low],
            from_hub=_is_hub_name(config.model.pretrained, job.start),
            files={},
        )
        manifest = concealed(manifest, config)
        origin = job.origin if job.base is None else replace(job.origin, unused={})
        origin = replace(origin, buffers={**origin.buffers, **written.variables})
        rest, saving = functools.partial(attach, tokenizer=job.tokenizer, origin=origin), config.checkpoint
        return self.store.commit(job.staging, job.plan.mesh.size, manifest, rest, saving.keep, saving.keep_best)

    def rewind(self, start: Checkpoint | None) -> None:
        """Leaves the folder as it was at `start`, ready for another attempt."""
        self.step, self.saved = (start.step, start.path) if start else (0, None)
        self.first_loss = math.inf
        self.store.clear_staging()
        self.store.set_aside_after(self.step)
        had_rows = self.folder.keep_rows_until(self.step)
        self.job = replace(self.job, start=start, staging=self.store.new_staging(), best_loss=self.store.best_loss())
        if start is not None:
            self.notify(f"Resuming after step {start.step}, from {start.path}.")
        elif had_rows:
            self.notify(f"{self.folder.path} has no checkpoint yet, so the run starts again from step 1.")


@contextlib.contextmanager
def open_run(config: Config, console: Console, torchrun: TorchrunRank | None) -> Iterator[TrainingRun]:
    """Makes every refusal, then takes the run folder and winds it back to the checkpoint that the run starts from."""

    def notify(message: str) -> None:
        console.print(message, style="yellow", soft_wrap=True)

    resume, restarted = config.checkpoint.resume, torchrun.earlier_folder if torchrun else None
    if resume == "auto" and config.run.dir is None:
        raise ConfigError("checkpoint.resume=auto continues the run in run.dir, which is unset. Set run.dir.")
    named = restarted or config.run.dir
    folder = None if named is None else RunFolder(Path(named).expanduser())
    with contextlib.ExitStack() as held:
        continuing = folder is not None and bool(restarted or _continues(folder, resume)) and folder.path.is_dir()
        start = None
        if folder is not None and continuing:
            held.enter_context(folder.locked())
            start = CheckpointStore.of_run(folder.path).newest(notify)
        if resume not in (None, "auto") and not (restarted and start):
            start = _named_start(str(resume), start, notify)
        if start is not None:
            ShardReader(start)  # refuses a bad index before any rank starts
        if torchrun is None and config.launcher == "processes":
            start_fork_server(config.engine, saves=bool(config.checkpoint.keep))
        job = prepare(config, console=console, start=start, local_ranks=torchrun.local_ranks if torchrun else None)
        samples = ValidationSamples(job) if job.config.run.samples else None
        if folder is None or not continuing:
            folder = RunFolder.create(config, "train")
            held.enter_context(folder.locked())
        base = None
        if job.base is not None and job.origin.storage is not None and config.checkpoint.keep:
            kept = kept_in(CheckpointStore.of_run(folder.path), job.base)
            base = held.enter_context(ThreadPoolExecutor(1)).submit(with_checksum, kept, job.origin.storage)
        run = TrainingRun(job, folder, notify, torchrun, 0, None, base, samples=samples)
        held.callback(run.store.clear_staging)
        try:
            if start is not None:
                folder.note_start(start, job.config, is_own=continuing)
            folder.describe(job)
            if start is not None and not continuing:
                folder.copy_rows(start.path.resolve().parent.parent, start.step)
            run.rewind(start)
            if start is not None and (changes := allowed_changes(start, job.config)):
                notify(f"Since the checkpoint: {'; '.join(changes)}.")
            if torchrun is not None:
                _announce(run, torchrun)
            yield run
        except OSError as error:
            raise RunError(f"The run in {folder.path} cannot go on: {error}. Earlier checkpoints are whole.") from error


def _is_hub_name(pretrained: str | None, start: Checkpoint | None) -> bool:
    if start is not None:  # a local folder may be gone by now
        return start.manifest.from_hub and start.manifest.model.pretrained == pretrained
    return pretrained is not None and not Path(pretrained).expanduser().exists()


def _continues(folder: RunFolder, resume: str | None) -> bool:
    if resume is None or folder.holds_comparison():
        return False
    store = CheckpointStore.of_run(folder.path)
    own = {path.resolve() for path in (folder.path, store.path, *store.folders().values())}
    return resume == "auto" or Path(resume).expanduser().resolve() in own


def _named_start(resume: str, newest_in_folder: Checkpoint | None, notify: Notify) -> Checkpoint:
    start = find_checkpoint(f"checkpoint.resume={resume}", resume, (lambda _: None) if newest_in_folder else notify)
    if newest_in_folder is not None and newest_in_folder.manifest.health != "sound":
        newest_in_folder = CheckpointStore(newest_in_folder.path.parent).last_sound()
    if newest_in_folder is not None and newest_in_folder.step > start.step:
        raise ConfigError(
            f"checkpoint.resume={resume} is at step {start.step}, and going on in the same run.dir would overwrite "
            f"step {newest_in_folder.step}. Choose another run.dir, or set checkpoint.resume=auto."
        )
    return start


def _announce(run: TrainingRun, torchrun: TorchrunRank) -> None:
    folder, start = str(run.folder.path.absolute()), run.job.start
    torchrun.remember_folder(folder)
    torchrun.announce(
        {"folder": folder, "staging": str(run.job.staging), "start": str(start.path.absolute()) if start else None}
    )


def followed_job(config: Config, torchrun: TorchrunRank) -> tuple[PlannedJob, RunFolder]:
    """That of a rank other than the first, in the folder and from the checkpoint that the first chose."""
    decision = torchrun.await_decision()
    folder = RunFolder(Path(decision["folder"]))
    if config.checkpoint.keep and not folder.path.is_dir():
        raise ConfigError(
            f"Rank {torchrun.rank} cannot see the run folder {folder.path}. Set run.dir to a folder that all the "
            "machines share."
        )
    start = Checkpoint.open(Path(decision["start"]), verify=False) if decision["start"] else None
    job = replace(prepare(config, start=start, local_ranks=torchrun.local_ranks), staging=Path(decision["staging"]))
    return replace(job, best_loss=CheckpointStore.of_run(folder.path).best_loss()), folder


def follow(config: Config, torchrun: TorchrunRank) -> RunFolder:
    job, folder = followed_job(config, torchrun)
    if job.first_step <= job.config.train.steps:
        with stop_on_signals() as stop, job.run_under(torchrun, stop) as events:
            for _ in events:
                pass
        if stop.is_set():
            torchrun.end_as_stopped()
    return folder
