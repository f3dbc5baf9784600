"""What the passes share that find a formula among a model's ops and put one op in its place."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, ancestors, arguments, placements
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.passes.base import PassContext, PassLevel
from meshwright.strategies.passes.native_pass import NativePass

Call = tuple[Any, ...]  # an op and its arguments


class FormulaPass(NativePass):
    """A reshard within a formula hides it, so the new op's operands are always placed as it needs them."""

    level: ClassVar[PassLevel] = PassLevel.MODEL

    def match(self, node: fx.Node, trained: set[fx.Node]) -> Call | None:
        """The one call that gives this node's value, if it ends the formula. `trained` values carry a gradient."""
        raise NotImplementedError

    def apply(self, target: ModelGraph, context: PassContext) -> None:
        builder, trained = Builder(target.graph), target.trained()
        for node in list(target.graph.nodes):
            if (call := self.match(node, trained)) is None:
                continue
            inside = ancestors([node], within=lambda each, call=call: each not in call) - {node}  # type: ignore[misc]
            if any(user.target is ops.fetch and arguments(user)[2] for each in inside for user in each.users):
                context.note("Left unfused where a gradient within the formula is fetched.")
                continue
            with builder.before(node):
                node.replace_all_uses_with(fused := builder.call(*call, placed=placements(node)))
            trained |= {fused} if node in trained else set()


def inputs_of(node: Any, op: Any) -> tuple[Any, ...]:
    """The node's arguments if it calls any overload of `op` with no keyword, and else none."""
    is_call = isinstance(node, fx.Node) and getattr(node.target, "overloadpacket", None) is op and not node.kwargs
    return node.args if is_call else ()


def both_ways(node: Any, op: Any) -> Iterator[tuple[Any, Any]]:
    """The two arguments of a call of a commutative op, in each order."""
    if len(pair := inputs_of(node, op)) == 2:
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))
