"""Lays a model's eval path into the graph of its training path, so that one plan both trains and validates.

Calls of the two traces are paired in order. A paired call gives its training value in a training step, and its eval
value in validation: where its operands differ between the modes, `is_training` chooses. Any pairing gives the right
result, and a good one leaves few calls that run in both modes for the sake of one.
"""

import difflib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.capture.faults import refusal, where
from meshwright.strategies.capture.recorder import LAYER
from meshwright.strategies.capture.tracing import Trace
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import definition, has_active_dropout
from meshwright.strategies.ir.graph import ancestors, freeze, last_node, operands, site, substituted, value
from meshwright.strategies.torch_private import aten

_SAME_IN_VALIDATION = {ops.dropout, aten.detach.default, ops.custom_backward}


def check_draws_nothing(evaluating: Trace) -> None:
    for node in sorted(ancestors([evaluating.logits])):
        if has_active_dropout(node):
            raise ConfigError(
                f"The model cannot be validated: {where(node)}it applies dropout in eval mode too, so its loss would "
                "be random. Make that dropout follow self.training, or set train.eval_without_dropout=true."
            )


def differ_only_by_dropout(training: Trace, evaluating: Trace) -> bool:
    """It changes neither trace, so they may be folded."""
    ours, theirs = _calls(training.logits), _calls(evaluating.logits)
    if not ours or list(map(_key, ours)) != list(map(_key, theirs)):
        return False
    paired = dict(zip(ours, theirs, strict=True))
    constants = training.recorder.writer.constants.values, evaluating.recorder.writer.constants.values

    def is_same(x: fx.Node, other: fx.Node) -> bool:
        if x.op != "placeholder":
            return paired[x] is other
        name = x.meta.get("constant")
        return _input_key(x) == _input_key(other) and (not name or _are_equal(constants[0][name], constants[1][name]))

    both = (pair for node in ours for pair in zip(operands(node), operands(paired[node]), strict=True))
    return all(is_same(_plain(x), _plain(other)) for x, other in both)


class EvalPath:
    """Changes the graph of `training`. Both traces must be unfolded."""

    def __init__(self, training: Trace, evaluating: Trace) -> None:
        self._training, self._evaluating, self._writer = training, evaluating, training.recorder.writer
        self._in_validation: dict[fx.Node, fx.Node] = {}  # an eval value -> the node that has it in validation
        self._choices: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._inputs = {_input_key(x): x for x in self._writer.graph.find_nodes(op="placeholder")}
        for ours, theirs in _pairs(_calls(training.logits), _calls(evaluating.logits)):
            self._pair(ours, theirs)
        with self._writer.after(last_node(self._writer.graph), module=""):
            self.logits = self._either(training.logits, evaluating.logits)

    @property
    def differs(self) -> bool:
        return bool(self._choices)

    def _pair(self, ours: fx.Node, theirs: fx.Node) -> None:
        both = list(zip(operands(ours), operands(theirs), strict=True))
        if any(not isinstance(value(x), Tensor) and self._in_validation.get(other) is not x for x, other in both):
            return  # one of several results, of calls that are not paired
        if any(self._in_validation.get(other) is not x for x, other in both):
            with self._writer.before(ours):
                chosen = iter([self._either(x, other) for x, other in both])
            ours.args, ours.kwargs = substituted(ours, lambda _: next(chosen))
        self._in_validation[theirs] = ours

    def _either(self, ours: fx.Node, theirs: fx.Node) -> fx.Node:
        found = self._for_validation(_plain(theirs))
        if found is _plain(ours):
            return ours
        if freeze(ours) != freeze(found):
            raise refusal(theirs, "its logits have another shape or type in eval mode. Give the same in both modes")
        if (ours, found) not in self._choices:
            writer = self._writer
            writer.meta = {"line": theirs.meta.get("line")}
            chosen = writer.call(aten.where.self, writer.call(ops.is_training), ours, writer.detach(found))
            self._choices[ours, found] = chosen
        return self._choices[ours, found]

    def _for_validation(self, wanted: fx.Node) -> fx.Node:
        """Copies the calls that only the eval path makes. No gradient flows through them."""
        writer = self._writer
        for node in sorted(_needed(wanted, known=self._in_validation)):
            if node.op == "placeholder":
                self._in_validation[node] = self._input(node)
                continue
            if node.target is ops.experts:
                raise refusal(node, "it calls other experts in eval mode. Route to the same ones in both modes")
            writer.meta = {key: item for key, item in node.meta.items() if key not in ("val", "site")}
            with writer.at(module=self._module_for(node)):
                args, kwargs = substituted(node, self._without_gradient)
                self._in_validation[node] = writer.call(node.target, *args, **kwargs)
        return self._in_validation[wanted]

    def _module_for(self, theirs: fx.Node) -> str:
        """A numbered module that training never runs is no layer, so its calls go with their user."""
        layer = LAYER.match(site(theirs).module)
        is_known = layer is None or layer[0] in self._training.recorder.layers
        return site(theirs).module if is_known else self._writer.site.module

    def _without_gradient(self, theirs: fx.Node) -> fx.Node:
        found = self._in_validation[_plain(theirs)]
        return self._writer.detach(found) if isinstance(value(found), Tensor) else found

    def _input(self, theirs: fx.Node) -> fx.Node:
        constants = self._writer.constants.values
        if "constant" not in theirs.meta:
            return self._inputs[_input_key(theirs)]
        name = theirs.meta["constant"]
        wanted = self._evaluating.recorder.writer.constants.values[name]
        if name in constants and _are_equal(constants[name], wanted):
            return self._inputs[_input_key(theirs)]
        constants[f"eval.{name}"], recorder = wanted, self._training.recorder
        return recorder.tracked(recorder.add_input("constant", f"eval.{name}", wanted)).node


def _input_key(node: fx.Node) -> Hashable:
    return tuple(node.meta.get(kind) for kind in ("parameter", "batch", "constant"))


def _plain(node: fx.Node) -> fx.Node:
    while node.target in _SAME_IN_VALIDATION:
        node = operands(node)[0]
    return node


def _needed(result: fx.Node, known: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    """What the value of `result` comes from, without dropout and without the model's own backward."""
    found, frontier = set[fx.Node](), [result]
    while frontier:
        node = _plain(frontier.pop())
        if node not in found and node not in known:
            found.add(node)
            frontier += node.all_input_nodes
    return found


def _calls(result: fx.Node) -> list[fx.Node]:
    return [node for node in sorted(_needed(result, {})) if node.op == "call_function"]


def _pairs(ours: list[fx.Node], theirs: list[fx.Node]) -> Iterator[tuple[fx.Node, fx.Node]]:
    keys = list(map(_key, ours)), list(map(_key, theirs))
    if keys[0] == keys[1]:
        yield from zip(ours, theirs, strict=True)
        return
    for first, other, size in difflib.SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks():
        yield from zip(ours[first : first + size], theirs[other : other + size], strict=True)


def _key(node: fx.Node) -> Hashable:
    """Equal for calls that differ only in their operands' values, or in their dropout."""
    args: Any = node.args[:-2] if definition(node.target).has_dropout else node.args
    return site(node).module, node.target, repr(fx.map_arg((args, node.kwargs), freeze))


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and (a.is_set_to(b) or torch.equal(a, b))
