"""Takes log-probabilities from the ranks' shares to whole records, and a loss's weights back again."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.strategies.ir.batch import KEYS_BEFORE, field_placements
from meshwright.strategies.ir.mesh import WORLD
from meshwright.strategies.kernels.loss import IGNORED
from meshwright.strategies.plan import Plan
from meshwright.trainer.data.batch import Batch, Seat
from meshwright.trainer.objectives.functions import Judge, Question, Scores
from meshwright.trainer.transport.objects import from_every_rank
from meshwright.trainer.transport.protocol import Transport


class MetricTerm(NamedTuple):
    """A record's part in a metric's mean."""

    weighted: float
    weight: float


def total_weight(terms: Sequence[MetricTerm]) -> float:
    return math.fsum(term.weight for term in terms)


def weighted_mean(terms: Sequence[MetricTerm]) -> float:
    return sum(term.weighted for term in terms) / (total_weight(terms) or 1)


class Shares:
    """Where this rank's part of a micro-batch lies in a global batch."""

    def __init__(self, plan: Plan, rank: int, seq_len: int) -> None:
        self._plan, self._at = plan, plan.mesh.coordinate(rank)
        shape = plan.micro_batch_size * plan.mesh.dp, seq_len
        (((_, tokens), _),) = field_placements("targets", shape, plan.mesh).blocks(shape, self._at)
        self.columns = (torch.arange(seq_len) if plan.sequence_order is None else plan.sequence_order)[tokens]

    def samples(self, micro_batch: int) -> slice:
        size = self._plan.micro_batch_size
        first = (micro_batch * self._plan.mesh.dp + self._at.dp) * size
        return slice(first, first + size)


class JudgedBatch:
    """Each record is judged once, by one rank. Every rank makes the same calls, but for those of a micro-batch."""

    def __init__(self, batch: Batch, plan: Plan, transport: Transport, device: torch.device, judge: Judge) -> None:
        self._batch, self._plan, self._transport, self._device, self._judge = batch, plan, transport, device, judge
        self._shares, self._metrics = Shares(plan, transport.rank, batch.tokens.shape[1]), dict[int, dict[str, float]]()
        self._by_first_sample = defaultdict[int, list[int]](list)
        self.needs_two_passes = False  # some record's sequences are in different micro-batches, or on different ranks
        for number, record in enumerate(batch.records):
            firsts = {seat.sample - seat.sample % plan.micro_batch_size for seat in record.seats}
            self._by_first_sample[min(firsts)].append(number)
            self.needs_two_passes |= len(firsts) > 1

    def weigh_micro_batch(self, micro_batch: int, scored: Tensor) -> Tensor:
        """From this rank's share of the model's and any reference's log-probabilities, to its share of the weights."""
        mesh, samples, columns = self._plan.mesh, self._shares.samples(micro_batch), self._shares.columns
        at, whole = (
            mesh.coordinate(self._transport.rank),
            scored.new_zeros(*scored.shape[:2], self._batch.tokens.shape[1]),
        )
        whole[..., columns] = scored
        whole = self._summed(whole, ["cp"])
        weights = torch.zeros(whole.shape[1:], dtype=torch.float64)
        if not (at.mp or at.cp):
            self._fill(weights, self._by_first_sample[samples.start], whole.cpu(), samples.start)
        return self._summed(weights.to(self._device), ["cp", "mp"])[:, columns]

    def weigh_all(self, scored: Tensor) -> Tensor:
        """The same, for the whole batch and on the CPU."""
        weights = torch.zeros(scored.shape[1:], dtype=torch.float64)
        if self._transport.rank == 0:
            self._fill(weights, range(len(self._batch.records)), scored, 0)
        return self._summed(weights.to(self._device), [WORLD]).cpu()

    def judge_all(self, scored: Tensor) -> None:
        if self._transport.rank == 0:
            self._fill(None, range(len(self._batch.records)), scored, 0)

    def terms(self) -> dict[str, list[MetricTerm]]:
        """For each metric, those of the records that gave it, in an order that no layout changes."""
        terms = defaultdict[str, list[MetricTerm]](list)
        shares = from_every_rank(list(self._metrics.items()), self._transport, self._plan.mesh.size, self._device)
        for number, metrics in sorted(pair for share in shares for pair in share):
            weight = self._batch.records[number].weight
            for name, x in metrics.items():
                terms[name].append(MetricTerm(weight * x, weight))
        return terms

    def _fill(self, weights: Tensor | None, numbers: Sequence[int], scored: Tensor, first_sample: int) -> None:
        """`weights` and `scored` begin at that sample of the batch."""
        records, counts = [self._batch.records[number] for number in numbers], self._batch.targets != IGNORED

        def places(seat: Seat) -> tuple[int, Tensor]:
            columns = counts[seat].nonzero().flatten() + (seat.tokens.start or 0)
            if KEYS_BEFORE in self._batch:  # some sequences lie backwards
                columns = columns[self._batch["positions"][seat.sample, columns].argsort()]
            return seat.sample - first_sample, columns

        everywhere, asked = [list(map(places, record.seats)) for record in records], []
        for record, where in zip(records, everywhere, strict=True):
            own, *reference = ([model[place] for place in where] for model in scored)
            asked.append(Scores(record.label, record.fields, own, reference[0] if reference else None))
        judgements = self._judge(Question(asked, with_weights=weights is not None)) if asked else []
        for number, record, where, judgement in zip(numbers, records, everywhere, judgements, strict=True):
            self._metrics[number] = judgement.metrics
            if weights is not None:
                for place, values in zip(where, judgement.weights, strict=True):
                    weights[place] = record.weight * values.double()

    def _summed(self, x: Tensor, groups: Sequence[str]) -> Tensor:
        """Each element has one rank that gives it, so this only shares them."""
        for group in (group for group in groups if self._plan.mesh.group_size(group) > 1):
            x = self._transport.all_reduce(x, group).wait()
        return x
