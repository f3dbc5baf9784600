"""Exact mode's joint graph: a rank runs the programs of several ranks of one finest layout, each on its own block.

Every layout thus calls the same kernels on the same numbers. Only the collectives between the blocks are written anew.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.differentiate import update
from meshwright.strategies.differentiate.between_blocks import BLOCK_AXES, along_axis, with_experts
from meshwright.strategies.differentiate.joint import Walk, finish, new_builder, walk_chunks
from meshwright.strategies.differentiate.local import LocalBuilder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.batch import FIELDS, HIDDEN, RESULT, TARGET_COUNT
from meshwright.strategies.ir.graph import Builder, Role, TensorSpec, arguments, site, substituted, value
from meshwright.strategies.ir.mesh import EXPERTS, Coordinate, Mesh, Partial, Placements, Replicate, Shard
from meshwright.strategies.ir.model_graph import Chunk, ModelGraph
from meshwright.strategies.ir.stage_graph import Gpu, Parameter, StageGraph
from meshwright.strategies.kernels import exact, exact_experts, experts, routing
from meshwright.strategies.torch_private import aten

_BY_SENDER: dict[Any, Any] = {
    routing.plan_travel: exact_experts.plan_travel,
    experts.sorted_product: exact_experts.product_by_sender,
}


def coarsened(parameter: Parameter, ranks: int) -> Parameter:
    """As so many mp ranks hold it, each with a run of the finest layout's blocks."""
    if not isinstance(shard := parameter.placements.mp, Shard):
        return parameter
    run = len(shard.sizes) // ranks
    parts = [[sum(sizes[first : first + run]) for first in range(0, len(sizes), run)] for sizes in shard.each_part]
    placed = parameter.placements.on("mp", Shard.of_parts(shard.dim, parts) if ranks > 1 else Replicate())
    return dataclasses.replace(parameter, placements=placed)


