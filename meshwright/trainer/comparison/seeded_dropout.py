"""Gives an eager model the dropout masks that a plan draws."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright.strategies.kernels.dropout import keep_mask


class SeededDropout(TorchFunctionMode):
    """Gives each dropout call, in order, the mask of that site. Torch hides attention's, so that is written out."""

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.key, self.sites = key, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours: dict[Any, Callable[..., Tensor]] = {
            F.dropout: self._dropout,
            F.scaled_dot_product_attention: self._attention,
        }
        return ours.get(func, func)(*args, **(kwargs or {}))

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (p and training):
            return input
        keep = keep_mask(
            self.key, torch.ones_like(self.key), 0, [0] * input.dim(), self.sites, input.shape, input.shape, p
        )
        self.sites += 1
        return input * keep / (1 - p)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if not dropout_p:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **options)
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.transpose(-2, -1) * (options.get("scale") or query.shape[-1] ** -0.5)
        if is_causal:
            attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return self._dropout(scores.softmax(-1), dropout_p) @ value
