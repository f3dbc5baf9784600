"""Fits a mesh into memory: by a smaller micro-batch first, then by sharding, and last by recomputation.

Arithmetic on the parameters and on the plans that missed rules out most steps, so few plans are compiled.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from meshwright.conf.schema import Config
from meshwright.formats import formats_in
from meshwright.strategies.cost.choice import Choice
from meshwright.strategies.engines import ENGINES
from meshwright.strategies.plan import Plan
from meshwright.trainer.job.job import compile_job
from meshwright.trainer.optim.registry import optimizer_for
from meshwright.trainer.planner.fitting import overflow
from meshwright.trainer.planner.hardware import rank_capacity
from meshwright.trainer.planner.micro_batches import divisors, micro_batch_size

_LEAST_KEPT = {"none": 1.0, "selective": 0.3, "full": 0.02}  # of the activations, by the mode of recomputation


@dataclass(frozen=True)
class Fitted:
    config: Config
    plan: Plan

    @functools.cached_property
    def overflow(self) -> float:
        """Worked out only where something depends on it, as it takes a walk through every program."""
        return overflow(self.config, self.plan)

    @property
    def fits(self) -> bool:
        return not self.overflow


class Savings:
    """Unless `may_add_passes`, only the micro-batch is open. What the config names stays in any case."""

    def __init__(self, module: nn.Module, config: Config, most_micro: int | None, may_add_passes: bool) -> None:
        self._module, self._config, self._most_micro = module, config, most_micro
        self._given = given = Choice.of(config)
        self._capacity = rank_capacity(config, given.ranks)
        self._trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        coded = {module.get_parameter(name): form for name, form in formats_in(module).items()}
        self._coded_bytes = sum(weight.numel() * form.bytes_per_weight for weight, form in coded.items())
        self._frozen = sum(weight.numel() for weight in module.parameters() if weight not in coded) - self._trained
        may_shard = may_add_passes and "sharding" not in config.passes and given.dp * given.cp > 1
        may_shard = may_shard and not config.has_pass("offload")  # which shards by itself
        may_recompute = may_add_passes and "recompute" not in config.passes and self._trained > 0
        self._stages = [0, 1, 2, 3] if may_shard else [given.sharding]
        self._modes = list(_LEAST_KEPT) if may_recompute else [given.recompute]
        self._per_sample = dict.fromkeys(_LEAST_KEPT, 0.0)  # bytes of activations, as far as is known

    def is_hopeless(self) -> bool:
        """Whether the weights and their state alone are too much, however far they are sharded."""
        return self._free(self._stages[-1]) <= 0

    def fitted(self) -> Fitted:
        """The first plan that fits, or else the one that saves the most."""
        tried, missed = None, None
        for choice in self._promising():
            tried, missed = choice, self._compiled(choice)
            if missed.fits:
                return missed
            self._learn_from(choice, missed.overflow)
        last = self._given._replace(sharding=self._stages[-1], recompute=self._modes[-1])
        return missed if missed is not None and tried == last else self._compiled(last)

    def _promising(self) -> Iterator[Choice]:
        for mode in self._modes:
            for stage in self._stages:
                for size in self._sizes(stage):
                    if size * self._per_sample[mode] < self._free(stage):
                        yield self._given._replace(micro_batch_size=size, sharding=stage, recompute=mode)

    def _sizes(self, stage: int) -> list[int]:
        config = self._config
        if config.parallel.micro_batch_size is not None:
            return [config.parallel.micro_batch_size]
        most = micro_batch_size(self._module, config, self._most_micro, self._free(stage))
        per_rank = config.train.global_batch_size // config.parallel.dp
        return [size for size in reversed(divisors(per_rank)) if size <= most]

    def _compiled(self, choice: Choice) -> Fitted:
        passes = choice.applied_to(self._config).passes
        config = self._config.replace(parallel={"micro_batch_size": choice.micro_batch_size}, passes=passes)
        return Fitted(config, compile_job(self._module, config))

    def _learn_from(self, missed: Choice, needed: float) -> None:
        per_sample = (needed - self._state(missed.sharding)) / missed.micro_batch_size
        for mode, share in _LEAST_KEPT.items():
            if missed.recompute in (mode, "none"):
                self._per_sample[mode] = per_sample * (1 if mode == missed.recompute else share)

    def _free(self, stage: int) -> float:
        return float("inf") if self._capacity is None else self._capacity.bytes - self._state(stage)

    def _state(self, stage: int) -> float:
        """The least that a rank needs beside its activations."""
        config, given = self._config, self._given
        mixed, offload = config.has_pass("amp"), config.deepspeed
        if config.has_pass("offload") and config.device == "cuda":
            return 0

        def share(from_stage: int) -> float:
            return 1 / (given.dp * given.cp) if stage >= from_stage else 1

        moments = 0 if offload.offload_optimizer else 4 * len(optimizer_for(config.optim).state)
        weights = 4 * share(1) + 2 * share(3) if mixed and ENGINES[config.engine].splits_originals else 4 * share(3)
        trained = (0 if offload.offload_param else weights) + 4 * share(2) + moments * share(1)
        total = self._trained * trained + (self._frozen * (2 if mixed else 4) + self._coded_bytes) * share(3)
        per_rank = total / (given.mp * given.pp * given.ep)
        return per_rank if self._capacity is None else self._capacity.needed([per_rank])
