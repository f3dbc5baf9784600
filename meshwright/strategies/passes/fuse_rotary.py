"""Rotary positions as one kernel each way, which saves nothing for backward."""

from typing import Any, ClassVar

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import arguments, operands, value
from meshwright.strategies.passes.patterns import Call, FormulaPass, both_ways, inputs_of
from meshwright.strategies.torch_private import aten


class FuseRotary(FormulaPass):
    """Finds `x * cos + cat([-second_half(x), first_half(x)], -1) * sin`, where the angles are not trained."""

    name: ClassVar[str] = "fuse_rotary"

    def match(self, node: fx.Node, trained: set[fx.Node]) -> Call | None:
        """Under `amp` it also takes in the cast that follows."""
        total = operands(node)[0] if node.target is ops.cast else node
        if total is node and [user.target for user in node.users] == [ops.cast]:
            return None
        for plain, turned in both_ways(total, aten.add):
            for x, cos in both_ways(plain, aten.mul):
                for swapped, sin in both_ways(turned, aten.mul):
                    if _swaps_halves(swapped, x) and all(
                        each not in trained and _is_table(each, x) for each in (cos, sin)
                    ):
                        return ops.rotary, x, cos, sin, value(node).dtype
        return None


def _is_table(table: Any, x: fx.Node) -> bool:
    if not isinstance(table, fx.Node):
        return False
    shape, whole = value(table).shape, value(x).shape
    fits = len(shape) == len(whole) == 4 and all(size in (1, each) for size, each in zip(shape, whole, strict=True))
    return fits and shape[-1] == whole[-1]


def _swaps_halves(node: Any, x: Any) -> bool:
    parts, dim = given if len(given := inputs_of(node, aten.cat)) == 2 else ([], 0)
    if len(parts) != 2 or dim not in (-1, 3) or not isinstance(x, fx.Node):
        return False
    (second,), half = inputs_of(parts[0], aten.neg) or (None,), value(x).shape[-1] / 2
    return (_columns(parts[1], x), _columns(second, x)) == ((0, half), (half, 2 * half))


def _columns(part: Any, x: fx.Node) -> tuple[int, int] | None:
    """Which of x's columns a slice or a chunk of it holds."""
    width = value(x).shape[-1]
    if len(given := inputs_of(part, aten.slice)) == 4 and given[0] is x and given[1] in (-1, 3):
        return slice(*given[2:]).indices(width)[:2]
    if isinstance(part, fx.Node) and part.args and inputs_of(part.args[0], aten.chunk) in ((x, 2, -1), (x, 2, 3)):
        return arguments(part)[1] * width // 2, (arguments(part)[1] + 1) * width // 2
    return None
