"""Runs a rank's steps: whole ones, and those that a script puts together call by call."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies.capture import GRADIENT_PREFIX
from meshwright.strategies.differentiate.update import EXPERT_METRICS
from meshwright.strategies.ir.batch import FIELDS, KEYS_BEFORE
from meshwright.strategies.ir.mesh import WORLD
from meshwright.strategies.ir.model_graph import VALIDATED
from meshwright.strategies.kernels.dropout import step_key
from meshwright.strategies.plan import Stage
from meshwright.strategies.schedule.order import Exchange, shortened
from meshwright.strategies.schedule.tasks import Task
from meshwright.trainer.data.batch import Batch
from meshwright.trainer.engines.ids import check_ids
from meshwright.trainer.engines.protocol import EngineSetup, Fetched, Means
from meshwright.trainer.engines.torch.captured import CapturedStep, Inputs
from meshwright.trainer.engines.torch.counts import Counts, exact_counts, for_each_micro_batch, rounded_counts
from meshwright.trainer.engines.torch.digest import MODULUS
from meshwright.trainer.engines.torch.loaded import LoadedPlan, Values
from meshwright.trainer.engines.torch.records import JudgedBatch, MetricTerm, Shares, total_weight, weighted_mean
from meshwright.trainer.engines.torch.replay import BESIDE, NUMBER, ON_SCORED, PerMicro, Replay, joined_programs
from meshwright.trainer.engines.torch.reseating import reseated
from meshwright.trainer.engines.torch.state import RankState
from meshwright.trainer.objectives.functions import RecordLoss
from meshwright.trainer.transport.heartbeat import Heartbeat
from meshwright.trainer.transport.protocol import Transport

Weigh = Callable[[int, Tensor], Tensor]  # from a micro-batch's number and log-probabilities, to its weights


class Executor:
    """Every rank makes the same calls, each with the global batch."""

    def __init__(
        self,
        setup: EngineSetup,
        transport: Transport,
        device: torch.device,
        heartbeat: Heartbeat | None = None,
        ask: Callable[[Any], Any] | None = None,
    ) -> None:
        """A user's loss runs where the job was launched, which `ask` reaches."""
        self.heartbeat = heartbeat or Heartbeat()
        self.plan, self.seed, self.transport, self.device = setup.plan, setup.train.seed, transport, device
        self.state = RankState(setup, transport, device)
        self.stage = setup.plan.stages[self.state.at.pp]
        self._own, self._beside = LoadedPlan(self.plan, self.state, transport, device), self._load_frozen(setup)
        self.variant = self._own.variant
        self.programs: dict[tuple[str, int], Any] = joined_programs(self._own, self._beside)
        self._untimed_programs = self.programs  # a step that is timed task by task is not captured
        loss = self.plan.loss
        self._judge = (ask if loss.target else RecordLoss(loss).judge) if loss.is_of_records else None
        self._numbers = torch.arange(self.plan.micro_batches, device=device).unbind()
        self._ones: Tensor | None = None  # the weights of a micro-batch that has none
        names_of_sums = [summand.name for summand in self.plan.objective]
        self._metrics = [names_of_sums[0], "grad_norm", "lr", "loss_scale", *names_of_sums[1:]]
        self._metrics += [metric.format(layer) for metric in EXPERT_METRICS for layer in self.plan.expert_layers]
        self.before_wait: Callable[[], None] | None = None
        self._captured: CapturedStep[tuple[Values, Fetched]] | None = None
        self._added: dict[str, float] = {}  # the sums of the calls that a script's step has had so far

    def _load_frozen(self, setup: EngineSetup) -> LoadedPlan | None:
        if self.plan.loss.reference == "start":
            return LoadedPlan(self.plan, self.state.as_it_began(), self.transport, self.device)
        if self.plan.frozen is None:
            return None
        state = RankState(setup.of_frozen(), self.transport, self.device)
        return LoadedPlan(self.plan.frozen, state, self.transport, self.device)

    def use_transport(self, transport: Transport) -> None:
        self.transport = transport
        for loaded in filter(None, (self._own, self._beside)):
            loaded.use_transport(transport)

    def train_step(self, step: int, batch: Batch) -> tuple[dict[str, float], Fetched]:
        """Returns the step's metrics, and this rank's part of what is fetched.

        Unless the loss is a function of records, the host waits for the device once, to read the metrics.
        """
        batch = reseated(batch, self.plan)
        micro_batches = self._micro_batches_for(batch)
        self.stage = self._stage_for(micro_batches)
        batch = batch.padded(micro_batches * self._samples_at_once)
        if self._judge is None:
            results, parts = self._launch(step, batch)
        else:
            results, parts = self._train_on_records(step, batch)
        metrics = self._read(results)
        fetched = {key: x.to("cpu", copy=True) for key, x in parts.items()}
        if scale := metrics.get("loss_scale"):
            fetched |= {key: x.float() / scale for key, x in fetched.items() if key[0].startswith(GRADIENT_PREFIX)}
        return metrics, fetched

    def evaluate(self, step: int, batches: Iterable[Batch]) -> Means | None:
        """None if they have no target."""
        if self._judge is not None:
            return self._evaluate_records(step, batches)
        per_step: Values | None = None
        weight = 0.0
        for part in (part for batch in batches for part in batch.cut(self._samples_at_once)):
            per_step = per_step or self._prepared(step, self._step_inputs(step, part.counts(), training=False))
            self._replay_part(self.stage.evaluation_order, per_step, part)
            for sample in part.cut(1):  # the layout decides which share a part, and must not round the sum
                weight += sample.target_weight
        if not weight:
            return None
        sums = self._taken_sums([summand.name for summand in self.plan.objective if summand in VALIDATED])
        return Means({name: total / weight for name, total in sums.items()}, weight)

    def log_probabilities(self, step: int, batch: Batch, call: int | None = None, of_reference: bool = False) -> Tensor:
        """On the CPU. With the number of a `call`, dropout draws the masks that `add_gradients` has for it."""
        return self._scored(step, batch, call, with_reference=of_reference)[-1]

    def add_gradients(self, step: int, batch: Batch, call: int) -> float:
        """Of the weighted sum of the targets' losses, which it returns. The batch may have any number of samples."""
        counts = batch.counts() | {"targets": 1}
        inputs = self._step_inputs(step, counts, training=True, call=call)
        per_step = self._prepared(step, inputs, "prepare" if self._added else "lr", with_frozen=False)
        room = self.plan.micro_batches * self._samples_at_once
        for first in range(0, len(batch.tokens), room):
            part = Batch({name: x[first : first + room] for name, x in batch.items()})
            micro_batches = math.ceil(len(part.tokens) / self._samples_at_once)
            order = [each for each in self._stage_for(micro_batches).order if not _is_once_a_step(each)]
            part = part.padded(micro_batches * self._samples_at_once)
            self._replay_part(order, per_step, part, first // self._samples_at_once)
        sums = self._taken_sums([summand.name for summand in self.plan.objective])
        for name, _, divisor in self.plan.objective:
            self._added[name] = self._added.get(name, 0) + sums[name] / counts[divisor]
        return sums["loss"]

    def update(self, step: int, rate: float | None = None) -> dict[str, float]:
        """Ends a step that `add_gradients` has made."""
        self.state.given_rate = rate
        inputs = self._step_inputs(step, {summand.divisor: 1 for summand in self.plan.objective}, training=True)
        per_step = self._prepared(step, inputs, "prepare" if self._added else "lr", with_frozen=False)
        self.heartbeat.count_task()
        self._own.programs["optimizer", 0](per_step, None, False)
        added, self._added = self._added, {}
        return self._read(self._results(per_step) | added)

    @property
    def _samples_at_once(self) -> int:
        return self.plan.micro_batch_size * self.plan.mesh.dp

    def _launch(self, step: int, batch: Batch) -> tuple[Values, Fetched]:
        """Gives the device a step's work. One that could be captured has the same sizes, and so bits, if it is not."""
        if self.variant.capturable and "weights" not in batch:
            batch = Batch(batch, weights=torch.ones(batch.targets.shape, dtype=torch.float64))
        inputs = self._step_inputs(step, batch.counts(), training=True) | self._share_of(batch)
        if not self.variant.capturable:
            return self._train(step, self._on_device(inputs), exact_counts(batch, inputs))
        bounds = rounded_counts(batch, self.plan.micro_batches, self.plan.micro_batch_size)
        run = partial(self._train, step, counts=for_each_micro_batch(bounds, inputs))
        if self._captured is None or self.programs is not self._untimed_programs:
            self._captured = self._captured or CapturedStep(inputs, self.device)
            return run(self._on_device(inputs))
        sizes = tuple(bounds.values())
        self._captured.capture(sizes, run)
        self.heartbeat.count_task()
        if self.plan.mesh.size > 1:  # the waits inside a graph cannot be told apart, so all of it counts as one
            return self.heartbeat.wait(self._captured.replay, sizes, inputs)
        return self._captured.replay(sizes, inputs)

    def _train_on_records(self, step: int, batch: Batch) -> tuple[Values, Fetched]:
        """The last stage judges a micro-batch between its forward and its backward, if each has whole records."""
        judged, counts = self._judged(batch), batch.counts() | {"targets": sum(x.weight for x in batch.records) or 1}
        if judged.needs_two_passes:
            batch = Batch(batch, weights=judged.weigh_all(self._scored(step, batch, call=0)))
        weigh = None if judged.needs_two_passes else judged.weigh_micro_batch
        inputs = self._step_inputs(step, counts, training=True) | self._share_of(batch)
        results, fetched = self._train(step, self._on_device(inputs), exact_counts(batch, inputs), weigh)
        return results | {name: weighted_mean(terms) for name, terms in judged.terms().items()}, fetched

    def _evaluate_records(self, step: int, batches: Iterable[Batch]) -> Means | None:
        """The layout decides which records share a batch, so their terms are added only at the end, and sorted."""
        terms = defaultdict[str, list[MetricTerm]](list)
        for batch in (reseated(batch, self.plan) for batch in batches if batch.records):
            judged = self._judged(batch)
            judged.judge_all(self._scored(step, batch, call=None))
            for name, own in judged.terms().items():
                terms[name] += own
        means = {name: weighted_mean(sorted(own)) for name, own in terms.items() if total_weight(own)}
        return Means(means, total_weight(terms["loss"])) if means else None

    def _judged(self, batch: Batch) -> JudgedBatch:
        assert self._judge is not None
        return JudgedBatch(batch, self.plan, self.transport, self.device, self._judge)

    def _scored(self, step: int, batch: Batch, call: int | None, with_reference: bool = True) -> Tensor:
        """The whole batch's log-probabilities, on every rank's CPU: the model's, and then any reference's."""
        inputs = self._step_inputs(step, batch.counts(), training=call is not None, call=call or 0)
        per_step = self._prepared(step, inputs, "prepare" if self._added else "lr", with_reference)
        (samples, seq_len), shares = batch.tokens.shape, Shares(self.plan, self.transport.rank, batch.tokens.shape[1])
        room = samples + -samples % self._samples_at_once
        whole = torch.zeros(1 + (BESIDE in per_step), room, seq_len, device=self.device)

        def keep(micro_batch: int, scored: Tensor) -> None:
            if not self.state.at.mp:
                whole[:, shares.samples(micro_batch), shares.columns] = scored

        per_step[ON_SCORED] = keep
        sums = [(total, total.clone()) for total in self.state.sums().values()]
        for number, part in enumerate(batch.cut(self._samples_at_once)):
            self._replay_part(self.stage.evaluation_order, per_step, part, number)
        for total, before in sums:  # a script may score in the middle of a step
            total.copy_(before)
        return self._summed(whole)[:, :samples].cpu()

    def _micro_batches_for(self, batch: Batch) -> int:
        """A short batch leaves out the last of the plan's, unless a CUDA graph or a fetch has fixed their number."""
        if self.variant.capturable or self.plan.fetches:
            return self.plan.micro_batches
        return math.ceil(len(batch.tokens) / self._samples_at_once)

    def _stage_for(self, micro_batches: int) -> Stage:
        planned = self.plan.stages[self.state.at.pp]
        if micro_batches == self.plan.micro_batches:
            return planned
        return replace(planned, order=shortened(planned.order, micro_batches))

    def _step_inputs(self, step: int, counts: Mapping[str, float], training: bool, call: int = 0) -> Inputs:
        return self._pinned(
            {
                "<training": torch.tensor(int(training and self.plan.loss.dropout is not False)),
                "<dropout_key": torch.tensor(step_key(self.seed + (call << 128), step)),
                **{f"<per:{name}": torch.tensor(1 / count, dtype=torch.float64) for name, count in counts.items()},
                "<rate": torch.tensor(self.state.learning_rate(step), dtype=torch.float64),
            }
        )

    def _share_of(self, batch: Batch) -> Inputs:
        for plan in filter(None, (self.plan, self.plan.frozen)):
            check_ids(batch, plan)
        plan = self.plan
        return self._pinned(batch.share(plan.mesh, self.state.at, plan.micro_batch_size, plan.sequence_order))

    def _pinned(self, inputs: Inputs) -> Inputs:
        """So that no copy to a GPU makes the host wait."""
        return {name: x.pin_memory() for name, x in inputs.items()} if self.device.type == "cuda" else inputs

    def _on_device(self, inputs: Inputs) -> Inputs:
        return {name: x.to(self.device, non_blocking=True) for name, x in inputs.items()}

    def _prepared(self, step: int, inputs: Inputs, program: str = "lr", with_frozen: bool = True) -> Values:
        """The values that last for a step."""
        given: Values = {**self._on_device(inputs), "<step": step}
        per_step = dict(given)
        self._own.programs[program, 0](per_step, None, False)
        if with_frozen:
            self._prepare_frozen(per_step, given)
        return per_step

    def _prepare_frozen(self, per_step: Values, given: Values) -> None:
        if self._beside is not None:
            is_same_plan = self.plan.frozen is None
            theirs = (per_step if is_same_plan else {}) | given | {"<training": torch.zeros_like(given["<training"])}
            self._beside.programs["prepare_reference" if is_same_plan else "lr", 0](theirs, None, False)
            per_step[BESIDE] = theirs

    def _train(self, step: int, inputs: Inputs, counts: Counts, weigh: Weigh | None = None) -> tuple[Values, Fetched]:
        """A reference runs only if there is something to `weigh` by it."""
        given: Values = {**inputs, "<step": step}
        per_step = dict(given)
        self.programs["lr", 0](per_step, None, False)
        if weigh is not None or self.plan.loss.teacher:
            self._prepare_frozen(per_step, given)
        if weigh is not None:
            per_step[ON_SCORED] = weigh
        per_micro = self._replay(self.programs, self.stage.order[1:], per_step, self._fields(inputs, counts))
        fetched = {
            (key.removeprefix(">fetch:"), micro_batch): value
            for (_, micro_batch), values in [*per_micro.items(), ((0, 0), per_step)]
            for key, value in values.items()
            if key.startswith(">fetch:")
        }
        return self._results(per_step), fetched

    def _replay_part(self, order: Sequence[Task | Exchange], per_step: Values, part: Batch, first: int = 0) -> None:
        """`first` is the number of its first micro-batch."""
        share = self._share_of(part)
        fields = self._fields(self._on_device(share), exact_counts(part, share), first)
        self._replay(self._untimed_programs, order, per_step, fields)

    def _fields(self, inputs: Inputs, counts: Counts, first: int = 0) -> Values:
        tokens = inputs["tokens"]
        numbers = range(first, first + len(tokens))
        if numbers.stop > len(self._numbers):
            self._numbers = torch.arange(2 * numbers.stop, device=self.device).unbind()
        if self._ones is None:
            self._ones = torch.ones(tokens.shape[1:], dtype=torch.float64, device=self.device)
        fields: Values = {"<weights": [self._ones] * len(tokens), "<micro_batch": self._numbers[first : numbers.stop]}
        fields |= {f"<{name}": x.unbind() for name, x in inputs.items() if name in FIELDS}
        if "positions" in inputs:
            fields.setdefault(f"<{KEYS_BEFORE}", fields["<positions"])
        return fields | {f"<{name}": each for name, each in counts.items()} | {NUMBER: numbers}

    def _replay(self, programs: Any, order: Sequence[Task | Exchange], per_step: Values, fields: Values) -> PerMicro:
        variants = [self.variant, self._beside.variant] if self._beside and BESIDE in per_step else [self.variant]
        return Replay(programs, variants, self.transport, self.device, self.heartbeat).run(order, per_step, fields)

    def _results(self, per_step: Values) -> Values:
        results = {name: per_step[f">{name}"] for name in self._metrics if f">{name}" in per_step}
        return results | ({} if self.state.norm_history is None else {"skipped": self.state.step.skip})

    def _read(self, results: Values) -> dict[str, float]:
        if self.plan.summation.has_digest:
            results = results | {"digest": self._summed(self.state.digest_share().view(1))[0]}
        if self.before_wait is not None:
            self.before_wait()
        metrics = _read_together(results)
        if "digest" in metrics:
            metrics["digest"] = int(metrics["digest"]) % MODULUS
        return metrics

    def _taken_sums(self, names: Sequence[str]) -> dict[str, float]:
        """Over all the ranks. They begin again from zero."""
        buffers = [self.state.buffers[f"sum:{name}"] for name in names]
        totals = self._summed(torch.cat(buffers))
        for buffer in buffers:
            buffer.zero_()
        return dict(zip(names, totals.tolist(), strict=True))

    def _summed(self, x: Tensor) -> Tensor:
        return self.transport.all_reduce(x, WORLD).wait() if self.plan.mesh.size > 1 else x


def _is_once_a_step(step: Task | Exchange) -> bool:
    return isinstance(step, Task) and not step.per_micro_batch


def _read_together(results: Values) -> dict[str, float]:
    """Each read of a GPU's tensor is a wait, so the numbers come in one."""
    tensors = {name: x for name, x in results.items() if isinstance(x, torch.Tensor) and x.is_cuda}
    numbers = torch.stack([x.double() for x in tensors.values()]).tolist() if tensors else []
    return {name: float(x) for name, x in (results | dict(zip(tensors, numbers, strict=True))).items()}
