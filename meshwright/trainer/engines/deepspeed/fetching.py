"""Collects what `fetch` names while autograd runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from meshwright.trainer.engines.deepspeed.collectives import Collectives
from meshwright.trainer.engines.protocol import Fetched


@dataclass(frozen=True)
class Fetcher:
    """For one micro-batch. Backward runs on gradients that are `scale` times the true ones."""

    fetched: Fetched
    micro_batch: int
    scale: float
    comm: Collectives

    def value(self, name: str, x: Tensor) -> None:
        self.fetched[name, self.micro_batch] = x.detach().to("cpu", copy=True)

    def gradient(self, name: str, x: Tensor, partial_on: Sequence[str]) -> None:
        if x.requires_grad:
            x.register_hook(partial(self.summed, name, partial_on))
        self.fetched.setdefault((name, self.micro_batch), torch.zeros(x.shape))

    def summed(self, name: str, groups: Sequence[str], gradient: Tensor) -> None:
        gradient = gradient.float()
        for group in groups:
            gradient = self.comm.reduce(gradient, group)
        self.value(name, gradient / self.scale)
