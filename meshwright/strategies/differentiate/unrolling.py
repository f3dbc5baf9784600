"""Lets a walk skip a stretch of alike periods, and gives each a copy of the local nodes of the one before them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from meshwright.strategies.differentiate.local import LocalBuilder, Term
from meshwright.strategies.differentiate.stretches import Period
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import (
    Site,
    arguments,
    freeze,
    last_node,
    nodes_after,
    operands,
    replace_inputs,
    site,
    substituted,
)

Twins = dict[fx.Node, fx.Node]


class IrregularError(Exception):
    """Two periods that looked alike were not lowered alike, so nothing can be told of those between them."""


@dataclass(eq=False)
class _Emitted:
    """A period's local nodes. Those of two periods correspond by position."""

    period: Period
    inputs: list[fx.Node] = field(default_factory=list)
    forward: list[fx.Node] = field(default_factory=list)
    backward: list[fx.Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[fx.Node]:
        return [*self.inputs, *self.forward, *self.backward]

    def paired_with(self, other: "_Emitted") -> Twins:
        """As far as both are made."""
        return dict(zip(self.nodes, other.nodes, strict=False))

    def sites_in(self, other: "_Emitted") -> dict[Site, Site]:
        pairs = zip(map(site, self.period.calls), map(site, other.period.calls), strict=True)
        places = {(ours.module, ours.layer): theirs for ours, theirs in pairs}
        found = {each: places.get((each.module, each.layer)) for each in set(map(site, self.forward + self.backward))}
        return {each: replace(each, module=to.module, layer=to.layer) for each, to in found.items() if to}


class Stretch:
    """The walk takes the first period, and the last as if that came next. `local` and `terms` are the walk's own."""

    def __init__(
        self,
        builder: LocalBuilder,
        periods: Sequence[Period],
        local: dict[fx.Node, Any],
        terms: dict[fx.Node, list[Term]],
    ) -> None:
        self._builder, self._local, self._terms = builder, local, terms
        self._chain = list(map(_Emitted, periods))
        self._owners = {node: each for each in self._chain for node in each.period.calls}

    def forward(self, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        """The nodes to lower. Each must be lowered before the next is asked for."""
        for owner, run in itertools.groupby(nodes, self._owners.get):
            if owner is None:
                yield from run
                continue
            owner.inputs = [self._local[x] for x in owner.period.inputs]
            if owner is self._chain[-1]:
                self._local.update({skipped: self._local[x] for x, skipped in self._across() if x in self._local})
            if owner in (self._chain[0], self._chain[-1]):
                start = last_node(self._builder.graph)
                yield from run
                owner.forward = nodes_after(start)

    def backward(self, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        """The lowered nodes again, last first."""
        for owner, run in itertools.groupby(nodes, self._owners.get):
            start = last_node(self._builder.graph)
            yield from run
            if owner is None:
                continue
            owner.backward = nodes_after(start)
            if owner is self._chain[0]:
                self._unroll()
            else:
                self._terms.update({x: self._terms.pop(skipped, []) for x, skipped in self._across()})

    def _across(self) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Each call of the first period, and its counterpart in the one before the last."""
        return zip(self._chain[0].period.calls, self._chain[-2].period.calls, strict=True)

    def _unroll(self) -> None:
        first, *between, last = self._chain
        for copy, twins in zip(between, _fill_in(self._builder, self._chain), strict=True):
            for x, own in zip(first.period.inputs, copy.period.inputs, strict=True):
                self._terms[own] = _on_twins(self._terms[x], twins)
        from_next = last.paired_with(between[0])
        for x in {x for node in first.period.calls for x in node.all_input_nodes}:
            self._terms[x] = _on_twins(self._terms[x], from_next)
        replace_inputs(first.nodes, from_next)
        replace_inputs(last.nodes, first.paired_with(between[-1]))
        _repeat_sums(self._builder, first, between)


def _fill_in(builder: LocalBuilder, chain: Sequence[_Emitted]) -> list[Twins]:
    """Returns, for each period between the ends, what it has in place of all that the first one makes or reads."""
    first, *between, last = chain
    carried, sites = _carried_in(first, last), [first.sites_in(copy) for copy in between]
    twins = [first.paired_with(copy) for copy in between]

    def copies(nodes: Sequence[fx.Node], index: int) -> list[fx.Node]:
        own = twins[index]
        for node in nodes:
            own[node] = builder.twin(node, lambda x: own.get(x, x), sites[index][site(node)])
        return [own[node] for node in nodes]

    with builder.graph.inserting_before(last.forward[0]):
        for index, copy in enumerate(between):
            earlier = first.paired_with(chain[index])
            twins[index].update({x: earlier[counterpart] for x, counterpart in carried.items()})
            copy.forward = copies(first.forward, index)
    with builder.graph.inserting_before((first.backward or last.forward)[0]):
        for index, copy in reversed(list(enumerate(between))):
            twins[index].update(last.paired_with(chain[index + 2]))
            copy.backward = copies(first.backward, index)
    return twins


def _carried_in(first: _Emitted, last: _Emitted) -> Twins:
    """Each value that `first` takes from the period before it, with its own that `last` takes in that place.

    Raises IrregularError unless `last` is what a copy of `first` would be, and only they read each other's values.
    """
    _require(first.forward and (len(first.forward), len(first.backward)) == (len(last.forward), len(last.backward)))
    paired, sites, of_last = first.paired_with(last), first.sites_in(last), set(last.nodes)
    _require(all(x in paired or x in of_last for node in (*first.nodes, *last.backward) for x in node.users))
    carried: Twins = {}
    for ours in first.forward + first.backward:
        theirs = paired[ours]
        _require(_call_of(ours) == _call_of(theirs) and sites.get(site(ours)) == site(theirs))
        for x, other in zip(operands(ours), operands(theirs), strict=True):
            if x in paired:
                _require(paired[x] is other)
            elif x in of_last:  # a gradient, which `last` gets from the period after it
                _require(x in last.backward and other not in of_last and other not in paired)
            else:
                _require((other is x or other in paired) and carried.setdefault(x, other) is other)
    return {x: other for x, other in carried.items() if other is not x}


def _require(holds: object) -> None:
    if not holds:
        raise IrregularError


def _call_of(node: fx.Node) -> object:
    return node.target, repr(substituted(node, freeze)), freeze(node), node.meta.get("placements")


def _on_twins(terms: Iterable[Term], twins: Mapping[fx.Node, fx.Node]) -> list[Term]:
    return [term._replace(local=twins.get(term.local, term.local)) for term in terms]


def _repeat_sums(builder: LocalBuilder, first: _Emitted, between: Sequence[_Emitted]) -> None:
    """The terms of what a step logs or minimises, which stay in the layers' order."""
    made = set(first.nodes)
    if not (own := [each for each in builder.sums if each[1] in made]):
        return
    copies = []
    for copy in between:
        twins, calls = first.paired_with(copy), zip(first.period.calls, copy.period.calls, strict=True)
        names = {arguments(a)[-1]: arguments(b)[-1] for a, b in calls if a.target is ops.count_choices}
        copies += [(names.get(name, name), twins[term], placed) for name, term, placed in own]
    end = builder.sums.index(own[-1]) + 1
    builder.sums[end:end] = copies
