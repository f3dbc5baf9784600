"""One rank's training loop."""

import contextlib
import math
import os
import time
import zlib

import torch

from meshwright.conf.errors import RunError
from meshwright.strategies.ir.mesh import WORLD
from meshwright.trainer.engines.protocol import Engine, EngineSetup
from meshwright.trainer.engines.torch.executor import Executor
from meshwright.trainer.runtime.assignment import Assignment, LauncherLink
from meshwright.trainer.runtime.between_steps import BetweenSteps
from meshwright.trainer.runtime.events import FinalWeights, Row, ShardsFetched, StepDone, StepMeasured
from meshwright.trainer.runtime.inspection import state_parts
from meshwright.trainer.runtime.read_ahead import read_ahead
from meshwright.trainer.runtime.timing import StepTimer, is_measured
from meshwright.trainer.runtime.validation import validate
from meshwright.trainer.transport.heartbeat import Heartbeat
from meshwright.trainer.transport.protocol import Transport

_MOST_LOST_IN_A_ROW = 10  # steps that are not finite, under optim.skip_above


def run_rank(work: Assignment, transport: Transport, device: torch.device, link: LauncherLink) -> None:
    plan, train, steps, emit = work.plan, work.engine.train, work.steps, link.emit
    _check_jobs_agree(work, transport, device)
    with torch.inference_mode(plan.deepspeed is None), contextlib.ExitStack() as restore:
        if plan.exact_mp:  # torch's CPU kernels round by how their threads share the work
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        executor = _engine(work.engine, transport, device, link.heartbeat)
        if not any(parameter.trainable for parameter in plan.parameters.values()):
            scored = validate(executor, work.data, 1)
            return emit(scored) if transport.rank == 0 else None
        between = None if work.staging is None else BetweenSteps(work, executor, link)
        # On a CPU, a reading thread would only take its time from the step.
        training_batches = (
            read_ahead(work.data, steps) if device.type == "cuda" else map(work.data.training_batch, steps)
        )
        lost_in_a_row = 0
        for step in steps:
            started = time.perf_counter()
            batch = next(training_batches)
            timer = StepTimer(executor) if is_measured(work, step) else None
            with timer.recording(work.profile.covers(step)) if timer else contextlib.nullcontext():
                metrics, fetched = executor.train_step(step, batch)
            row = {"step": step, **metrics, "tokens_per_s": batch.tokens.numel() / (time.perf_counter() - started)}
            may_overflow = "loss_scale" in row  # the scale is then halved, and the step skipped
            finite = math.isfinite(row["loss"] + (0 if may_overflow else row["grad_norm"]))
            lost_in_a_row = 0 if finite else lost_in_a_row + 1
            goes_on = finite or ("skipped" in row and lost_in_a_row < _MOST_LOST_IN_A_ROW and not work.engine.inspected)
            if not (goes_on or work.engine.inspected):
                if between is not None:
                    between.finish_save()
                raise diverged(row, bool(plan.exact_mp))
            if goes_on and train.evaluates(step):
                row |= validate(executor, work.data, step).losses
            if work.after_step is not None:
                work.after_step(transport, device)
            if timer and (ranks := timer.gather()):
                emit(StepMeasured(step, ranks))
            if plan.fetches:
                emit(ShardsFetched(step, transport.rank, fetched))
            if transport.rank == 0:
                emit(StepDone(row))
            if work.engine.inspected:
                for part in state_parts(step, executor.state.inspected_share(row)):
                    emit(part)
            if not goes_on or (between is not None and not between.save_or_stop(step, batch, row.get("val_loss"))):
                break
        if work.send_weights:
            emit(FinalWeights(transport.rank, executor.state.local_weights(transport)))


def diverged(row: Row, is_exact: bool = False) -> RunError:
    return RunError(
        f"Step {row['step']} has loss {row['loss']:g} and gradient norm {row['grad_norm']:g}, so its update was "
        "not applied. Try a lower optim.lr, or more optim.warmup_steps."
        + " Under passes.exact, a sample's gradient also overflows if an element of it is beyond about 500."
        * is_exact
    )


def _engine(setup: EngineSetup, transport: Transport, device: torch.device, heartbeat: Heartbeat) -> Engine:
    if setup.plan.deepspeed is None:
        return Executor(setup, transport, device, heartbeat)
    os.environ["DS_ACCELERATOR"] = device.type  # read on import
    from meshwright.trainer.engines.deepspeed.executor import DeepSpeedExecutor

    return DeepSpeedExecutor(setup, transport, device, heartbeat)


def _check_jobs_agree(work: Assignment, transport: Transport, device: torch.device) -> None:
    if work.plan.mesh.size > 1:
        settings = (
            work.engine.train,
            work.engine.optimizer.config,
            work.plan.objective,
            work.checkpoint.every,
            work.checkpoint.keep,
            work.profile,
        )
        parts = {"plans": work.plan.digest(), "data": work.data_digest, "settings": repr(settings)}
        digests = torch.tensor([zlib.crc32(text.encode()) for text in parts.values()], device=device)
        everyone = transport.all_gather(digests, WORLD, work.plan.mesh.size).wait()
        for name, column in zip(parts, everyone.t(), strict=True):
            if len(column.unique()) > 1:
                raise RunError(
                    f"The ranks have different {name}. Give every machine the same config, files and versions."
                )
