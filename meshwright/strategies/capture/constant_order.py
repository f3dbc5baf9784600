"""Gives the work that a model does on constants before its layers one order, however the model came to it.

Models make their masks and rotary tables in a loop over a set of names, whose order changes from process to process.
Under torchrun each rank compiles for itself, and all must get one plan.
"""

import re
from collections.abc import Container, Mapping

from torch import Tensor, fx

from meshwright.strategies.ir.graph import site

_UNNAMED = re.compile(r"(eval\.)?constant_\d+")  # a tensor that is no buffer, numbered by when the model first used it


def order_constants(graph: fx.Graph) -> None:
    """They go to the top, in the order of their first uses. Call it once the layers are numbered."""
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        is_early = node.op == "call_function" and site(node).layer < 0
        if "constant" in node.meta or (is_early and constants.issuperset(node.all_input_nodes)):
            constants.add(node)
    needed: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node not in constants and not constants.isdisjoint(node.all_input_nodes):
            _add_sources(node, constants, needed)
    last = max(node for node in graph.find_nodes(op="placeholder") if node not in constants)
    for node in sorted(needed, key=lambda each: each.op != "placeholder"):
        if last.next is not node:
            last.append(node)
        last = node


def renumber_constants(graph: fx.Graph, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By their order in the graph. Gives the values under their new names."""
    renamed: dict[str, Tensor] = {}
    for node in graph.find_nodes(op="placeholder"):
        if (name := node.meta.get("constant")) is not None:
            node.meta["constant"] = f"constant_{len(renamed)}" if _UNNAMED.fullmatch(name) else name
            renamed[node.meta["constant"]] = values[name]
    return renamed


def _add_sources(user: fx.Node, constants: Container[fx.Node], needed: dict[fx.Node, None]) -> None:
    """Each after its own. A chain of them may be too long for recursion."""
    path = [user]
    while path:
        source = next((x for x in path[-1].all_input_nodes if x in constants and x not in needed), None)
        if source is not None:
            path.append(source)
        elif (done := path.pop()) is not user:
            needed[done] = None
