"""Runs each distinct layer's Python once in a trace. A layer that repeats an earlier one is a single node,
until the trace is unfolded and it gets copies of that one's nodes.
"""

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from meshwright.strategies import torch_private
from meshwright.strategies.capture.guards import Description, OpaqueError, Own, is_of_library, watching
from meshwright.strategies.capture.recorder import LAYER, Recorder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import has_active_dropout
from meshwright.strategies.ir.graph import last_node, nodes_after, site


def repeated_layer(x: Tensor, given: Tensor, made: Tensor, path: str) -> Tensor:
    """Stands for the layer at `path`, which does to `x`, with weights of its own, what made `made` of `given`."""
    return made


@dataclass(frozen=True)
class _Original:
    path: str
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: dict[str, fx.Node]  # of the modules in it
    result: fx.Node
    maker: Any
    length: int | None  # of the tuple that it gives, in which all but the result is None
    dropouts: int


class _Repeat(NamedTuple):
    original: _Original
    path: str
    inputs: list[fx.Node]
    first_dropout_site: int

    def own(self, module: str) -> str:
        """The path of its counterpart to one of the original's modules."""
        return self.path + module.removeprefix(self.original.path)


class Repeats:
    """Stands in for the forward of the model's layers. It adds to `outputs` as their modules' hooks would have."""

    def __init__(self, recorder: Recorder, model: nn.Module, outputs: dict[str, fx.Node]) -> None:
        self._recorder, self._outputs = recorder, outputs
        uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        self._paths = {module: path for path, module in model.named_modules() if uses[module] == 1}
        self._originals: dict[Hashable, _Original | None] = {}
        self._folded: dict[fx.Node, _Repeat] = {}
        self._unfolded: dict[fx.Node, fx.Node] = {}

    def take_over(self) -> None:
        for module, path in self._paths.items():
            if LAYER.fullmatch(path) and is_of_library(type(module).__module__) and "forward" not in vars(module):
                module.forward = functools.update_wrapper(Own(self._forward, module, module.forward), module.forward)

    def _forward(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        described = self._describe(layer, (args, kwargs))
        if described is not None and (original := self._originals.get(described.key)):
            self._recorder.tracked(args[0]).owner.maybe_saved = True
            return self._stand_in(original, self._paths[layer], described.inputs)
        if described is None or sys.gettrace() is not None:  # a debugger is to see every layer
            return forward(*args, **kwargs)
        writer = self._recorder.writer
        last, constants = last_node(writer.graph), len(writer.constants.values)
        earlier = dict(self._outputs)
        with watching(layer) as seen:
            result = forward(*args, **kwargs)
        after = self._describe(layer, (args, kwargs))
        is_unchanged = after is not None and (after.key, after.inputs) == (described.key, described.inputs)
        if is_unchanged and all(map(is_of_library, seen)) and constants == len(writer.constants.values):
            outputs = {name: node for name, node in self._outputs.items() if earlier.get(name) is not node}
            self._originals[described.key] = self._original(layer, described, last, outputs, result)
        return result

    def _describe(self, layer: nn.Module, call: tuple[Any, Any]) -> Description | None:
        if not call[0] or self._recorder.modules[-1] != self._paths[layer]:
            return None
        try:
            described = Description(self._recorder, self._paths, layer, call)
        except OpaqueError:
            return None
        x = described.inputs[0]
        with torch_private.outside_modes():  # a layer may branch on the values of a constant
            is_constant = self._recorder.writer.constants.work_out(x) is not None
        return None if is_constant or x in (*described.shared, *described.inputs[1:]) else described

    def _original(
        self, layer: nn.Module, described: Description, last: fx.Node, outputs: dict[str, fx.Node], result: Any
    ) -> _Original | None:
        """None unless the nodes after `last` are a function of the described values, with one new tensor as result."""
        nodes = nodes_after(last)
        known = {*described.inputs, *described.shared, *nodes}
        own = {self._paths[module] for module in layer.modules() if module in self._paths}
        if not own.issuperset((*outputs, *(site(node).module for node in nodes))):
            return None
        if any(node.target is ops.custom_backward or not known.issuperset(node.all_input_nodes) for node in nodes):
            return None
        x, *rest = result if type(result) is tuple and result else [result]
        if not isinstance(x, Tensor) or not x.is_contiguous() or any(each is not None for each in rest):
            return None
        tracked = self._recorder.tracked(x)
        if tracked.view is not None or tracked.node not in nodes or not known.issuperset(outputs.values()):
            return None
        length = len(result) if type(result) is tuple else None
        dropouts = sum(map(has_active_dropout, nodes))
        return _Original(
            self._paths[layer], described.inputs, nodes, outputs, tracked.node, tracked.maker, length, dropouts
        )

    def _stand_in(self, original: _Original, path: str, inputs: list[fx.Node]) -> Any:
        recorder, writer = self._recorder, self._recorder.writer
        with recorder.writing():
            node = writer.call(repeated_layer, inputs[0], original.inputs[0], original.result, path)
        if original.result not in writer.trained:
            writer.trained.discard(node)
        repeat = self._folded[node] = _Repeat(original, path, inputs, writer.take_dropout_sites(original.dropouts))
        for own_name in map(repeat.own, original.outputs):
            self._outputs.pop(own_name, None)
            self._outputs[own_name] = node
        result = recorder.tensor_for(node)
        recorder.tracked(result).maker = original.maker
        return result if original.length is None else (result, *[None] * (original.length - 1))

    def unfold(self, outputs: dict[str, fx.Node]) -> Mapping[fx.Node, fx.Node]:
        """Gives the value that has taken each repeated layer's place, and fills in the `outputs` of its modules.

        The model cannot run on after this.
        """
        for stand_in, repeat in self._folded.items():
            copy_of = self._copy(stand_in, repeat)
            for name, node in repeat.original.outputs.items():
                if outputs.get(own_name := repeat.own(name)) is stand_in:
                    outputs[own_name] = copy_of(self._now(node))
            self._unfolded[stand_in] = copy_of(repeat.original.result)
            stand_in.replace_all_uses_with(self._unfolded[stand_in])
            stand_in.graph.erase_node(stand_in)
        self._folded.clear()
        return self._unfolded

    def _now(self, node: fx.Node) -> fx.Node:
        return self._unfolded.get(node, node)

    def _copy(self, stand_in: fx.Node, repeat: _Repeat) -> Callable[[fx.Node], fx.Node]:
        writer, dropout_sites = self._recorder.writer, itertools.count(repeat.first_dropout_site)
        copies = dict(zip(map(self._now, repeat.original.inputs), map(self._now, repeat.inputs), strict=True))

        def copy_of(node: fx.Node) -> fx.Node:
            return copies.get(node, node)

        with writer.graph.inserting_before(stand_in):
            for node in repeat.original.nodes:
                copies[node] = writer.repeat(node, copy_of, repeat.own(site(node).module), dropout_sites)
        return copy_of
