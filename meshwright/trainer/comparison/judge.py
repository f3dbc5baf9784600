"""Gives a plan its verdict, and runs the free-running reference that is drawn beside it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from meshwright.conf.layout import ParallelConfig
from meshwright.strategies.passes.manager import configured_passes
from meshwright.strategies.plan import Plan
from meshwright.trainer.comparison.reference import Reference
from meshwright.trainer.comparison.steps import check_steps
from meshwright.trainer.comparison.verdict import Drift, Outcome, Tolerance, Verdict, compare_outcomes
from meshwright.trainer.job.job import Job
from meshwright.trainer.runtime.events import Emit, FinalWeights, Row, StepDone, is_skipped
from meshwright.trainer.runtime.gather import whole_weights

OnStep = Callable[[Row], None]

# How far a short 16-bit run may drift, in multiples of how far the reference does under torch's own autocast. The
# worst of a few steps' errors is a rough estimate, while the weights' error averages over the whole model.
_METRIC_MARGIN, _WEIGHT_MARGIN = 8, 3
_DRIFT_CEILING = Tolerance(loss=1e-2, grad_norm=1e-1, weights=0.5)


def run_plan(job: Job, on_event: Emit = lambda _: None) -> Outcome:
    rows, shards = [], {}
    with job.launch(send_weights=True) as events:
        for event in events:
            on_event(event)
            if isinstance(event, StepDone):
                rows.append(event.row)
            elif isinstance(event, FinalWeights):
                shards[event.rank] = event.shards
    return Outcome(rows, *whole_weights(job.plan, shards))


def skipped_steps(outcome: Outcome) -> frozenset[int]:
    """Where fp16 overflowed, or the gradient spiked. The reference then skips the update too."""
    return frozenset(int(row["step"]) for row in outcome.rows if is_skipped(row))


def judge_finished(label: str, actual: Outcome, other: str, expected: Outcome, tolerance: Tolerance) -> Verdict:
    """Two stored runs that both have digests must agree in every bit."""
    if all("digest" in row for row in (*expected.rows, *actual.rows)):
        return compare_outcomes(label, actual, expected, None, Tolerance(0, 0, 0)).held_against(other, expected.rows)
    return compare_outcomes(label, actual, expected, None, tolerance)


class Judge:
    """Judges any plan of one job's maths. Each reference run is made once."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._exact_rows: dict[object, Sequence[Row]] = {}
        self._references: dict[tuple[torch.dtype | None, frozenset[int]], Outcome] = {}

    def reference(
        self,
        skipped: frozenset[int] = frozenset(),
        autocast: torch.dtype | None = None,
        on_step: OnStep = lambda _: None,
    ) -> Outcome:
        if (autocast, skipped) not in self._references:
            reference, rows = Reference(self.job, autocast), []
            for step in range(1, self.job.config.train.steps + 1):
                rows.append(reference.step(step, skip_update=step in skipped))
                on_step(rows[-1])
            self._references[autocast, skipped] = Outcome(rows, reference.weights())
        return self._references[autocast, skipped]

    def prove(self, label: str, job: Job) -> Verdict:
        """Runs the job, and checks each of its steps."""
        return self.with_bits(self.with_drift(*check_steps(label, job)), job)

    def with_bits(self, verdict: Verdict, job: Job) -> Verdict:
        """An exact job must also have the bits of the same job on one device, with no pass that it can do without."""
        if not job.plan.summation.has_digest:
            return verdict
        given, applied = configured_passes(job.config.passes), {record.name for record in job.plan.history}
        kept = (name for name, each in given.items() if each.has_own_bits or not each.is_built_in())
        passes = {name: job.config.passes[name] for name in kept if name in applied}
        if (key := repr(passes)) not in self._exact_rows:
            config = job.config.model_copy(update={"passes": passes, "parallel": ParallelConfig(micro_batch_size=1)})
            alone = replace(job, config=config.replace(launcher="threads"), inspected=True).recompiled()
            self._exact_rows[key] = run_plan(alone).rows
        return verdict.held_against("the run on one device", self._exact_rows[key])

    def with_drift(self, verdict: Verdict, actual: Outcome, on_step: OnStep = lambda _: None) -> Verdict:
        expected = self.reference(skipped_steps(actual), None, on_step)
        if len(actual.rows) < len(expected.rows):  # the plan stopped at a NaN
            expected = Outcome(expected.rows[: len(actual.rows)])
        return replace(verdict, reference=expected.rows, drift=Drift.between(actual, expected, self.job.model))

    def drift_tolerance(self, plan: Plan, actual: Outcome) -> Tolerance:
        least, most, skipped = Tolerance(), _DRIFT_CEILING, skipped_steps(actual)
        if plan.product_precision is None:
            return least
        noise = Drift.between(self.reference(skipped, plan.product_precision), self.reference(skipped), self.job.model)
        loss = max(noise.worst("loss"), noise.worst("val_loss"))
        return Tolerance(
            loss=min(max(least.loss, _METRIC_MARGIN * loss), most.loss),
            grad_norm=min(max(least.grad_norm, _METRIC_MARGIN * noise.worst("grad_norm")), most.grad_norm),
            weights=min(max(least.weights, _WEIGHT_MARGIN * (noise.weights or 0)), most.weights),
        )
