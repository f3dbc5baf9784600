"""An RMS norm that a model spells out, or takes from torch, as one kernel each way."""

from typing import Any, ClassVar

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import value
from meshwright.strategies.passes.patterns import Call, FormulaPass, both_ways, inputs_of
from meshwright.strategies.torch_private import aten


class FuseRmsNorm(FormulaPass):
    """Finds `weight * (x * rsqrt(mean(x ** 2, -1) + eps))`."""

    name: ClassVar[str] = "fuse_rms_norm"

    def match(self, node: fx.Node, trained: set[fx.Node]) -> Call | None:
        found = [
            (x, weight, _epsilon(inverse, x))
            for weight, normalised in both_ways(node, aten.mul)
            for x, inverse in both_ways(normalised, aten.mul)
        ]
        if len(given := inputs_of(node, aten.rms_norm)) >= 3 and len(given[1]) == 1:
            x, _, weight, eps, *_ = (*given, None)
            found = [(x, weight, torch.finfo(value(x).dtype).eps if eps is None else eps)]
        for x, weight, eps in found:
            if eps is not None and isinstance(weight, fx.Node) and value(weight).shape == value(x).shape[-1:]:
                is_wide = value(x).dtype == value(weight).dtype and value(x).dtype in (torch.float32, torch.float64)
                return (ops.rms_norm, x, weight, eps) if is_wide else None
        return None


def _epsilon(inverse: Any, x: Any) -> float | None:
    for mean, eps in (pair for total in inputs_of(inverse, aten.rsqrt) for pair in both_ways(total, aten.add)):
        squares, *over = inputs_of(mean, aten.mean) or (None,)
        is_square = (x, 2) == inputs_of(squares, aten.pow) or (x, x) == inputs_of(squares, aten.mul)
        is_square = is_square or (x,) == inputs_of(squares, aten.square)
        if is_square and isinstance(eps, float) and over in ([[-1], True], [[value(x).dim() - 1], True]):
            return eps
    return None
