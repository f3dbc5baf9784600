"""One rank's training loop."""

import contextlib
import math
import os
import time
import zlib

import torch

from meshwright.conf.errors import RunError
from meshwright.strategies.ir.mesh import WORLD
from meshwright.trainer.engines import Engine
from meshwright.trainer.job import Job
from meshwright.trainer.runtime.boundary import StepBoundary
from meshwright.trainer.runtime.events import FinalWeights, Row, ShardsFetched, StepDone, StepMeasured
from meshwright.trainer.runtime.executor import Executor
from meshwright.trainer.runtime.inspection import state_parts
from meshwright.trainer.runtime.link import Link
from meshwright.trainer.runtime.measuring import Recorder, is_measured
from meshwright.trainer.runtime.read_ahead import read_ahead
from meshwright.trainer.runtime.transport import Transport


def run_rank(job: Job, transport: Transport, device: torch.device, link: Link) -> None:
    plan, train, emit = job.plan, job.config.train, link.emit
    _check_jobs_agree(job, transport, device)
    with torch.inference_mode(plan.deepspeed is None):
        executor = _engine(job, transport, device, link)
        boundary = None if job.staging is None else StepBoundary(job, executor, link)
        steps = range(job.first_step, train.steps + 1)
        # On a CPU, a reading thread would only take its time from the step.
        training_batches = read_ahead(job.data, steps) if device.type == "cuda" else map(job.data.training_batch, steps)
        for step in steps:
            started = time.perf_counter()
            batch = next(training_batches)
            recorder = Recorder(executor) if is_measured(job, step) else None
            with recorder.recording(job.config.profile.covers(step)) if recorder else contextlib.nullcontext():
                metrics, fetched = executor.train_step(step, batch)
            row = {"step": step, **metrics, "tokens_per_s": batch.tokens.numel() / (time.perf_counter() - started)}
            may_overflow = "loss_scale" in row  # the scale is then halved, and the step skipped
            finite = math.isfinite(row["loss"] + (0 if may_overflow else row["grad_norm"]))
            if not (finite or job.inspected):
                if boundary is not None:
                    boundary.finish_save()
                raise diverged(row)
            if finite and train.evaluates(step):
                batches = job.data.validation_batches(plan.micro_batch_size * plan.mesh.dp)
                if (val_loss := executor.evaluate(step, batches)) is not None:
                    row["val_loss"] = val_loss
            if recorder and (ranks := recorder.gather()):
                emit(StepMeasured(step, ranks))
            if plan.fetches:
                emit(ShardsFetched(step, transport.rank, fetched))
            if transport.rank == 0:
                emit(StepDone(row))
            if job.inspected:
                for part in state_parts(step, executor.state.inspected_share(row)):
                    emit(part)
            if not finite or (boundary is not None and not boundary.cross(step)):
                break
        if link.send_weights:
            emit(FinalWeights(transport.rank, executor.state.local_weights(transport)))


def diverged(row: Row) -> RunError:
    return RunError(
        f"Step {row['step']} has loss {row['loss']:g} and gradient norm {row['grad_norm']:g}, so its update was "
        "not applied. Try a lower optim.lr, or more optim.warmup_steps."
    )


def _engine(job: Job, transport: Transport, device: torch.device, link: Link) -> Engine:
    if job.plan.deepspeed is None:
        return Executor(job, transport, device, link.pulse)
    os.environ["DS_ACCELERATOR"] = device.type  # read on import
    from meshwright.trainer.engines.deepspeed.executor import DeepSpeedExecutor

    return DeepSpeedExecutor(job, transport, device, link.pulse)


def _check_jobs_agree(job: Job, transport: Transport, device: torch.device) -> None:
    if job.plan.mesh.size > 1:
        config = job.config
        parts = {
            "plans": job.plan.digest(),
            "data": repr((job.data_identity, config.data.shuffle)),
            "settings": repr(
                (config.train, config.optim, config.checkpoint.every, config.checkpoint.keep, config.profile)
            ),
        }
        digests = torch.tensor([zlib.crc32(text.encode()) for text in parts.values()], device=device)
        everyone = transport.all_gather(digests, WORLD, job.plan.mesh.size).wait()
        for name, column in zip(parts, everyone.t(), strict=True):
            if len(column.unique()) > 1:
                raise RunError(
                    f"The ranks have different {name}. Give every machine the same config, files and versions."
                )
