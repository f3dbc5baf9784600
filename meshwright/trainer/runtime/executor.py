"""Replays a rank's static order of tasks and transfers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies.capture import GRADIENT_PREFIX
from meshwright.strategies.differentiate.update import LOSS_SUM
from meshwright.strategies.ir.mesh import WORLD
from meshwright.strategies.kernels.dropout import step_key
from meshwright.strategies.native import Region
from meshwright.strategies.partition.codegen import global_names
from meshwright.strategies.passes.cuda_graph import CudaGraph
from meshwright.strategies.schedule.order import Exchange
from meshwright.strategies.schedule.tasks import Task
from meshwright.trainer.data.dataset import Batch
from meshwright.trainer.job import Job
from meshwright.trainer.runtime.captured import CapturedStep, Inputs
from meshwright.trainer.runtime.link import Pulse
from meshwright.trainer.runtime.state import RankState
from meshwright.trainer.runtime.transport import Pending, Transport

Values = dict[str, Any]  # a program reads its inputs under "<name", and writes its outputs under ">name"
Fetched = dict[tuple[str, int], Tensor]  # by (name, micro-batch)
_METRICS = ("loss", "grad_norm", "lr", "loss_scale")


class Executor:
    def __init__(self, job: Job, transport: Transport, device: torch.device, pulse: Pulse | None = None) -> None:
        self.pulse = pulse or Pulse()
        self.plan, self.seed, self.transport, self.device = job.plan, job.config.train.seed, transport, device
        self.state = RankState(job, transport.rank, device)
        self.variant = job.plan.variant(transport.rank)
        self.stage = job.plan.stages[self.state.at.pp]
        kernels = {
            name: kernel.load(device, torch.get_num_threads()) if isinstance(kernel, Region) else kernel
            for name, kernel in self.variant.kernels.items()
        }
        self._names = names = global_names(device) | {
            "comm": transport,
            "state": self.state,
            "kernels": SimpleNamespace(**kernels),
        }
        exec(compile(job.plan.source(transport.rank), f"<program of rank {transport.rank}>", "exec"), names)
        self.programs: dict[tuple[str, int], Any] = {
            key: names.get(program.name) for key, program in self.variant.programs.items()
        }
        self.micro_batch_numbers = torch.arange(self.plan.micro_batches, device=device).unbind()
        self._untimed_programs = self.programs  # a step that is timed task by task is not captured
        self._captures, self._warm = any(record.name == CudaGraph.name for record in self.plan.history), False
        self._captured: CapturedStep[tuple[Values, Fetched]] | None = None

    def use_transport(self, transport: Transport) -> None:
        self.transport = self._names["comm"] = transport

    def train_step(self, step: int, batch: Batch) -> tuple[dict[str, float], Fetched]:
        """Takes the global batch. Returns the step's metrics, and this rank's part of what is fetched.

        The host waits for the device only to read those.
        """
        inputs = self._host_inputs(step, batch, training=True)
        if self._captures and self._warm and self.programs is self._untimed_programs:
            self._captured = self._captured or CapturedStep(partial(self._train, step), inputs, self.device)
            self.pulse.count_task()
            if self.plan.mesh.size > 1:  # the waits inside a graph cannot be told apart, so all of it counts as one
                results, parts = self.pulse.wait(self._captured, inputs)
            else:
                results, parts = self._captured(inputs)
        else:
            results, parts = self._train(step, self._on_device(inputs))
        self._warm = True
        metrics = {name: float(x) for name, x in results.items()}
        fetched = {key: x.to("cpu", copy=True) for key, x in parts.items()}
        if scale := metrics.get("loss_scale"):
            fetched |= {key: x.float() / scale for key, x in fetched.items() if key[0].startswith(GRADIENT_PREFIX)}
        return metrics, fetched

    def evaluate(self, step: int, batches: Iterable[Batch]) -> float | None:
        """The mean loss over batches of one micro-batch for each dp rank, or None if they have no target."""
        per_step: Values | None = None
        count = 0
        for batch in batches:
            inputs = self._on_device(self._host_inputs(step, batch, training=False))
            if per_step is None:
                per_step = {**inputs, "<step": step}
                self.programs["lr", 0](per_step, None, False)
            self._replay(self.stage.evaluation_order, per_step, inputs)
            count += batch.target_count
        if not count:
            return None
        total = self.state.buffers[LOSS_SUM]
        if self.plan.mesh.size > 1:
            total = self.transport.all_reduce(total, WORLD).wait()
        return float(total) / count

    def _host_inputs(self, step: int, batch: Batch, training: bool) -> Inputs:
        """This rank's rows and the step's numbers. For a GPU they are pinned, so that no copy makes the host wait."""
        tokens, targets = batch.share(self.state.at.dp, self.plan.mesh.dp, self.plan.micro_batch_size)
        inputs = {
            "tokens": tokens,
            "targets": targets,
            "<training": torch.tensor(int(training)),
            "<dropout_key": torch.tensor(step_key(self.seed, step)),
            "<loss_weight": torch.tensor(1 / max(batch.target_count, 1), dtype=torch.float64),
            "<rate": torch.tensor(self.state.learning_rate(step), dtype=torch.float64),
        }
        return {name: x.pin_memory() for name, x in inputs.items()} if self.device.type == "cuda" else inputs

    def _on_device(self, inputs: Inputs) -> Inputs:
        return {name: x.to(self.device, non_blocking=True) for name, x in inputs.items()}

    def _train(self, step: int, inputs: Inputs) -> tuple[Values, Fetched]:
        per_step: Values = {**inputs, "<step": step}
        per_micro = self._replay(self.stage.order, per_step, inputs)
        fetched = {
            (key.removeprefix(">fetch:"), micro_batch): value
            for (_, micro_batch), values in [*per_micro.items(), ((0, 0), per_step)]
            for key, value in values.items()
            if key.startswith(">fetch:")
        }
        return {name: per_step[f">{name}"] for name in _METRICS if f">{name}" in per_step}, fetched

    def _replay(
        self, order: Sequence[Task | Exchange], per_step: Values, inputs: Inputs
    ) -> dict[tuple[int, int], Values]:
        tokens, targets = inputs["tokens"].unbind(), inputs["targets"].unbind()
        per_micro: dict[tuple[int, int], Values] = defaultdict(dict)
        arriving: dict[Task, Pending] = {}
        leaving: dict[str, Pending] = defaultdict(Pending)
        for step in order:
            self.pulse.count_task()
            if isinstance(step, Exchange):
                self._exchange(step, per_micro, arriving, leaving)
                continue
            role, chunk, micro_batch = step
            if not step.per_micro_batch:
                self.programs[role, 0](per_step, None, False)
                continue
            values = per_micro[chunk, micro_batch]
            if role in ("forward", "evaluate"):
                values["<tokens"], values["<targets"] = tokens[micro_batch], targets[micro_batch]
                values["<micro_batch"] = self.micro_batch_numbers[micro_batch]
            if step in arriving:
                arriving.pop(step).wait()
            self.programs[role, chunk](per_step, values, micro_batch == len(tokens) - 1)
        for pending in leaving.values():
            pending.wait()
        return per_micro

    def _exchange(
        self,
        step: Exchange,
        per_micro: dict[tuple[int, int], Values],
        arriving: dict[Task, Pending],
        leaving: dict[str, Pending],
    ) -> None:
        sends, receives = [], []
        for transfer in step.sends:
            values, prefix = per_micro[transfer.source[1:]], f">send:{transfer.direction}:"
            sends += [values.pop(key).contiguous() for key in sorted(values) if key.startswith(prefix)]
        for transfer in step.receives:
            for name, spec in sorted(self.variant.incoming[transfer.direction, transfer.target.chunk].items()):
                receives.append(spec.empty(self.device))
                per_micro[transfer.target[1:]][f"<{transfer.direction}:{name}"] = receives[-1]
        sent, received = self.transport.exchange(step.group, sends, receives)
        arriving.update({transfer.target: received for transfer in step.receives})
        if sends:
            leaving[step.group].wait()  # frees the previous send, which has had a whole task to finish
            leaving[step.group] = sent
