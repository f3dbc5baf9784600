"""Follows a dim of the batch through a graph, for as long as no op mixes its entries."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.gradients import backward_nodes
from meshwright.strategies.ir.graph import ancestors, arguments, operands, shape_of
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.place.signatures import signature_of
from meshwright.strategies.torch_private import aten


class Along(NamedTuple):
    """Entry i of this dim belongs to entry `i // run`, modulo their count, of the batch's dim."""

    dim: int
    run: int


class MixedError(Exception):
    def __init__(self, node: fx.Node) -> None:
        self.node = node


def follow_dim(model: ModelGraph, dim: int) -> dict[fx.Node, Along]:
    """For each value that holds it. Raises MixedError at the first op, other than causal attention, that mixes it."""
    tokens, nodes = model.inputs("batch")["tokens"], sorted(ancestors(operands(model.loss)[:1]))
    count, found, in_backward = shape_of(tokens)[dim], {tokens: Along(dim, 1)}, backward_nodes(nodes)
    for node in nodes if count > 1 else ():
        if node.target is ops.attention and dim == 1:
            mask, causal = arguments(node)[3:5]
            if mask is not None or not causal or {found.get(x) for x in operands(node)[:3]} != {Along(2, 1)}:
                raise MixedError(node)
            found[node] = Along(2, 1)
        elif node.target in (operator.getitem, *ops.GRADIENT_MARKS):
            if operands(node)[0] in found:
                found[node] = found[operands(node)[0]]
        elif results := set(_results(node, found, count)):
            if len(results) == 1 and (result := results.pop()):
                found[node] = result
            elif node not in in_backward:  # which may sum a parameter's gradient over the batch
                raise MixedError(node)
    return found


def _results(node: fx.Node, found: Mapping[fx.Node, Along], count: int) -> Iterable[Along | None]:
    """Where each input's entries end up."""
    for index, x in enumerate(operands(node)):
        if (held := found.get(x)) is None:
            continue
        if node.target is aten.reshape.default:
            yield _reshaped(held.run * math.prod(shape_of(x)[held.dim + 1 :]), shape_of(node), count)
        elif (signature := signature_of(node)) and (label := signature.inputs[index][held.dim]) in signature.output:
            is_kept = label is not None and label.unit == 1
            yield Along(signature.output.index(label), held.run) if is_kept else None
        else:
            yield None


def _reshaped(stride: int, shape: tuple[int, ...], count: int) -> Along | None:
    for dim, size in enumerate(shape):
        run, rest = divmod(stride, math.prod(shape[dim + 1 :]))
        if run and not rest and size % (run * count) == 0:
            return Along(dim, run)
    return None
