"""What the compiler writes on `torch.fx` nodes, and how it adds nodes.

Every node carries `meta["val"]` (meta tensors of its result) and `meta["site"]`. A node that stands for a value
of the model also carries `meta["placements"]`.
"""

import contextlib
import enum
import functools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.batch import COUNTS
from meshwright.strategies.ir.mesh import AXES, Partial, Placements, Replicate, Shard
from meshwright.strategies.torch_private import OpOverload, named_arguments, set_arguments

META = torch.device("meta")
_INFER = object()
_NOT_IN_NAMES = re.compile(r"[\W_]+")
_NUMBERS = {int, float, bool, type(None)}


class Role(enum.IntEnum):
    """When a node runs. A node never runs earlier than its inputs."""

    SETUP = 0  # once a run
    LR = 1  # once a step, first
    FORWARD = 2
    BACKWARD = 3  # gradients of activations
    WEIGHT = 4  # gradients of parameters, which nothing upstream waits for
    OPTIMIZER = 5  # once a step, last

    @functools.cached_property
    def per_micro_batch(self) -> bool:
        return Role.FORWARD <= self <= Role.WEIGHT


@dataclass(frozen=True)
class Site:
    """Where a node comes from and when it runs. `layer` is -1 before the layers, and their count after them."""

    module: str = ""
    layer: int = -1
    role: Role = Role.SETUP
    chunk: int = 0
    last_only: bool = False  # runs for the step's last micro-batch alone
    when_idle: bool = False  # it may run at any time until the next micro-batch's, or the update
    routed: bool = False  # it works on rows that came to this rank's experts, whose count only the run knows
    counted: bool = False  # it works on rows whose targets count, of which its shapes give the most
    by_token: bool = False  # it is of a linear layer that has a row for each token, and whose padding nothing needs


changed_site = functools.lru_cache(maxsize=1024, typed=True)(replace)


def site(node: fx.Node) -> Site:
    return node.meta["site"]


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """Of its result, or of the first of several."""
    return tuple((value(node) if isinstance(value(node), torch.Tensor) else value(node)[0]).shape)


def placements(node: fx.Node) -> Placements:
    return node.meta["placements"]


def operands(node: fx.Node) -> list[fx.Node]:
    """The node's inputs in argument order, repeats included."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """`node.args`, for code that knows the op's signature."""
    return node.args


def named(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included. Any other op has none."""
    return named_arguments(node.target, node.args, node.kwargs) if isinstance(node.target, OpOverload) else {}


def substituted(node: fx.Node, substitute: Callable[[fx.Node], Any]) -> tuple[Any, Any]:
    """The node's args and kwargs, with each input replaced."""
    return fx.map_arg((node.args, node.kwargs), substitute)


def replace_inputs(nodes: Iterable[fx.Node], replacements: Mapping[fx.Node, fx.Node]) -> None:
    """A call that reads many of them is rewritten only once, which `replace_all_uses_with` would do for each."""
    for node in dict.fromkeys(nodes):
        if not replacements.keys().isdisjoint(node.all_input_nodes):
            set_arguments(node, *substituted(node, lambda x: replacements.get(x, x)))


def op_name(target: Any) -> str:
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) else getattr(target, "__name__", target)


def describe(node: fx.Node) -> str:
    """The node's op as plans show it. A collective or a reshard says what it does, and on which group."""
    if node.target in ops.COLLECTIVES:
        return f"{op_name(node.target)}({node.args[1]})"
    if node.target is ops.reshard:
        have, want = placements(operands(node)[0]), placements(node)
        steps = [
            (_RESHARDS.get((type(have[axis]), type(want[axis]))), axis) for axis in AXES if have[axis] != want[axis]
        ]
        return "+".join(f"{step or 'reshard'}({axis})" for step, axis in steps)
    return op_name(node.target)


_RESHARDS: dict[tuple[type, type], str] = {
    (Partial, Replicate): "all_reduce",
    (Partial, Shard): "reduce_scatter",
    (Shard, Replicate): "all_gather",
    (Replicate, Shard): "take_shard",
    (Replicate, Partial): "keep_on_first",
}


def count_ops(nodes: Iterable[fx.Node]) -> Counter[str]:
    calls: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in (node for node in nodes if node.op == "call_function"):
        calls[node.target].append(node)
    calls.pop(operator.getitem, None)
    counts = Counter[str]()
    for target, alike in calls.items():
        has_group = target in ops.COLLECTIVES or target is ops.reshard
        counts.update(map(describe, alike) if has_group else {op_name(target): len(alike)})
    return counts


