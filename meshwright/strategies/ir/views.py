"""Cancels views that undo each other."""

import operator

from torch import fx

from meshwright.strategies.ir.graph import arguments, operands, value
from meshwright.strategies.torch_private import aten


def cancel_views(graph: fx.Graph) -> None:
    """The nodes that this bypasses are left for `prune`."""
    for node in graph.nodes:
        if (same := _undone(node)) is not None:
            node.replace_all_uses_with(same)


def split_whole(parts: list[fx.Node], dim: int) -> fx.Node | None:
    """The tensor that was split along `dim` into these very parts, in this order."""
    split = operands(parts[0])[0] if parts[0].target is operator.getitem else None
    if split is None or split.target is not aten.split_with_sizes.default or split.kwargs:
        return None
    whole, sizes, along, *_ = (*arguments(split), 0)
    in_order = [(part.target, part.args) for part in parts] == [
        (operator.getitem, (split, i)) for i in range(len(sizes))
    ]
    return whole if in_order and (along - dim) % value(whole).dim() == 0 else None


def _undone(node: fx.Node) -> fx.Node | None:
    if node.target is aten.cat.default and not node.kwargs:
        parts, dim, *_ = (*arguments(node), 0)
        return split_whole(parts, dim)
    if node.target in (aten.transpose.int, aten.reshape.default) and (inner := operands(node)[0]).target is node.target:
        source = operands(inner)[0]
        if node.target is aten.reshape.default:
            return source if value(source).shape == value(node).shape else None
        return source if set(node.args[1:]) == set(inner.args[1:]) else None
    return None
