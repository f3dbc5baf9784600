"""Holds each parameter's update against torch's AdamW, given the plan's own state and gradients.

Taking the plan's gradients keeps their rounding out of it. Adam would magnify that without bound where they are small.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from meshwright.conf.schema import Config
from meshwright.trainer.comparison.limits import Check, Limits, Quantity, norm
from meshwright.trainer.learning_rate import learning_rate
from meshwright.trainer.runtime.inspection import InspectedStep, TrainingState

_LIMITS = Limits(margin=8, floor=1e-4, ceiling=5e-3)
_KINDS = ("update", "first moment", "second moment")
_BLOCK = 2**18  # elements at a time, as they are taken to float64


class UpdateChecker:
    """Takes a run's steps in order, as it counts the updates for itself."""

    def __init__(self, config: Config) -> None:
        self._optim, self._steps, self._updates = config.optim, config.train.steps, 0

    def check(self, before: TrainingState, step: InspectedStep) -> Iterator[Check]:
        """A step whose gradient norm is not finite must change nothing."""
        number, applied = int(step.row["step"]), math.isfinite(step.row["grad_norm"])
        limit, total = self._optim.grad_clip, norm(step.gradients.values())
        clip = min(1.0, limit / (total + 1e-6)) if limit else 1.0
        for name, gradient in step.gradients.items():
            squares = torch.zeros(3, len(_KINDS), dtype=torch.float64)
            tensors = (gradient, *before.of(name), *step.after.of(name))
            for block in zip(*(tensor.reshape(-1).split(_BLOCK) for tensor in tensors), strict=True):
                start, actual = torch.stack(block[1:4]).double(), torch.stack(block[4:]).double()
                exact = start.clone()
                if applied:
                    self._adamw_(exact, block[0].double() * clip, number, decays=gradient.dim() >= 2)
                parts = (actual.sub_(exact), exact, start.sub_(exact))
                squares += torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts]).square()
            digits = torch.finfo(gradient.dtype)
            for kind, (error, value, change) in zip(_KINDS, squares.sqrt().t().tolist(), strict=True):
                # What storing this tensor costs, by rounding and by underflow. No correct optimizer could avoid it.
                rounding = digits.eps / 4 * value + digits.tiny * math.sqrt(gradient.numel())
                size = change if kind == "update" else max(value, change)
                yield _LIMITS.check(Quantity(kind, name), number, error, rounding, size, small=math.inf)
        self._updates += applied

    def _adamw_(self, state: Tensor, gradient: Tensor, step: int, decays: bool) -> None:
        """`state` stacks the weights and their two moments."""
        optim, (weights, first, second) = self._optim, state
        adamw(
            [weights], [gradient], [first], [second], [], [torch.tensor(float(self._updates))],
            lr=learning_rate(optim, step, self._steps), beta1=optim.betas[0], beta2=optim.betas[1], eps=optim.eps,
            weight_decay=optim.weight_decay * decays, amsgrad=False, maximize=False, foreach=False,
        )  # fmt: skip
