"""Cuts any graph into pieces."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx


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
