"""Finds a rank's weights and Adam's moments inside DeepSpeed, as boxes of the checkpoint's tensors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright.strategies.ir.mesh import Coordinate
from meshwright.strategies.ir.stage_graph import Parameter, Slot
from meshwright.trainer.checkpoints.boxes import Box, slot_boxes
from meshwright.trainer.checkpoints.manifest import FIRST_MOMENTS, LOSS_SCALE, SECOND_MOMENTS, UPDATES, WEIGHTS
from meshwright.trainer.checkpoints.shards import ShardReader
from meshwright.trainer.job import Job
from meshwright.trainer.runtime.events import Row
from meshwright.trainer.runtime.inspection import GRADIENTS
from meshwright.trainer.runtime.transport import Transport

_MOMENTS = {FIRST_MOMENTS: "exp_avg", SECOND_MOMENTS: "exp_avg_sq"}


def starting_weight(job: Job, parameter: Parameter, at: Coordinate, reader: ShardReader | None) -> nn.Parameter:
    """A rank's mp shard. DeepSpeed makes its own copies from it, so a checkpoint's weights go in before it starts."""
    region = parameter.placements.region(parameter.shape, at)
    local = torch.empty(parameter.placements.local_shape(parameter.shape, at), dtype=parameter.dtype)
    if reader is None:
        local.copy_(job.model.initial_weight(parameter.name, parameter.shape)[region])
    else:
        reader.fill([Box(WEIGHTS + parameter.name, parameter.shape, tuple(part.start for part in region), local)])
    return nn.Parameter(local)


class _Part(NamedTuple):
    """`master` is a tensor that AdamW steps. From `start` on, it has the elements `held` of `slot`'s buffer."""

    slot: Slot
    master: Tensor
    held: range
    own: range  # what this dp rank saves
    start: int = 0


class DeepSpeedState:
    def __init__(
        self, job: Job, at: Coordinate, engine: Any, weights: Mapping[str, nn.Parameter], reader: ShardReader | None
    ) -> None:
        assert job.plan.deepspeed is not None
        self._mesh, self._at, self._weights, self._zero = job.plan.mesh, at, weights, engine.optimizer
        self._stage, self._adam = job.plan.deepspeed.zero_stage, engine.basic_optimizer.state
        self._parts = [self._find(job.plan.parameters[name], weight) for name, weight in weights.items()]
        self.loss_scale_history = torch.zeros(2, dtype=torch.float64) if job.plan.deepspeed.loss_scaling else None
        updates = torch.zeros(1)
        masters = {part.master for part in self._parts}
        for master in masters:  # torch would make these in the first step, too late to restore them
            self._adam[master] = {key: torch.zeros_like(master) for key in _MOMENTS.values()}
        if reader is not None:
            boxes = [box for box in self._counters(updates) if box.name != LOSS_SCALE or LOSS_SCALE in reader]
            for part in self._parts:
                boxes += [box for prefix in _MOMENTS for box in self._boxes(prefix, part, part.held)]
            reader.fill(boxes)
        for master in masters:
            self._adam[master]["step"] = updates[0].to(master.device, copy=True)
        self._clip, self._consumed = job.config.optim.grad_clip, dict[Tensor, Tensor]()
        if job.inspected:  # the last hook, so it sees what the others leave
            engine.basic_optimizer.register_step_pre_hook(self._keep_gradients)

    def _keep_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """ZeRO steps one group at a time, and frees its gradients at once."""
        for master in (master for group in optimizer.param_groups for master in group["params"]):
            if master.grad is not None:
                self._consumed[master] = master.grad.to("cpu", copy=True)

    def _find(self, parameter: Parameter, weight: Any) -> _Part:
        shape, dp, zero = parameter.placements.local_shape(parameter.shape, self._at), self._at.dp, self._zero
        size = math.prod(shape)
        if self._stage == 0:
            own = range(size * dp // self._mesh.dp, size * (dp + 1) // self._mesh.dp)
            return _Part(Slot(parameter, shape, 0), weight, range(size), own)
        if self._stage == 3:  # each parameter is cut in equal shares, and a rank's shares lie end to end
            group, offset, share = zero.grad_position[zero.get_param_id(weight)]
            master, own = zero.fp32_partitioned_groups_flat[group], range(dp * share, (dp + 1) * share)
            return _Part(Slot(parameter, shape, 0), master, own, own, offset)
        group = next(index for index, members in enumerate(zero.bit16_groups) if any(x is weight for x in members))
        master, start = zero.single_partition_of_fp32_groups[group], dp * int(zero.partition_size[group])
        offset = weight.storage_offset() - zero.bit16_groups_flat[group].storage_offset()
        own = range(start, start + len(master))
        return _Part(Slot(parameter, shape, offset), master, own, own)

    def own_share(self) -> Iterator[Box]:
        """What this rank writes of a checkpoint. Every element has one writer."""
        if not any(self._at):
            yield from self._counters(max(self._adam[part.master]["step"] for part in self._parts).view(1))
        for part in self._own_parts():
            for prefix in (WEIGHTS, *_MOMENTS):
                yield from self._boxes(prefix, part, part.own)

    def inspected_share(self, row: Row) -> Iterator[Box]:
        """The last update's gradients, and the state that it left. Every element has one sender."""
        consumed, self._consumed = self._consumed, {}
        if self._stage and self._clip:  # ZeRO had clipped them
            for gradient in consumed.values():
                gradient *= max(1, (row["grad_norm"] + 1e-6) / self._clip)
        for part in self._own_parts():
            if part.master in consumed:
                flat = consumed[part.master].reshape(-1)[part.start :]
                yield from slot_boxes(GRADIENTS, part.slot, self._at, flat, part.held, part.own)
            for prefix in (WEIGHTS, *_MOMENTS):
                yield from self._boxes(prefix, part, part.own)

    def _own_parts(self) -> Iterator[_Part]:
        for part in self._parts:
            parameter = part.slot.parameter
            if parameter.stages[0] == self._at.pp and (parameter.placements.shards() or self._at.mp == 0):
                yield part

    def local_weights(self, transport: Transport) -> dict[str, Tensor]:
        """A copy of this rank's mp shard of each parameter. Every rank must call it."""
        return {name: self.local_weight(name) for name in self._weights}

    def local_weight(self, name: str) -> Tensor:
        weight: Any = self._weights[name]
        return (self._zero.get_full_hp_param(weight) if self._stage == 3 else weight).detach().to("cpu", copy=True)

    def _boxes(self, prefix: str, part: _Part, wanted: range) -> Iterator[Box]:
        values = part.master if prefix == WEIGHTS else self._adam[part.master][_MOMENTS[prefix]]
        return slot_boxes(prefix, part.slot, self._at, values.detach().view(-1)[part.start :], part.held, wanted)

    def _counters(self, updates: Tensor) -> Iterator[Box]:
        yield Box.whole(UPDATES, updates)
        if self.loss_scale_history is not None:
            yield Box.whole(LOSS_SCALE, self.loss_scale_history)