def blocks_of(finest: Mesh, mesh: Mesh, at: Coordinate) -> list[Coordinate]:
    """The ranks of the finest layout that a rank stands for."""
    spans = (range(at[axis] * (run := finest[axis] // mesh[axis]), (at[axis] + 1) * run) for axis in BLOCK_AXES)
    return [Coordinate(**dict(zip(BLOCK_AXES, each, strict=True))) for each in itertools.product(*spans)]


def differentiate_in_blocks(
    model: ModelGraph,
    chunks: Sequence[Chunk],
    finest: Mapping[str, Parameter],
    representatives: Sequence[Coordinate],
    mesh: Mesh,
    at: Coordinate,
    gpu: Gpu | None,
    samples: int,
) -> StageGraph:
    """`model` is placed on the finest layout, whose ranks have these `representatives`. A step has `samples`."""
    runs, own = Mesh(**{axis: model.mesh[axis] // mesh[axis] for axis in BLOCK_AXES}), blocks_of(model.mesh, mesh, at)
    numbers = range(own[0].mp, own[-1].mp + 1)
    direct = gpu and dataclasses.replace(gpu, per_node=1)  # the sums of a relay between nodes would follow the layout
    walk_at = functools.cache(lambda block: walk_chunks(model, chunks, finest, block.on("pp", at.pp), direct))
    builder = new_builder(model, mesh, at, gpu)
    builder.stage.square_levels = exact.square_levels(sum(torch.Size(x.shape).numel() for x in finest.values()))
    held = {name: coarsened(each, mesh.mp) for name, each in finest.items() if at.pp in each.stages}
    views, made = {name: update.view_parameter(builder, each) for name, each in held.items()}, dict[object, fx.Node]()
    walks = [walk_at(representatives[model.mesh.rank(each)]) for each in own]
    blocks = [_Block(builder, walk, index, runs, made) for index, walk in enumerate(walks)]
    for block in blocks:
        block.take_weights(views, finest, numbers)
    for starts in zip(*(block.until_each_collective() for block in blocks), strict=True):
        with builder.at(site(starts[0])):
            _communicate(builder, dict(zip(blocks, starts, strict=True)))
    _add_metrics_of_blocks(builder, blocks)
    _hand_out_results(builder, [block for block in blocks if not block.at.mp])
    gradients = {name: _gradient(builder, blocks, finest[name], numbers, samples) for name in held}
    return finish(Walk(builder, gradients, None), list(held.values()), model)


class _Block:
    """Copies one finest rank's graph into the builder's. What all blocks work out alike is made once.

    `runs` has the number of a rank's blocks along each axis, and `at` this one's place among them.
    """

    def __init__(self, builder: LocalBuilder, walk: Walk, index: int, runs: Mesh, made: dict[object, fx.Node]) -> None:
        self.builder, self.walk, self.at = builder, walk, runs.coordinate(index)
        self._index, self._runs, self._made = index, runs, made
        self.twins: dict[fx.Node, fx.Node] = {}
        self.results: dict[str, fx.Node] = {}
        for key, specs in walk.builder.stage.incoming.items():
            builder.stage.incoming.setdefault(key, {}).update({self._own(name): x for name, x in specs.items()})

    def _own(self, name: str) -> str:
        return f"{name}/{self._index}"

    def _once(self, target: Any, *args: Any, **options: Any) -> fx.Node:
        if (key := (target, self.builder.site, repr(args))) not in self._made:
            self._made[key] = self.builder.call(target, *args, **options)
        return self._made[key]

    def take_weights(self, views: Mapping[str, fx.Node], finest: Mapping[str, Parameter], numbers: range) -> None:
        for name, (view,) in update.parameter_nodes(self.walk.builder.stage, ops.slot).items():
            self.twins[view] = views[name]
            if isinstance(shard := finest[name].placements.mp, Shard) and self._runs.mp > 1:
                pieces = [piece[1:] for piece in _pieces(shard, numbers) if piece[0] == self.at.mp]
                with self.builder.at(site(view), role=Role.LR):
                    self.twins[view] = self._once(exact.copy_of_block, views[name], shard.dim, pieces)

    def until_each_collective(self) -> Iterator[fx.Node]:
        for node in self.walk.builder.graph.nodes:
            if node.target in ops.COLLECTIVES:
                yield node
            elif node not in self.twins:
                with self.builder.at(site(node)):
                    self.twins[node] = self._read(node) if node.target is ops.read else self._copy(node)

    def _read(self, node: fx.Node) -> fx.Node:
        builder, name, role = self.builder, arguments(node)[0], site(node).role
        if (axis := name.removeprefix("coordinate:")) in BLOCK_AXES:
            first = self._once(aten.mul.Scalar, builder.coordinates[axis], self._runs[axis])
            return self._once(aten.add.Scalar, first, self.at[axis])
        if self._runs.cp > 1 and name == TARGET_COUNT:  # the host's is of the whole rank
            targets = self._field("targets", TensorSpec((1, builder.length // self._finest.cp), torch.int64), role)
            return self._once(exact.count_targets, targets, val=None)
        spec = None if value(node) is None else TensorSpec.of(value(node))
        if spec is not None and name in (*FIELDS, HIDDEN):
            return self._field(name, spec, role)
        return builder.read(self._own(name) if name.startswith(("activation:", "gradient:")) else name, spec, role)

    @property
    def _finest(self) -> Mesh:
        return self.walk.builder.stage.mesh

    def _field(self, name: str, spec: TensorSpec, role: Role) -> fx.Node:
        """This block's part of the sequence."""
        samples, length, *rest = spec.shape
        whole = self.builder.read(name, TensorSpec((samples, length * self._runs.cp, *rest), spec.dtype), role)
        return (
            self._once(exact.copy_of_block, whole, 1, [(self.at.cp * length, length)]) if self._runs.cp > 1 else whole
        )

    def _copy(self, node: fx.Node) -> fx.Node:
        if node.target is ops.write:
            x, name = self.twins[arguments(node)[0]], arguments(node)[1]
            if name.startswith(RESULT):
                return self.results.setdefault(name, x)
            return self.builder.call(ops.write, x, self._own(name))
        key = node.target, site(node), repr(substituted(node, self.twins.__getitem__))
        if key not in self._made:
            role = max((site(self.twins[x]).role for x in node.all_input_nodes), default=Role.SETUP)
            self._made[key] = self.builder.copy(node, self.twins.__getitem__, role=max(role, site(node).role))
            self._made[key].target = _BY_SENDER.get(node.target, node.target)
        return self._made[key]


def _pieces(shard: Shard, numbers: range) -> Iterator[tuple[int, int, int]]:
    """What a rank with these blocks holds, in order: each piece's block among its own, its start and its size."""
    start = 0
    for sizes in shard.each_part:
        for index, number in enumerate(numbers):
            yield index, start, sizes[number]
            start += sizes[number]


def _communicate(builder: LocalBuilder, starts: Mapping[_Block, fx.Node]) -> None:
    """`starts` has one collective, in each block's graph."""
    peers: dict[Coordinate, list[_Block]] = defaultdict(list)
    for block, start in starts.items():
        if (axis := arguments(start)[1]) == EXPERTS:
            args, _ = substituted(start, block.twins.__getitem__)
            block.twins[start.next] = with_experts(builder, start, *args)
        else:
            peers[block.at.on(axis, 0)].append(block)
    for blocks in peers.values():
        given = [block.twins[arguments(starts[block])[0]] for block in blocks]
        for block, result in zip(blocks, along_axis(builder, starts[blocks[0]], given), strict=True):
            block.twins[starts[block].next] = result


def _holds_a_term(block: _Block, placed: Placements, axes: Sequence[str] = BLOCK_AXES) -> bool:
    """Of the blocks that have copies of one term, only the first does."""
    return all(isinstance(placed[axis], Partial) or not block.at[axis] for axis in axes)


def _add_metrics_of_blocks(builder: LocalBuilder, blocks: Sequence[_Block]) -> None:
    for block in blocks:
        for name, term, placed in block.walk.builder.sums:
            if _holds_a_term(block, placed):
                with builder.after(block.twins[term]):
                    builder.sums.append((name, builder.call(exact.rounded_metric, block.twins[term]), placed))


def _hand_out_results(builder: LocalBuilder, along_sequence: Sequence[_Block]) -> None:
    for name in along_sequence[0].results:
        parts = [block.results[name] for block in along_sequence]
        with builder.after(max(parts)):
            builder.call(ops.write, builder.call(aten.cat.default, parts, 1) if len(parts) > 1 else parts[0], name)


def _gradient(
    builder: LocalBuilder, blocks: Sequence[_Block], parameter: Parameter, numbers: range, samples: int
) -> tuple[Placements, list[fx.Node]]:
    """The placements and the terms of a parameter's gradient, in whole units."""
    mesh, finest = builder.stage.mesh, blocks[0].walk.builder.stage.mesh
    placed, first_terms = blocks[0].walk.gradients[parameter.name]
    count = samples * len(first_terms) * len(parameter.stages) * finest.cp
    count *= finest.mp if isinstance(placed.mp, Partial) else 1
    terms = []
    for index in range(len(first_terms)):
        for _, row in itertools.groupby((x for x in blocks if _holds_a_term(x, placed, ["cp"])), lambda x: x.at.cp):
            same = [block.twins[block.walk.gradients[parameter.name][1][index]] for block in row]
            if isinstance(placed.mp, Shard) and len(same) > 1:
                with builder.after(max(same)):
                    pieces = _in_order(builder, same, placed.mp, numbers)
                terms.append(_in_units(builder, pieces, placed.mp.dim, parameter, count))
            else:
                parts = same if isinstance(placed.mp, Partial) else same[:1]
                terms += [_in_units(builder, [part], 0, parameter, count) for part in parts]
    for axis in (axis for axis in BLOCK_AXES if mesh[axis] == 1):
        placed = placed.on(axis, Replicate())
    return placed, terms


def _in_units(builder: LocalBuilder, pieces: list[fx.Node], dim: int, parameter: Parameter, count: int) -> fx.Node:
    if EXPERTS in parameter.placements.shards():
        (term,) = pieces
        return _of_experts_in_units(builder, term, count)
    if site(pieces[0]).routed:
        raise ConfigError(f"passes.exact cannot run: {parameter.name} acts on the rows of several samples at once.")
    with builder.after(max(pieces)):
        return builder.call(exact.in_units, pieces, dim, count)


def _of_experts_in_units(builder: LocalBuilder, term: fx.Node, count: int) -> fx.Node:
    """Only casts and transposes lie between the experts' product and their parameter."""
    source, *rest = arguments(term)
    if term.target is experts.sorted_weight_gradient:
        with builder.after(term):
            return builder.call(exact_experts.gradient_in_units, len(value(term)), count, source, *rest)
    units = _of_experts_in_units(builder, source, count)
    if term.target is ops.cast:
        return units
    with builder.after(units):
        return builder.call(term.target, units, *rest)


def _in_order(builder: LocalBuilder, terms: list[fx.Node], shard: Shard, numbers: range) -> list[fx.Node]:
    """The pieces of the blocks' terms, as they lie in the rank's shard."""
    if len(shard.each_part) == 1:
        return terms
    pieces, taken = [], [0] * len(terms)
    for index, _, size in _pieces(shard, numbers):
        pieces.append(builder.call(aten.narrow.default, terms[index], shard.dim, taken[index], size))
        taken[index] += size
    return pieces


def count_gradients_back(stage: StageGraph) -> None:
    """The norm and the update get plain gradients, once the passes have settled how their sums travel."""
    builder = Builder(stage.graph)
    weights, gradients = arguments(update.only_node(stage, ops.update))[:2]
    with builder.before(update.only_node(stage, ops.square_sum)):
        plain = [
            x and builder.call(exact.from_units, x, each.dtype)
            for x, each in zip(gradients, stage.buckets, strict=True)
        ]
    update.set_update_operands(stage, weights, plain)
