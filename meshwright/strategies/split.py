"""Cuts a graph into pieces, and a model into pipeline chunks of balanced cost."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor, fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import ancestors, arguments, operands, site, value
from meshwright.strategies.ir.model_graph import ModelGraph, Source
from meshwright.strategies.torch_private import aten


@dataclass(frozen=True)
class Piece:
    """`graph` takes the values named in `inputs`, and returns a tuple of those named in `outputs`."""

    graph: fx.Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def split_program(graph: fx.Graph, cuts: Sequence[int]) -> list[Piece]:
    """Cuts a graph in front of each op whose index is in `cuts`. Placeholders and the output are not counted.

    A piece's outputs are the values that a later piece or the graph's output uses. Nodes keep their names.
    """
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    bounds = [0, *cuts, len(calls)]
    if any(start >= end for start, end in itertools.pairwise(bounds)):
        raise ValueError(f"cuts must rise and lie between 1 and {len(calls) - 1}, but are {list(cuts)}")
    pieces = []
    for start, end in itertools.pairwise(bounds):
        inside = dict.fromkeys(calls[start:end])
        inputs = dict.fromkeys(x for node in inside for x in node.all_input_nodes if x not in inside)
        outputs = [node for node in inside if any(user not in inside for user in node.users)]
        piece, twins = fx.Graph(), {}
        for node in inputs:
            twins[node] = piece.placeholder(node.name)
            twins[node].meta.update(node.meta)
        for node in inside:
            twins[node] = piece.node_copy(node, twins.__getitem__)
        piece.output(tuple(twins[node] for node in outputs))
        pieces.append(Piece(piece, tuple(node.name for node in inputs), tuple(node.name for node in outputs)))
    return pieces


@dataclass(frozen=True)
class Chunk:
    """A run of layers. Only activations travel between chunks: each works out the other values that it needs."""

    index: int
    layers: range
    nodes: tuple[fx.Node, ...]  # in graph order, placeholders included
    received: tuple[fx.Node, ...]
    sent: tuple[fx.Node, ...]
    flops: int  # forward, for the whole graph's batch


def split_model(model: ModelGraph, count: int, layer_counts: Sequence[int] | None = None) -> list[Chunk]:
    """`count` chunks with these numbers of layers, or else with the cheapest slowest chunk."""
    nodes = {node.name: node for node in model.graph.nodes}
    calls = [node for node in nodes.values() if node.op == "call_function"]
    if layer_counts is None:
        costs = [0] * (len(model.layers) + 1)  # the embedding goes with the first layer; the head may stand alone
        for node in ancestors([model.loss]):  # work that only a fetch needs must not move a cut
            costs[max(site(node).layer, 0)] += flops(node)
        starts = _balance(costs, count)
    else:
        if len(layer_counts) != count or sum(layer_counts) != len(model.layers) or 0 in layer_counts[1:-1]:
            raise ConfigError(
                f"parallel.stage_layers={list(layer_counts)} must give {count} counts that add up to the model's "
                f"{len(model.layers)} layers, with 0 only first or last. Correct it, or leave it unset."
            )
        starts = list(itertools.accumulate(layer_counts[:-1]))
    cuts = [next(index for index, node in enumerate(calls) if site(node).layer >= start) for start in starts]
    pieces = split_program(model.graph, cuts)
    sources = model.sources()
    last_needed = {name: index for index, piece in enumerate(pieces) for name in piece.inputs}
    chunks: list[Chunk] = []
    received: tuple[fx.Node, ...] = ()
    for index, (piece, bounds) in enumerate(
        zip(pieces, itertools.pairwise([0, *starts, len(model.layers)]), strict=True)
    ):
        own = [nodes[node.name] for node in piece.graph.nodes if node.op == "call_function"]
        roots = [node for node in own if sources[node] is Source.ACTIVATION or node.target is ops.fetch]
        needed = ancestors(roots, within=lambda node: sources[node] is not Source.ACTIVATION)
        available = [*received, *(nodes[name] for name in piece.outputs)]
        sent = tuple(x for x in available if sources[x] is Source.ACTIVATION and last_needed.get(x.name, 0) > index)
        ordered = tuple(node for node in nodes.values() if node in needed)
        chunks.append(Chunk(index, range(*bounds), ordered, received, sent, sum(map(flops, ordered))))
        received = sent
    return chunks


def flops(node: fx.Node) -> int:
    """A forward op's arithmetic. Anything but a product counts one for each element that it makes."""
    if node.target in (ops.linear, ops.joined_linear, ops.linear_cross_entropy):
        x, weights = arguments(node)[:2]
        weights = weights if node.target is ops.joined_linear else [weights]
        return 2 * value(x).numel() * sum(value(weight).shape[0] for weight in weights)
    if node.target is ops.attention:
        q, k, _, _, causal = arguments(node)[:5]
        keys, window = value(k).shape[-2], cast(int | None, node.kwargs.get("window"))
        beyond_window = (keys - window) ** 2 // keys if window else 0
        return 2 * value(q).numel() * (keys - beyond_window if causal else 2 * keys)
    if node.target in (aten.matmul.default, aten.mm.default, aten.bmm.default):
        return 2 * value(node).numel() * value(operands(node)[0]).shape[-1]
    return value(node).numel() if node.op == "call_function" and isinstance(value(node), Tensor) else 0


def _balance(costs: Sequence[int], parts: int) -> list[int]:
    """Where each part after the first starts. Among cuts with the same dearest part, the most even wins."""
    totals = [0, *itertools.accumulate(costs)]

    @functools.cache
    def best(end: int, count: int) -> tuple[int, int, tuple[int, ...]]:
        if count == 1:
            return totals[end], totals[end] ** 2, ()
        options = []
        for start in range(count - 1, end):
            dearest, squares, starts = best(start, count - 1)
            cost = totals[end] - totals[start]
            options.append((max(dearest, cost), squares + cost**2, (*starts, start)))
        return min(options)

    return list(best(len(costs), parts)[2])
