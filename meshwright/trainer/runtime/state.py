"""A rank's flat buffers and its optimizer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.stage_graph import Bucket
from meshwright.strategies.kernels.gradients import block_norms
from meshwright.trainer.checkpoints.boxes import Box, slot_boxes
from meshwright.trainer.checkpoints.manifest import FIRST_MOMENTS, SECOND_MOMENTS, WEIGHTS
from meshwright.trainer.job import Job
from meshwright.trainer.learning_rate import learning_rate
from meshwright.trainer.runtime.events import Row
from meshwright.trainer.runtime.inspection import GRADIENTS
from meshwright.trainer.runtime.transport import Transport


class RankState:
    """Programs reach it as `state`. Its methods carry out the ops of the same names."""

    def __init__(self, job: Job, rank: int, device: torch.device) -> None:
        plan, variant = job.plan, job.plan.variant(rank)
        self.config, self.mesh, self.at = job.config, plan.mesh, plan.mesh.coordinate(rank)
        self.buckets = variant.buckets
        self.buffers = {name: spec.empty(device).zero_() for name, spec in variant.buffers.items()}
        for name, buffer in self.buffers.items():
            kind, _, which = name.partition(":")
            if kind == "coordinate":
                buffer.fill_(getattr(self.at, which))
            elif kind == "constant":
                buffer.copy_(plan.constants[which])
        self.weights = [self.buffers[f"weights:{index}"] for index in range(len(self.buckets))]
        self.first_moments, self.second_moments = (
            [torch.zeros(len(self.held(bucket, 1)), dtype=bucket.dtype, device=device) for bucket in self.buckets]
            for _ in range(2)
        )
        self.updates = torch.zeros((), device=device)  # Adam's step count, which a skipped step leaves alone
        # Each update copies its gradients here. The buffers last, so that a captured step fills them too.
        self._consumed = [torch.zeros_like(flat) for flat in self.first_moments] if job.inspected else []
        if job.start is None:
            for bucket, flat in zip(self.buckets, self.weights, strict=True):
                self._initialise(job, bucket, flat)
        else:
            from meshwright.trainer.checkpoints.rank_state import restore  # slow to import

            restore(self, job.start)

    def held(self, bucket: Bucket, from_stage: int) -> range:
        return bucket.held(from_stage, self.at.dp, self.mesh.dp)

    def _initialise(self, job: Job, bucket: Bucket, flat: Tensor) -> None:
        """One parameter at a time, so that a rank never holds the whole model."""
        held = self.held(bucket, 3)
        for slot in bucket.slots:
            start, stop = max(slot.offset, held.start), min(slot.end, held.stop)
            if start < stop:
                parameter = slot.parameter
                whole = job.model.initial_weight(parameter.name, parameter.shape)
                local = whole[parameter.placements.region(parameter.shape, self.at)].reshape(-1)
                flat[start - held.start : stop - held.start] = local[start - slot.offset : stop - slot.offset]

    def local_weights(self, transport: Transport) -> dict[str, Tensor]:
        """A copy of this rank's mp shard of each parameter. Every rank must call it."""
        found = {}
        for bucket, flat in zip(self.buckets, self.weights, strict=True):
            if bucket.sharding == 3:
                flat = transport.all_gather(flat, "dp", self.mesh.dp).wait().flatten()
            for slot in bucket.slots:
                found[slot.parameter.name] = ops.slot(flat, slot.offset, slot.shape).to("cpu", copy=True)
        return found

    def inspected_share(self, row: Row) -> Iterator[Box]:
        """The last update's gradients, and the state that it left. Every element has one sender."""
        for index, bucket in enumerate(self.buckets):
            first, own = bucket.parameters[0], bucket.shard(self.at.dp, self.mesh.dp)
            if first.stages[-1] == self.at.pp and (first.placements.shards() or self.at.mp == 0):
                for prefix, flat, split_from in (
                    (GRADIENTS, self._consumed[index] / row.get("loss_scale", 1), 1),
                    (WEIGHTS, self.weights[index], 3),
                    (FIRST_MOMENTS, self.first_moments[index], 1),
                    (SECOND_MOMENTS, self.second_moments[index], 1),
                ):
                    for slot in bucket.slots:
                        yield from slot_boxes(prefix, slot, self.at, flat, self.held(bucket, split_from), own)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.optim, step, self.config.train.steps)

    def own_shard(self, flat: Tensor, ranks: int) -> Tensor:
        return flat.view(ranks, -1)[self.at.dp]

    def square_sum(self, gradients: Sequence[Tensor]) -> Tensor:
        norms = [self.updates.new_zeros(1)]
        for bucket, flat in zip(self.buckets, gradients, strict=True):
            first = bucket.parameters[0]
            if first.stages[0] == self.at.pp and (first.placements.shards() or self.at.mp == 0):
                norms += block_norms(flat if bucket.sharding else self.own_shard(flat, self.mesh.dp))
        return torch.cat(norms).double().square().sum()

    def adamw(
        self,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        rate: float | Tensor,
        norm: Tensor,
        loss_scale: Tensor | None,
    ) -> Sequence[Tensor]:
        for bucket, copy, flat in zip(self.buckets, self._consumed, gradients, strict=False):
            if bucket.updated_here:
                copy.copy_(flat)
        optim = self.config.optim
        divisor = ((norm + 1e-6) / optim.grad_clip).clamp(min=1) if optim.grad_clip else torch.ones_like(norm)
        divisor = (divisor if loss_scale is None else divisor * loss_scale).float()
        skip = (~norm.isfinite()).float()
        self.updates += 1 - skip
        decaying: list[list[Tensor]] = []
        others: list[list[Tensor]] = []
        for bucket, *flats in zip(
            self.buckets, weights, gradients, self.first_moments, self.second_moments, strict=True
        ):
            if not bucket.updated_here:
                flats[0].zero_()
                continue
            held = self.held(bucket, 1)
            edge = min(max(bucket.decay_end - held.start, 0), len(held))
            if edge > 0:
                decaying.append([flat[:edge] for flat in flats])
            if edge < len(held):
                others.append([flat[edge:] for flat in flats])
        for parts, decay in ((decaying, optim.weight_decay), (others, 0.0)):
            if parts:
                some_weights, some_gradients, firsts, seconds = map(list, zip(*parts, strict=True))
                torch_private.fused_adamw_(
                    some_weights, some_gradients, firsts, seconds, [], [self.updates] * len(parts),
                    lr=rate, beta1=optim.betas[0], beta2=optim.betas[1], weight_decay=decay, eps=optim.eps,
                    amsgrad=False, maximize=False, grad_scale=divisor, found_inf=skip,
                )  # fmt: skip
        return weights
