"""Cuts a model into pipeline chunks of balanced cost."""

import itertools
from collections.abc import Sequence

from torch import fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.cost.balance import balance
from meshwright.strategies.cost.flops import flops
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import ancestors, site
from meshwright.strategies.ir.model_graph import Chunk, ModelGraph, Source
from meshwright.strategies.split.pieces import split_program


def split_model(model: ModelGraph, count: int, layer_counts: Sequence[int] | None = None) -> list[Chunk]:
    """`count` chunks with these numbers of layers, or else with the cheapest slowest chunk."""
    nodes = {node.name: node for node in model.graph.nodes}
    calls = [node for node in nodes.values() if node.op == "call_function"]
    if layer_counts is None:
        costs = [0] * (len(model.layers) + 1)  # the embedding goes with the first layer; the head may stand alone
        for node in ancestors([model.loss]):  # work that only a fetch needs must not move a cut
            costs[max(site(node).layer, 0)] += flops(node)
        starts = list(balance(tuple(costs))(count))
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
