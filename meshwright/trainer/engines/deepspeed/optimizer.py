"""The AdamW that DeepSpeed drives, and what keeps its step equal to one device's."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright.strategies.ir.mesh import WORLD, Coordinate, stage_group
from meshwright.strategies.ir.stage_graph import ALIGNMENT, Parameter
from meshwright.strategies.kernels.gradients import block_norms
from meshwright.strategies.plan import Plan
from meshwright.trainer.engines.deepspeed.collectives import Collectives
from meshwright.trainer.optim.protocol import Optimizer


class Kind(NamedTuple):
    """ZeRO flattens each group. With one kind in each, copies of a weight lie alike and are rounded alike."""

    group: int
    split: bool  # on mp
    tied_on: tuple[int, ...]

    @classmethod
    def of(cls, parameter: Parameter) -> "Kind":
        tied_on = parameter.stages if len(parameter.stages) > 1 else ()
        return cls(parameter.group, bool(parameter.placements.shards()), tied_on)


class DrivenAdamW:
    """It is torch's own: each of DeepSpeed's would be compiled at first use."""

    def __init__(
        self, plan: Plan, optimizer: Optimizer, at: Coordinate, weights: Mapping[str, nn.Parameter], comm: Collectives
    ) -> None:
        assert plan.deepspeed is not None
        optim = optimizer.config
        self._mesh, self._at, self._comm, self._clip = plan.mesh, at, comm, optim.grad_clip
        members: dict[Kind, list[nn.Parameter]] = defaultdict(list)
        for name, weight in weights.items():
            members[Kind.of(plan.parameters[name])].append(weight)
            # Without this, ZeRO's norm would count the first mp rank's shard alone.
            vars(weight)["tensor_model_parallel"] = bool(plan.parameters[name].placements.shards())
        # ZeRO reduces each group's norm over the stages, so every stage needs every group.
        kinds = sorted(set(map(Kind.of, plan.parameters.values())) if plan.deepspeed.zero_stage else members)
        self._owned = {Kind.of(plan.parameters[name]) for name in weights if plan.parameters[name].owned_at(at)}
        self.fillers = [nn.Parameter(torch.zeros(ALIGNMENT * plan.mesh.dp)) for kind in kinds if kind not in members]
        fillers = iter(self.fillers)
        groups = [
            {
                "params": members[kind] or [next(fillers)],
                "weight_decay": optimizer.weight_decay(kind.group),
                "rate_scale": optimizer.rate_scale(kind.group),
                "kind": kind,
            }
            for kind in kinds
        ]
        self.adamw: Any = torch.optim.AdamW(groups, betas=optim.betas, eps=optim.eps, fused=True)
        self.norm = torch.zeros(())  # of the last step, without ZeRO
        if plan.mesh.dp > 2:
            self.adamw.register_step_pre_hook(self._agree_on_copies)
        if not plan.deepspeed.zero_stage:
            self.adamw.register_step_pre_hook(self._measure_and_clip)

    def set_rate(self, rate: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = rate * group["rate_scale"]

    def _agree_on_copies(self, *_: Any) -> None:
        """A sum of three terms depends on their order, and so on where DeepSpeed's bucket had the gradient."""
        for group in self.adamw.param_groups:
            kind, at = group["kind"], self._at
            holders = [("mp", at.mp == 0)] if self._mesh.mp > 1 and not kind.split else []
            holders += [(stage_group(kind.tied_on), at.pp == kind.tied_on[-1])] if at.pp in kind.tied_on else []
            for name, is_owner in holders if group["params"] else ():
                gradients = [weight.grad for weight in group["params"]]
                flat = torch.cat([gradient.flatten() for gradient in gradients]).to(self._comm.device)
                first = self._comm.reduce(flat if is_owner else flat.zero_(), name)
                for gradient, part in zip(gradients, first.split([each.numel() for each in gradients]), strict=True):
                    gradient.copy_(part.view_as(gradient))

    def _measure_and_clip(self, *_: Any) -> None:
        """Without ZeRO, DeepSpeed keeps no norm, and would apply an update that is not finite."""
        norms = [torch.zeros(1, device=self._comm.device)]
        for group in self.adamw.param_groups:
            if group["kind"] in self._owned:
                norms += [part for weight in group["params"] for part in self._own_norms(weight.grad)]
        squares = torch.cat(norms).double().square().sum()
        self.norm = (self._comm.reduce(squares, WORLD) if self._mesh.size > 1 else squares).sqrt()
        self.adamw.found_inf = (~self.norm.isfinite()).float()
        if self._clip:
            self.adamw.grad_scale = ((self.norm + 1e-6) / self._clip).clamp(min=1).float()

    def _own_norms(self, gradient: Tensor | None) -> list[Tensor]:
        if gradient is None:
            return []
        return block_norms(gradient.flatten().tensor_split(self._mesh.dp)[self._at.dp])
