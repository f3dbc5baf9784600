"""Tells a step whose gradient norm is far above its recent level."""

import torch
from torch import Tensor

_SETTLING_STEPS, _MEMORY = 5, 0.9


def is_spike(history: Tensor, norm: Tensor, factor: float) -> Tensor:
    """`history` has the level, and how many norms it is made of. It takes this one in.

    A spike counts as much as would just have passed, so a lasting rise is soon accepted. A NaN does not count.
    """
    level, seen = history
    limit = torch.where((seen >= _SETTLING_STEPS) & (level > 0), factor * level, torch.inf)
    weight = (1 / (seen + 1)).clamp(min=1 - _MEMORY)
    following = torch.stack([level + weight * (norm.minimum(limit) - level), seen + 1])
    history.copy_(torch.where(norm.isfinite(), following, history))
    return norm > limit
