"""The part of a forward graph that spells out a model's own backward functions."""

import operator
from collections.abc import Collection, Iterable

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import operands
from meshwright.strategies.torch_private import aten

_LINEAR_IN_FIRST = {
    *(ops.cast, ops.reshard, operator.getitem, aten.reshape, aten.transpose, aten.permute, aten.t, aten.expand),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, aten.flip, aten.roll),
    *(aten.neg, aten.sum, aten.mean, aten.cumsum, aten.div, aten.tril, aten.triu, aten.detach, aten.type_as),
}
_LINEAR_IN_ONE = {aten.mul, aten.matmul, aten.mm, aten.bmm}
_LINEAR_IN_ALL = {aten.add, aten.sub, aten.cat, aten.stack}


def backward_nodes(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Those that need an incoming gradient, and so cannot run in forward. `nodes` are in graph order."""
    found: set[fx.Node] = set()
    for node in nodes:
        follows = any(x in found for x in node.all_input_nodes)
        if node.target is ops.incoming_gradient or (follows and node.target not in ops.GRADIENT_MARKS):
            found.add(node)
    return found


def is_linear_in(node: fx.Node, inputs: Collection[fx.Node]) -> bool:
    """Whether the op, given sums for these of its inputs, yields the sum of what it yields for their terms."""
    op, given = getattr(node.target, "overloadpacket", node.target), [x in inputs for x in operands(node)]
    if op in _LINEAR_IN_ALL:
        return all(given) and (op in (aten.cat, aten.stack) or len(given) == 2)
    if op in (aten.masked_fill, aten.where):
        others = [x for x in node.args[op is aten.where :: 2 - (op is aten.where)] if x not in inputs]
        return all(_is_zero(x) for x in others)
    if op is ops.linear:
        return sum(given) == 1 and len(given) == 2
    is_rounded = node.kwargs.get("rounding_mode") is not None
    return sum(given) == 1 and (op in _LINEAR_IN_ONE or (op in _LINEAR_IN_FIRST and given[0] and not is_rounded))


def _is_zero(x: object) -> bool:
    if isinstance(x, fx.Node) and x.target is aten.full.default:
        x = x.args[1]
    return x.target in (aten.zeros_like.default, aten.zeros.default) if isinstance(x, fx.Node) else bool(x == 0)
