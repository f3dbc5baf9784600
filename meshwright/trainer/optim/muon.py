"""Muon for the matrices inside layers, and AdamW for the rest.

It is `torch.optim.Muon` with `match_rms_adamw`, but it orthogonalises in float32. A matrix keeps its momentum as
AdamW's first moment, so that a bucket may hold both kinds.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.conf.schema import OptimConfig
from meshwright.trainer.optim.adamw import AdamW
from meshwright.trainer.optim.protocol import HIDDEN_MATRIX, KINDS, Step

_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5  # of the Newton-Schulz iteration
_SMALLEST_NORM, _RMS_OF_ADAMW = 1e-7, 0.2


class Muon(AdamW):
    map_gain = _POLYNOMIAL[0] ** _ROUNDS

    def __init__(self, config: OptimConfig) -> None:
        super().__init__(config)
        self.momentum = 0.95 if config.momentum is None else config.momentum

    def group_of(self, name: str, shape: Sequence[int], in_layer: bool = False) -> int:
        return super().group_of(name, shape) + HIDDEN_MATRIX * (in_layer and len(shape) == 2)

    def maps_matrices(self, group: int) -> bool:
        return group % len(KINDS) == HIDDEN_MATRIX

    def direction(self, gradient: Tensor, state: Mapping[str, Tensor], step: Step) -> Tensor:
        """Each op rounds once, unlike `lerp`, whose bits depend on where an element lies in its piece."""
        momentum, share = state["exp_avg"], 1 - self.momentum
        gradient = torch.where(step.skip > 0, momentum, gradient / step.divisor)
        momentum.add_((gradient - momentum).mul_(share))
        return gradient.sub_(momentum).mul_(share).add_(momentum)

    def map_matrix(self, matrix: Tensor) -> Tensor:
        (first, third, fifth), is_tall = _POLYNOMIAL, matrix.shape[0] > matrix.shape[1]
        x = (matrix.t() if is_tall else matrix) / torch.linalg.vector_norm(matrix).clamp(min=_SMALLEST_NORM)
        for _ in range(_ROUNDS):
            gram = x @ x.t()
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
        return (x.t() if is_tall else x) * (_RMS_OF_ADAMW * math.sqrt(max(x.shape)))

    def map_flops(self, shape: Sequence[int]) -> int:
        return _ROUNDS * 2 * min(shape) ** 2 * (2 * max(shape) + min(shape))

    def update(
        self, group: int, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: Step
    ) -> None:
        if not self.maps_matrices(group):
            return super().update(group, weights, gradients, state, step)
        rate = step.rate * (1 - step.skip)
        for weight, direction in zip(weights, gradients, strict=True):
            weight.sub_(direction.add_(weight * self.weight_decay(group)).mul_(rate))
        return None

    def eager(self, group: int, weights: list[Tensor]) -> torch.optim.Optimizer:
        if not self.maps_matrices(group):
            return super().eager(group, weights)
        return _EagerMuon(weights, {"momentum": self.momentum, "weight_decay": self.weight_decay(group)})


class _EagerMuon(torch.optim.Optimizer):
    """The iteration changes only singular values, so this applies the polynomial to those."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (settings,) = self.param_groups
        for weight in settings["params"]:
            momentum = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - settings["momentum"])
            ahead = weight.grad.lerp(momentum, settings["momentum"]).double()
            left, values, right = torch.linalg.svd(ahead.nan_to_num(), full_matrices=False)
            values = values / ahead.norm().clamp(min=_SMALLEST_NORM)
            for _ in range(_ROUNDS):
                values = sum(factor * values ** (2 * index + 1) for index, factor in enumerate(_POLYNOMIAL))
            change = (left * values) @ right * _RMS_OF_ADAMW * math.sqrt(max(weight.shape))
            weight.mul_(1 - settings["lr"] * settings["weight_decay"]).sub_(change * settings["lr"])
