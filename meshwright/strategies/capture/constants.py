"""Works out values that depend on neither weights nor data, where a branch or a mask's meaning needs them."""

from typing import Any

import torch
from torch import Tensor, fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import value
from meshwright.strategies.torch_private import aten

_BY_SHAPE_ALONE = {aten.zeros_like.default, aten.ones_like.default, aten.full_like.default}
_LARGEST_MASK = 2**26  # elements; a larger one is not worked out


class Constants:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}  # of the graph's constant inputs, by name
        self.reaches: dict[fx.Node, int | None] = {}

    def work_out(self, node: fx.Node) -> Any:
        """The node's value, or None if it is no constant."""
        needed, frontier = {node}, [node]
        while frontier:
            if (each := frontier.pop()).target not in _BY_SHAPE_ALONE:
                frontier += [source for source in each.all_input_nodes if source not in needed]
                needed.update(each.all_input_nodes)
            if each.target is ops.dropout or {"parameter", "batch", "unread", "drawn_by"} & each.meta.keys():
                return None
        found: dict[fx.Node, Any] = {}
        for each in sorted(needed):
            if each.op == "placeholder":
                found[each] = self.values[each.meta["constant"]]
                continue
            args, kwargs = fx.map_arg((each.args, each.kwargs), lambda x: found[x] if x in found else _zeros(x))
            found[each] = each.target(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))  # type: ignore[operator]
        return found[node]

    def reach_of(self, mask: fx.Node, length: int) -> int | None:
        """How many keys each query sees, ending with its own, if that is all that an attention mask says."""
        if mask not in self.reaches:
            small = value(mask).numel() <= _LARGEST_MASK and value(mask).shape[-2:] == (length, length)
            values = self.work_out(mask) if small else None
            self.reaches[mask] = None if values is None else _reach(values)
        return self.reaches[mask]


def _zeros(node: fx.Node) -> Tensor:
    return torch.zeros((), dtype=value(node).dtype).expand(value(node).shape)


def _reach(mask: Tensor) -> int | None:
    seen = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not (seen | (mask <= torch.finfo(mask.dtype).min)).all():
        return None
    reach = int(seen[(0,) * (seen.dim() - 2)][-1].sum())
    band = torch.ones(seen.shape[-2:], dtype=torch.bool).tril_().triu_(1 - reach)
    return reach if reach and (seen == band).all() else None
