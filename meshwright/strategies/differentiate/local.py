"""Emits one rank's local ops for values of the placed graph."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import Kernels, definition
from meshwright.strategies.ir.gradients import backward_nodes
from meshwright.strategies.ir.graph import Builder, Role, Site, TensorSpec, arguments, placements, value
from meshwright.strategies.ir.mesh import AXES, EXPERTS, Partial, Placements, Replicate, Shard
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import dropout, shards
from meshwright.strategies.torch_private import aten

INDEX = TensorSpec((), torch.int64)
SCALAR = TensorSpec((), torch.float64)

# From the local gradient of a node's result, to (input of the placed graph, a local term of its gradient).
Pullback = Callable[[Any], Iterable[tuple[fx.Node, fx.Node]]]


Lowered = tuple[Any, Pullback | None]  # a node's local value, and what emits its backward
Terms = Iterator[tuple[fx.Node, fx.Node]]


class Term(NamedTuple):
    """One use's share of a gradient."""

    local: fx.Node
    placements: Placements


def pair_terms(inputs: Sequence[fx.Node], terms: Sequence[fx.Node | None]) -> Terms:
    return ((x, term) for x, term in zip(inputs, terms, strict=False) if term is not None)


class LocalBuilder(Builder):
    def __init__(self, stage: StageGraph, model: ModelGraph) -> None:
        super().__init__(stage.graph)
        self.stage, self.length = stage, value(model.inputs("batch")["tokens"]).shape[1]
        self.sources, self.trained, self.z = model.sources(), model.trained(), model.z
        self.counts_hits, self.hands_out_log_probabilities = model.counts_hits, model.hands_out_log_probabilities
        self.may_keep_logits, self.variables = model.may_keep_logits, model.variables
        self.in_backward = backward_nodes(model.graph.nodes)
        self.local: dict[fx.Node, Any] = {}  # of the chunk at hand: placed node -> its local node, or a list of them
        self.sums: list[tuple[str, fx.Node, Placements]] = []  # each term of a summand or a count, under its name
        self.remakes_in_backward = model.remakes_in_backward
        self.remake: dict[fx.Node, Callable[[], fx.Node]] = {}  # local node -> what makes it anew, in backward
        self._reads: dict[tuple[str, int], fx.Node] = {}

    def needs_gradient(self, node: fx.Node | None) -> bool:
        return node in self.trained

    def local_spec(self, node: fx.Node) -> TensorSpec:
        return TensorSpec(placements(node).local_shape(value(node).shape, self.stage.at), value(node).dtype)

    def kernels_for(self, node: fx.Node, apart_from: Container[fx.Node] = ()) -> Kernels:
        """The most specific of the op's kernels. One for a type needs every floating-point operand in that type."""
        kernels, device = definition(node.target).kernels, self.stage.device
        types = {value(x).dtype for x in node.all_input_nodes if value(x).is_floating_point() and x not in apart_from}
        return kernels.get((device, *types)) or kernels.get(device) or kernels["any"]

    def read(self, name: str, spec: TensorSpec | None, role: Role) -> fx.Node:
        key = (name, self.site.chunk if role.per_micro_batch else 0)
        if key not in self._reads:
            with self.at(Site(chunk=key[1], role=role)):
                self._reads[key] = self.call(ops.read, name, val=None if spec is None else spec.empty())
        return self._reads[key]

    def read_coordinates(self) -> None:
        """Call first: gradients are later resharded in the middle of the graph, and need these above them."""
        self.coordinates = {axis: self.read(f"coordinate:{axis}", INDEX, Role.SETUP) for axis in (*AXES, EXPERTS)}

    def start(self, placed: Placements, dim: int) -> fx.Node | int:
        """Where this rank's part of a dim starts."""
        nested = {axis: shard for axis, shard in placed.shards().items() if shard.dim == dim}
        with self.at(role=Role.SETUP):
            starts = [self.call(shards.shard_start, self.coordinates[axis], nested[axis].sizes) for axis in nested]
            return self.add(starts) if starts else 0

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if value(x).dtype == dtype else self.call(ops.cast, x, dtype)

    def add(self, terms: Sequence[fx.Node]) -> fx.Node:
        total, *others = terms
        for term in others:
            total = self.call(aten.add.Tensor, total, term)
        return total

    def reshard(self, x: fx.Node, have: Placements, want: Placements) -> fx.Node:
        """Gathers on every axis before it splits on any, as a dim may change hands."""
        changes = [axis for axis in AXES if have[axis] != want[axis]]
        for axis in reversed(changes):
            if isinstance(shard := have[axis], Shard):
                x = self._gather(x, axis, shard)
        for axis in changes:
            partial, target = isinstance(have[axis], Partial), want[axis]
            if isinstance(target, Partial):
                x = self.call(shards.keep_on_first, x, self.coordinates[axis])
            elif isinstance(target, Shard) and partial:
                x = self._scatter(x, axis, target)
            elif isinstance(target, Shard):
                start = self.start(Placements().on(axis, target), target.dim)
                x = self.call(
                    shards.take_shard,
                    self._rank_by_rank(x, target),
                    start,
                    target.dim,
                    target.sizes[self.stage.at[axis]],
                )
            elif isinstance(target, Replicate) and partial:
                x = self.collective(ops.all_reduce, x, axis)
        return x

    def for_backward(self, x: fx.Node) -> fx.Node:
        """The local value, made anew where that saves keeping it."""
        local = self.local[x]
        return self.remake[local]() if local in self.remake else local

    def dropout_mask(self, node: fx.Node, like: fx.Node, last_dim: int | None = None) -> tuple[fx.Node, fx.Node]:
        """The mask and the scale of a node's dropout, on a tensor like `like` but for an unsplit `last_dim`."""
        rate, site = arguments(node)[-2:]
        whole, shape = list(value(like).shape), list(self.local_spec(like).shape)
        if last_dim is not None:
            whole[-1] = shape[-1] = last_dim
        key, training = (self.read(name, INDEX, Role.LR) for name in ("dropout_key", "training"))
        samples = node.meta.get("samples", (0, whole[0], 1))  # capture leaves it out where it can only be so
        micro_batch = self.read("micro_batch", INDEX, Role.FORWARD) if samples else 0
        starts = [self.start(placements(like), dim) for dim in range(len(whole))]
        if held := node.meta.get("reordered"):
            order = self.read("constant:sequence_order", TensorSpec((1, self.length), torch.int64), Role.SETUP)
            with self.at(role=Role.SETUP):
                starts[held.dim] = self.call(shards.reordered_start, starts[held.dim], shape[held.dim], order, held.run)
        with self.at(role=Role.SETUP):  # as a tensor, so that layers differ only in their inputs
            number = self.call(aten.full.default, [], site, dtype=torch.int64, device=torch.device("meta"))
        with self.at(role=Role.FORWARD):
            keep = self.call(dropout.keep_mask, key, training, micro_batch, starts, number, shape, whole, rate, samples)
        return keep, self.call(dropout.keep_scale, training, rate)

    def _gather(self, x: fx.Node, axis: str, shard: Shard) -> fx.Node:
        if not shard.is_even:
            x = self.call(shards.pad_shard, x, shard.dim, max(shard.sizes))
        stacked = self.collective(ops.all_gather, x, axis, len(shard.sizes))
        x = self.call(shards.join_shards, stacked, shard.dim, shard.sizes)
        sizes = [size for own in zip(*shard.parts, strict=True) for size in own]
        return self.call(shards.reorder, x, shard.dim, sizes, len(shard.parts)) if shard.parts else x

    def _rank_by_rank(self, x: fx.Node, shard: Shard) -> fx.Node:
        """Brings together what each rank gets of the parts of a dim."""
        sizes = [size for part in shard.parts for size in part]
        return self.call(shards.reorder, x, shard.dim, sizes, len(shard.sizes)) if shard.parts else x

    def _scatter(self, x: fx.Node, axis: str, shard: Shard) -> fx.Node:
        stacked = self.call(shards.stack_shards, self._rank_by_rank(x, shard), shard.dim, shard.sizes)
        x = self.collective(ops.reduce_scatter, stacked, axis)
        if not shard.is_even:
            x = self.call(aten.narrow.default, x, shard.dim, 0, shard.sizes[self.stage.at[axis]])
        return x
