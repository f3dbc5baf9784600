"""`torch.optim.SGD`, on its fused kernel. Its weight decay is added to the gradient."""

from collections.abc import Mapping

import torch
from torch import Tensor

from meshwright.conf.schema import OptimConfig
from meshwright.strategies import torch_private
from meshwright.trainer.optim.protocol import Optimizer, Step


class Sgd(Optimizer):
    def __init__(self, config: OptimConfig) -> None:
        super().__init__(config)
        self.momentum = config.momentum or 0.0
        self.state = {"momentum_buffer": "momentum"} if self.momentum else {}

    def update(
        self, group: int, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: Step
    ) -> None:
        torch_private.fused_sgd_(
            weights, gradients, state.get("momentum_buffer", []), lr=step.rate, weight_decay=self.weight_decay(group),
            momentum=self.momentum, dampening=0.0, nesterov=False, maximize=False, is_first_step=False,
            grad_scale=step.divisor, found_inf=step.skip,
        )  # fmt: skip

    def eager(self, group: int, weights: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(weights, momentum=self.momentum, weight_decay=self.weight_decay(group), foreach=False)