def prune(graph: fx.Graph) -> None:
    """Erases the nodes that no effect depends on, collectives too: every rank erases the same ones."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target not in ops.EFFECTS:
            graph.erase_node(node)


def host_values(graph: fx.Graph) -> Iterator[fx.Node]:
    """The Python values that change with the step, which a CUDA graph would bake in. Each count has its own graph."""
    for node in (node for node in graph.nodes if site(node).role is not Role.SETUP):
        is_given = node.target is ops.read and value(node) is None and node.args[0] not in COUNTS
        if is_given or isinstance(value(node), int | float):
            yield node


def last_node(graph: fx.Graph) -> fx.Node:
    return next(iter(reversed(graph.nodes)))


def nodes_after(node: fx.Node) -> list[fx.Node]:
    found = []
    while (node := node.next).op != "root":
        found.append(node)
    return found


def ancestors(roots: Iterable[fx.Node], within: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """The roots and all that they depend on, walking only through nodes that are `within`."""
    found = set(roots)
    frontier = list(found)
    while frontier:
        for source in frontier.pop().all_input_nodes:
            if source not in found and within(source):
                found.add(source)
                frontier.append(source)
    return found


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def empty(self, device: torch.device = META) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def freeze(argument: Any) -> Any:
    """Arguments as a cache key, with nodes and tensors reduced to their shapes."""
    if type(argument) is fx.Node:
        argument = argument.meta["val"]
    if type(argument) in _NUMBERS:
        return (type(argument), argument)  # 1, 1.0 and True differ
    if isinstance(argument, (list, tuple)):
        return (list, tuple(map(freeze, argument)))
    if isinstance(argument, torch.Tensor):
        return (torch.Tensor, (argument.shape, argument.dtype))
    if isinstance(argument, dict):
        return (dict, tuple([(key, freeze(item)) for key, item in argument.items()]))
    return (type(argument), META if isinstance(argument, torch.device) else argument)


def thaw(frozen: Any, make: Callable[[TensorSpec], Any] = TensorSpec.empty) -> Any:
    kind, content = frozen
    if kind is torch.Tensor:
        return make(TensorSpec(tuple(content[0]), content[1]))
    if kind is list:
        return [thaw(item, make) for item in content]
    return {key: thaw(item, make) for key, item in content} if kind is dict else content


@functools.lru_cache(maxsize=8192)
def _infer(target: Callable[..., Any], args: Hashable, kwargs: Hashable) -> Any:
    return thaw(freeze(target(*thaw(args), **(thaw(kwargs) if kwargs else {}))))


def infer(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The meta value of a call. Identical layers ask the same questions, so the answers are cached."""
    if target is operator.getitem:
        return value(args[0])[args[1]]
    return _infer(target, freeze(args), freeze(kwargs) if kwargs else None)


def reinfer(graph: fx.Graph) -> None:
    """Brings every value up to date after an input changed its shape."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not ops.read:
            node.meta["val"] = infer(node.target, node.args, node.kwargs)


@functools.lru_cache(maxsize=1024)
def _as_name(text: str) -> str:
    return _NOT_IN_NAMES.sub("_", text).strip("_")


@functools.lru_cache(maxsize=1024)
def _name_of_op(target: Any) -> str:
    return _as_name(op_name(target))


class Builder:
    """Adds nodes to a graph, each with its value and site."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.site = Site()

    @contextlib.contextmanager
    def at(self, base: Site | None = None, **changes: Any) -> Iterator[None]:
        outer, self.site = self.site, changed_site(base or self.site, **changes)
        try:
            yield
        finally:
            self.site = outer

    @contextlib.contextmanager
    def before(self, node: fx.Node, **changes: Any) -> Iterator[None]:
        """New nodes go in front of `node`, and share its site."""
        with self.graph.inserting_before(node), self.at(site(node), **changes):
            yield

    @contextlib.contextmanager
    def after(self, node: fx.Node, **changes: Any) -> Iterator[None]:
        """New nodes go behind `node`, in the order of their making, and share its site."""
        with self.graph.inserting_before(node.next), self.at(site(node), **changes):
            yield

    def call(
        self, target: Any, /, *args: Any, placed: Placements | None = None, val: Any = _INFER, **kwargs: Any
    ) -> fx.Node:
        """Adds a call. In a placed graph, give the result's placements as `placed`."""
        node = self._add(target, args, kwargs, self.site.module)
        role = max([site(source).role for source in node.all_input_nodes], default=Role.SETUP)
        node.meta["site"] = self.site if role <= self.site.role else changed_site(self.site, role=role)
        node.meta["val"] = infer(target, args, kwargs) if val is _INFER else val
        if placed is not None:
            node.meta["placements"] = placed
        return node

    def twin(self, node: fx.Node, substitute: Callable[[fx.Node], fx.Node], at: Site) -> fx.Node:
        """What `call` would make of the same op in another layer, on inputs like the node's."""
        twin = self._add(node.target, *substituted(node, substitute), at.module)
        twin.meta.update(node.meta, site=at)
        return twin

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], module: str) -> fx.Node:
        name = _as_name(args[0]) if target is ops.read else f"{_as_name(module)}_{_name_of_op(target)}".strip("_")
        node = self.graph.create_node("call_function", target, name=name)
        set_arguments(node, args, kwargs)  # `create_node` would search them for symbolic sizes, which is slow
        return node

    def unpack(self, node: fx.Node) -> list[fx.Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def replace_results(self, node: fx.Node, results: Sequence[fx.Node]) -> None:
        """Gives the users of a call's first results these instead."""
        for part in list(node.users):
            if (index := arguments(part)[1]) < len(results):
                part.replace_all_uses_with(results[index])

    def copy(self, node: fx.Node, substitute: Callable[[fx.Node], fx.Node], **changes: Any) -> fx.Node:
        """The same call on other inputs, at a changed site."""
        args, kwargs = substituted(node, substitute)
        twin = self.graph.create_node(node.op, node.target, name=node.name)
        set_arguments(twin, args, kwargs)
        twin.meta.update(node.meta, site=changed_site(site(node), **changes))
        return twin

    def collective(self, op: Callable[..., Any], x: fx.Node, group: str, *args: Any) -> fx.Node:
        return self.call(ops.wait, self.call(op, x, group, *args))
