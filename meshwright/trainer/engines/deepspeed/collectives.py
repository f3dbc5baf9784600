"""The plan's collectives under autograd. Each one's backward is its transpose."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies.ir.mesh import Mesh
from meshwright.trainer.transport.protocol import Pending, Transport


class Collectives:
    """A forward reaches it as `comm`."""

    def __init__(self, transport: Transport, mesh: Mesh, device: torch.device) -> None:
        self.transport, self.device, self._mesh = transport, device, mesh

    def all_reduce(self, x: Tensor, group: str) -> Pending:
        return Pending(_Transposed.apply(x, group, self.reduce, self.reduce))

    def all_gather(self, x: Tensor, group: str, ranks: int) -> Pending:
        return Pending(_Transposed.apply(x, group, self.gather, self._scatter))

    def reduce_scatter(self, x: Tensor, group: str) -> Pending:
        return Pending(_Transposed.apply(x, group, self._scatter, self.gather))

    def sum_gradients(self, weights: Sequence[Tensor], group: str) -> Sequence[Tensor]:
        return _SummedGradients.apply(partial(self.reduce, group=group), *weights)

    def reduce(self, x: Tensor, group: str) -> Tensor:
        return self.transport.all_reduce(x.clone(memory_format=torch.contiguous_format), group).wait()

    def gather(self, x: Tensor, group: str) -> Tensor:
        return self.transport.all_gather(x, group, self._mesh.group_size(group)).wait()

    def _scatter(self, x: Tensor, group: str) -> Tensor:
        return self.transport.reduce_scatter(x, group).wait()


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, call: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        ctx.back = partial(back, group=group)
        return call(x.detach(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(gradient), None, None, None


class _SummedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reduce: Callable[[Tensor], Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.reduce = reduce
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.reduce(torch.cat([gradient.flatten() for gradient in gradients]))
        parts = total.split([gradient.numel() for gradient in gradients])
        return None, *(part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True))
