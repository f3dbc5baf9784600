"""Gradients of parameters. Each large one has a form that adds itself straight into the gradient buffer."""

import torch
from torch import Tensor

_NORM_BLOCK = 2048  # a longer float32 sum loses digits that the comparison would see


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return _rows(gradient).t().mm(_rows(x))


def add_weight_gradient_(total: Tensor, gradient: Tensor, x: Tensor) -> None:
    total.addmm_(_rows(gradient).t(), _rows(x))


def bias_gradient(gradient: Tensor) -> Tensor:
    return _rows(gradient).sum(0)


def embedding_gradient(gradient: Tensor, ids: Tensor, rows: int) -> Tensor:
    total = gradient.new_zeros(rows, gradient.shape[-1])
    add_embedding_gradient_(total, gradient, ids, rows)
    return total


def add_embedding_gradient_(total: Tensor, gradient: Tensor, ids: Tensor, rows: int) -> None:
    if total.is_cuda:  # each device has one of the two that sums in a fixed order
        total.index_put_((ids.flatten(),), _rows(gradient), accumulate=True)
    else:
        total.index_add_(0, ids.flatten(), _rows(gradient))


def block_norms(flat: Tensor) -> list[Tensor]:
    """Vectors whose squares add up to those of `flat`."""
    blocks, rest = flat.tensor_split([len(flat) - len(flat) % _NORM_BLOCK])
    return [torch.linalg.vector_norm(rows, dim=1) for rows in (blocks.view(-1, _NORM_BLOCK), rest[None])]


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
