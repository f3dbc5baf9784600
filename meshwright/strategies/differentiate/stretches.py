"""Finds the longest stretch of a chunk in which the placed graph repeats itself, so that it is differentiated once.

It reads the graph that the rules and the passes have left, so a layer that they treat differently is no repeat.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import fx

from meshwright.strategies.capture.recorder import LAYER
from meshwright.strategies.differentiate.local import LocalBuilder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import arguments, freeze, placements, site

_LONGEST_PERIOD = 8  # layers
_FEWEST_PERIODS = 5  # two at each end are differentiated
_NOT_NOTES = {"site", "val", "placements", "line"}  # keys of `meta` that are described apart, or only serve errors


class Period(NamedTuple):
    """One layer, or several where their kinds take turns."""

    calls: list[fx.Node]
    inputs: list[fx.Node]  # the parameters and constants that no other layer uses


def alike_periods(builder: LocalBuilder, nodes: Sequence[fx.Node]) -> list[Period]:
    """In order, and without the stretch's first and last, which have unlike neighbours. Three or more, or none."""
    layers = _by_layer(nodes)
    if len(layers) < _FEWEST_PERIODS:
        return []
    inputs = [_own_inputs(calls) for calls in layers]
    describer = _Describer(builder, layers, inputs)
    start, length, count = _longest_repetition([describer.kind(index) for index in range(len(layers))])
    if count < _FEWEST_PERIODS:
        return []

    def period(first: int) -> Period:
        calls, own = (list(itertools.chain(*each[first : first + length])) for each in (layers, inputs))
        return Period(calls, own)

    return [period(start + index * length) for index in range(1, count - 1)]


def _by_layer(nodes: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Runs of calls. One that a pass has given to an earlier layer stays where it is."""
    layers: list[list[fx.Node]] = [[]]
    latest = -1
    for node in (node for node in nodes if node.op == "call_function"):
        if site(node).layer > latest:
            latest = site(node).layer
            layers.append([])
        layers[-1].append(node)
    return layers


def _own_inputs(calls: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(calls)
    read = dict.fromkeys(x for node in calls for x in node.all_input_nodes if x.op == "placeholder")
    return [x for x in read if "batch" not in x.meta and inside.issuperset(x.users)]


def _longest_repetition(kinds: Sequence[int]) -> tuple[int, int, int]:
    """Its start, the length of its period, and how many periods it has."""
    found = [(0, 1, 0)]
    for length in range(1, _LONGEST_PERIOD + 1):
        start = 0
        for repeats, run in itertools.groupby(a == b for a, b in zip(kinds, kinds[length:], strict=False)):
            size = len(list(run))
            if repeats:
                found.append((start, length, size // length + 1))
            start += size
    return max(found, key=lambda each: each[1] * max(each[2] - _FEWEST_PERIODS + 1, 0))


class _Describer:
    """Gives two layers one number only if all that a lowering can ask of their nodes is equal, but for names."""

    def __init__(
        self, builder: LocalBuilder, layers: Sequence[Sequence[fx.Node]], inputs: Sequence[Sequence[fx.Node]]
    ) -> None:
        self._builder, self._kinds = builder, dict[Hashable, int]()
        self._members = [(*own, *calls) for own, calls in zip(inputs, layers, strict=True)]
        self._places = {
            node: (layer, index) for layer, nodes in enumerate(self._members) for index, node in enumerate(nodes)
        }

    def kind(self, layer: int) -> int:
        def seen_from_here(x: fx.Node) -> Any:
            """A far value that takes a gradient would get a term from each layer, so it makes every layer unlike."""
            at, index = self._places.get(x, (None, 0))
            if at is not None and abs(at - layer) <= 1:
                return at - layer, index, "near"
            return x.name, layer if x in self._builder.trained else None

        nodes = self._members[layer]
        number = site(nodes[-1]).layer if nodes else -1
        described = tuple(self._describe(node, number, seen_from_here) for node in nodes)
        return self._kinds.setdefault(described, len(self._kinds))

    def _describe(self, node: fx.Node, layer: int, seen_from_here: Callable[[fx.Node], Any]) -> Hashable:
        builder, here = self._builder, site(node)
        known = freeze(node), placements(node), builder.sources[node], node in builder.trained
        if node.op == "placeholder":
            return known, "parameter" in node.meta, node.meta.get("constant") in builder.variables
        args = arguments(node)[:-1] if node.target is ops.count_choices else node.args  # without the mixture's name
        call = repr(fx.map_arg((args, node.kwargs), seen_from_here))
        users = frozenset(map(seen_from_here, node.users))
        where = vars(here) | {"module": LAYER.sub("", here.module, count=1), "layer": here.layer - layer}
        notes = repr({key: item for key, item in node.meta.items() if key not in _NOT_NOTES})
        return known, node.target, call, users, tuple(where.values()), notes
