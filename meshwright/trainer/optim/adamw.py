"""AdamW, on torch's fused kernel."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.trainer.optim.protocol import Optimizer, Step


class AdamW(Optimizer):
    state = MappingProxyType({"exp_avg": "first moment", "exp_avg_sq": "second moment"})

    def update(
        self, group: int, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: Step
    ) -> None:
        (beta1, beta2), eps = self.config.betas, self.config.eps
        torch_private.fused_adamw_(
            weights, gradients, state["exp_avg"], state["exp_avg_sq"], [], [step.updates] * len(weights),
            lr=step.rate, beta1=beta1, beta2=beta2, weight_decay=self.weight_decay(group), eps=eps,
            amsgrad=False, maximize=False, grad_scale=step.divisor, found_inf=step.skip,
        )  # fmt: skip

    def eager(self, group: int, weights: list[Tensor]) -> torch.optim.Optimizer:
        betas, eps = self.config.betas, self.config.eps
        return torch.optim.AdamW(weights, betas=betas, eps=eps, weight_decay=self.weight_decay(group), foreach=False)
