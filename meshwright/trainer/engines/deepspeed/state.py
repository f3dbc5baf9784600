"""Finds a rank's weights and Adam's moments inside DeepSpeed, as boxes of the checkpoint's tensors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright.strategies.ir.mesh import Coordinate
from meshwright.strategies.ir.stage_graph import Parameter, Slot
from meshwright.trainer.checkpoints.boxes import Box, slot_boxes
from meshwright.trainer.checkpoints.manifest import OPTIMIZER_STATE, WEIGHTS
from meshwright.trainer.checkpoints.shards import ShardReader
from meshwright.trainer.engines.protocol import EngineSetup
from meshwright.trainer.engines.state import GRADIENTS, EngineState, Holding, fill_initial
from meshwright.trainer.transport.protocol import Transport


def starting_weight(
    setup: EngineSetup, parameter: Parameter, at: Coordinate, reader: ShardReader | None
) -> nn.Parameter:
    """A rank's mp shard. DeepSpeed makes its own copies from it, so a checkpoint's weights go in before it starts."""
    local = torch.empty(parameter.placements.local_shape(parameter.shape, at), dtype=parameter.dtype)
    slot, everything = Slot(parameter, local.shape, 0), range(local.numel())
    if reader is None:
        fill_initial(setup.model, slot, at, local.view(-1), everything)
    else:
        reader.fill(list(slot_boxes(WEIGHTS, slot, at, local.view(-1), everything, everything)))
    return nn.Parameter(local)


class _Part(NamedTuple):
    """`master` is a tensor that AdamW steps. From `start` on, it has the elements `held` of `slot`'s buffer."""

    slot: Slot
    master: Tensor
    held: range
    own: range  # what this dp rank saves
    start: int = 0

    def holding(self, prefix: str, like_master: Tensor) -> Holding:
        return Holding(prefix, self.slot, like_master.detach().reshape(-1)[self.start :], self.held, self.own)


class DeepSpeedState(EngineState):
    def __init__(
        self,
        setup: EngineSetup,
        at: Coordinate,
        engine: Any,
        weights: Mapping[str, nn.Parameter],
        reader: ShardReader | None,
    ) -> None:
        assert setup.plan.deepspeed is not None
        self._mesh, self.at, self._weights, self._zero = setup.plan.mesh, at, weights, engine.optimizer
        self._stage, self._adam = setup.plan.deepspeed.zero_stage, engine.basic_optimizer.state
        self._parts = [self._find(setup.plan.parameters[name], weight) for name, weight in weights.items()]
        self.loss_scale_history = torch.zeros(2, dtype=torch.float64) if setup.plan.deepspeed.loss_scaling else None
        self.updates, self._names = torch.zeros(()), list(setup.plan.optimizer_state)
        masters = {part.master for part in self._parts}
        for master in masters:  # torch would make these in the first step, too late to restore them
            self._adam[master] = {name: torch.zeros_like(master) for name in self._names}
        if reader is not None:
            self.restore(reader, (each for each in self.holdings() if each.prefix != WEIGHTS))
        for master in masters:
            self._adam[master]["step"] = self.updates.to(master.device, copy=True)
        self._clip, self._consumed = setup.optimizer.config.grad_clip, dict[Tensor, Tensor]()
        if setup.inspected:  # the last hook, so it sees what the others leave
            engine.basic_optimizer.register_step_pre_hook(self._keep_gradients)

    def _keep_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """ZeRO steps one group at a time, and frees its gradients at once."""
        for master in (master for group in optimizer.param_groups for master in group["params"]):
            if master.grad is not None:
                self._consumed[master] = master.grad.to("cpu", copy=True)

    def _find(self, parameter: Parameter, weight: Any) -> _Part:
        shape, dp, zero = parameter.placements.local_shape(parameter.shape, self.at), self.at.dp, self._zero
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
        self.updates = max(self._adam[part.master]["step"] for part in self._parts)
        return super().own_share()

    def holdings(self) -> Iterator[Holding]:
        for part in self._parts:
            yield part.holding(WEIGHTS, part.master)
            yield from (
                part.holding(OPTIMIZER_STATE.format(name), self._adam[part.master][name]) for name in self._names
            )

    def consumed_gradients(self, row: Mapping[str, float]) -> Iterator[Holding]:
        consumed, self._consumed = self._consumed, {}
        if self._stage and self._clip:  # ZeRO had clipped them
            for gradient in consumed.values():
                gradient *= max(1, (row["grad_norm"] + 1e-6) / self._clip)
        return (part.holding(GRADIENTS, consumed[part.master]) for part in self._parts if part.master in consumed)

    def local_weights(self, transport: Transport) -> dict[str, Tensor]:
        return {name: self.local_weight(name) for name in self._weights}

    def local_weight(self, name: str) -> Tensor:
        weight: Any = self._weights[name]
        return (self._zero.get_full_hp_param(weight) if self._stage == 3 else weight).detach().to("cpu", copy=True)
