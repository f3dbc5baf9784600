"""Walks a stage's chunks forward and then backward, deciding each gradient's placement per use and per axis."""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import fx

from meshwright.strategies.differentiate import update
from meshwright.strategies.differentiate.decoding import hold_coded
from meshwright.strategies.differentiate.local import SCALAR, LocalBuilder, Pullback, Term
from meshwright.strategies.differentiate.rules import free_row_counts, lower
from meshwright.strategies.differentiate.shortcuts import take_shortcuts
from meshwright.strategies.differentiate.stretches import Period, alike_periods
from meshwright.strategies.differentiate.unrolling import IrregularError, Stretch
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Role, Site, ancestors, arguments, operands, placements, prune, site, value
from meshwright.strategies.ir.mesh import (
    AXES,
    EXPERTS,
    Coordinate,
    Mesh,
    Partial,
    Placements,
    Replicate,
    Shard,
    splits_batch,
)
from meshwright.strategies.ir.model_graph import Chunk, ModelGraph, Source, summand_of
from meshwright.strategies.ir.stage_graph import Gpu, Parameter, StageGraph
from meshwright.strategies.ir.variables import VARIABLE
from meshwright.strategies.ir.views import cancel_views
from meshwright.strategies.torch_private import aten


class Walk(NamedTuple):
    """A joint graph that lacks its update. `gradients` has each parameter's terms, and their placements."""

    builder: LocalBuilder
    gradients: dict[str, tuple[Placements, list[fx.Node]]]
    loss_scale: fx.Node | None


def differentiate(
    model: ModelGraph, chunks: Sequence[Chunk], parameters: dict[str, Parameter], at: Coordinate, gpu: Gpu | None
) -> StageGraph:
    """The joint graph of a stage's chunks, for the ranks whose shards are shaped like those at this coordinate."""
    walk = walk_chunks(model, chunks, parameters, at, gpu)
    return finish(walk, [parameters[name] for name in walk.gradients], model)


def new_builder(model: ModelGraph, mesh: Mesh, at: Coordinate, gpu: Gpu | None) -> LocalBuilder:
    builder = LocalBuilder(StageGraph(fx.Graph(), mesh, at, "cuda" if gpu else "cpu", model.layers, gpu), model)
    builder.read_coordinates()
    return builder


def finish(walk: Walk, parameters: Sequence[Parameter], model: ModelGraph) -> StageGraph:
    hold_coded(walk.builder, parameters)
    update.emit_update(walk.builder, parameters, walk.gradients, model, walk.loss_scale)
    for tidy in (cancel_views, take_shortcuts, prune, free_row_counts):
        tidy(walk.builder.graph)
    return walk.builder.stage


def walk_chunks(
    model: ModelGraph, chunks: Sequence[Chunk], parameters: Mapping[str, Parameter], at: Coordinate, gpu: Gpu | None
) -> Walk:
    builder = new_builder(model, model.mesh, at, gpu)
    try:
        return _walk(builder, model, {chunk: alike_periods(builder, chunk.nodes) for chunk in chunks}, parameters)
    except IrregularError:
        return _walk(new_builder(model, model.mesh, at, gpu), model, {chunk: [] for chunk in chunks}, parameters)


def _walk(
    builder: LocalBuilder, model: ModelGraph, chunks: Mapping[Chunk, list[Period]], parameters: Mapping[str, Parameter]
) -> Walk:
    """Each chunk comes with the stretch of it that may be skipped."""
    at, gpu = builder.stage.at, builder.stage.gpu
    views = {
        name: update.view_parameter(builder, parameter)
        for name, parameter in parameters.items()
        if at.pp in parameter.stages
    }
    loss_scale = update.read_loss_scale(builder, model.loss)
    walks = [_ChunkWalk(builder, chunk, views, periods) for chunk, periods in chunks.items()]
    for walk in walks:
        walk.forward()
    terms: dict[str, list[Term]] = defaultdict(list)
    for walk in reversed(walks):
        for name, found in walk.backward(loss_scale).items():
            terms[name] += found
    gradients = {}
    for name in views:
        placed = _gradient_placements(parameters[name].placements, terms[name], may_stay_partial=True)
        together = [axis for axis in model.mesh.split_axes if splits_batch(axis) or EXPERTS in placed.shards()]
        if any(placed[axis] == Partial() for axis in together):  # one reduction spans them all
            placed = functools.reduce(lambda so_far, axis: so_far.on(axis, Partial()), together, placed)
        if gpu is not None and not gpu.deterministic and parameters[name].trainable:
            # A GPU's kernels may round differently on each rank, so every copy takes the first rank's gradient.
            for axis in set(parameters[name].copy_axes()) & set(model.mesh.split_axes):
                placed = placed.on(axis, Partial())
        gradients[name] = (placed, [_reshard_in_place(builder, term, placed) for term in terms[name]])
    return Walk(builder, gradients, loss_scale)


class _ChunkWalk:
    def __init__(self, builder: LocalBuilder, chunk: Chunk, views: dict[str, fx.Node], periods: list[Period]) -> None:
        self.builder, self.chunk, self.views = builder, chunk, views
        self.local: dict[fx.Node, fx.Node] = {}
        self.pullbacks: dict[fx.Node, Pullback | None] = {}
        self.terms: dict[fx.Node, list[Term]] = defaultdict(list)
        self.stretch = Stretch(builder, periods, self.local, self.terms)

    def forward(self) -> None:
        builder = self.builder
        builder.local = self.local
        self.local.update(self._receive("activation", self.chunk.received, Role.FORWARD))
        for node in self.stretch.forward(node for node in self.chunk.nodes if node not in builder.in_backward):
            # Work on weights alone rises to once a step, and work on constants to once a run.
            role = Role.LR if Source.WEIGHTS in builder.sources[node] else Role.SETUP
            with builder.at(site(node), chunk=self.chunk.index, role=role):
                if node.op == "placeholder":
                    self.local[node] = self._input(node)
                elif node.target is ops.fetch:
                    if not arguments(node)[2]:
                        self._fetch(node, self.local[operands(node)[0]], Role.FORWARD)
                elif node.target is not ops.scale_loss:
                    self.local[node], self.pullbacks[node] = lower(builder, node)
                    if isinstance(self.local[node], fx.Node):
                        self.local[node].meta.setdefault("placements", placements(node))
        with builder.at(Site(chunk=self.chunk.index, role=Role.FORWARD)):
            for node in self.chunk.sent:
                builder.call(ops.write, self.local[node], f"send:activation:{node.name}")

    def backward(self, loss_scale: fx.Node | None) -> dict[str, list[Term]]:
        """Emits the chunk's backward, and returns its terms of the parameters' gradients."""
        builder = self.builder
        builder.local = self.local
        for node, gradient in self._receive(
            "gradient", [*filter(builder.needs_gradient, self.chunk.sent)], Role.BACKWARD
        ).items():
            self.terms[node].append(Term(gradient, _dual(placements(node))))
        for node in self.stretch.backward(reversed(self.pullbacks)):
            role = Role.BACKWARD if builder.sources[node] is Source.ACTIVATION else Role.WEIGHT
            with builder.at(site(node), chunk=self.chunk.index, role=role):
                self._fetch_gradient(node)
                self._pull_back(node, loss_scale)
        for node in filter(builder.needs_gradient, self.chunk.received):
            with builder.at(site(node), chunk=self.chunk.index, role=Role.BACKWARD):
                gradient = self._total(node, _dual(placements(node)))
                builder.call(ops.write, gradient, f"send:gradient:{node.name}")
        return {node.meta["parameter"]: terms for node, terms in self.terms.items() if "parameter" in node.meta}

    def _input(self, node: fx.Node) -> fx.Node:
        if "parameter" in node.meta:
            return self.views[node.meta["parameter"]]
        if "batch" in node.meta:
            return self.builder.read(node.meta["batch"], self.builder.local_spec(node), Role.FORWARD)
        kind = VARIABLE if node.meta["constant"] in self.builder.variables else "constant:"
        return self.builder.read(kind + node.meta["constant"], self.builder.local_spec(node), Role.SETUP)

    def _receive(self, direction: str, nodes: Sequence[fx.Node], role: Role) -> dict[fx.Node, fx.Node]:
        specs = {node.name: self.builder.local_spec(node) for node in nodes}
        self.builder.stage.incoming[direction, self.chunk.index] = specs
        with self.builder.at(chunk=self.chunk.index):
            return {node: self.builder.read(f"{direction}:{node.name}", specs[node.name], role) for node in nodes}

    def _pull_back(self, node: fx.Node, loss_scale: fx.Node | None) -> None:
        builder, pullback = self.builder, self.pullbacks[node]
        if node.target in (ops.reshard, ops.cast):
            # The same value in another form: its terms are summed and resharded once, at the source.
            if builder.needs_gradient(operands(node)[0]):
                self.terms[operands(node)[0]] += self.terms.pop(node, [])
            return
        if node.target is ops.custom_backward:
            self.local[operands(node)[1]] = self._total(node, placements(node))
        elif node.target is ops.outgoing_gradient:
            self._run_custom_backward(*operands(node))
        if pullback is None:
            return
        placed = _dual(placements(node))
        seed: fx.Node | list[fx.Node | None]
        if node.target in ops.LOSSES:
            seed = builder.read(f"per:{summand_of(node).divisor}", SCALAR, Role.LR)
            seed = seed if loss_scale is None else builder.call(aten.mul.Tensor, seed, loss_scale)
        elif isinstance(value(node), list):
            parts = {arguments(user)[1]: user for user in node.users if user.target is operator.getitem}
            seed = [
                self._total(parts[index], _dual(placements(parts[index]))) if index in parts else None
                for index in range(len(value(node)))
            ]
        elif self.terms[node]:
            # Off the activations' path, a partial gradient flows on, to be reduced once a step with its parameter's.
            off_path = builder.sources[node] is not Source.ACTIVATION and not _is_split(node, *AXES)
            placed = _gradient_placements(placements(node), self.terms[node], may_stay_partial=off_path)
            seed = self._total(node, placed)
        else:
            return
        for x, term in pullback(seed):
            if builder.needs_gradient(x):
                self.terms[x].append(Term(term, _term_placements(node, x, placed)))
                term.meta.setdefault("placements", self.terms[x][-1].placements)

    def _run_custom_backward(self, x: fx.Node, gradient: fx.Node) -> None:
        """The model's own backward gets whole gradients, so it need not be linear in them."""
        builder = self.builder
        for node in sorted(ancestors([gradient], within=builder.in_backward.__contains__) - self.local.keys()):
            if node.target is ops.incoming_gradient:  # of a result that nothing uses
                self.local[node] = builder.call(aten.zeros_like.default, self.local[operands(node)[0]])
            else:
                self.local[node], _ = lower(builder, node)
        term = builder.call(aten.alias.default, self.local[gradient])  # in backward, wherever the value was made
        self.terms[x].append(Term(term, placements(gradient)))

    def _total(self, node: fx.Node, want: Placements) -> fx.Node:
        """Terms of one placement are summed before they are resharded, so one collective serves them all."""
        builder, spec = self.builder, self.builder.local_spec(node)
        if not self.terms[node]:
            return builder.call(aten.zeros_like.default, self.local[node])
        by_placements: dict[Placements, list[fx.Node]] = defaultdict(list)
        for term in self.terms[node]:
            by_placements[term.placements].append(term.local)
        sums = [builder.reshard(builder.add(terms), have, want) for have, terms in by_placements.items()]
        return builder.add([builder.cast(total, spec.dtype) for total in sums])

    def _fetch_gradient(self, node: fx.Node) -> None:
        for user in node.users:
            if user.target is ops.fetch and arguments(user)[2] and user in self.chunk.nodes:
                self._fetch(user, self._total(node, placements(node)), Role.BACKWARD)

    def _fetch(self, fetch: fx.Node, local: fx.Node, role: Role) -> None:
        with self.builder.at(role=role):
            self.builder.call(ops.write, local, f"fetch:{arguments(fetch)[1]}")


def _is_split(node: fx.Node, *axes: str) -> bool:
    """Whether the ranks of one of these axes do different parts of the op."""
    return any(placements(x)[axis] != Replicate() for x in (node, *node.all_input_nodes) for axis in axes)


@functools.lru_cache(maxsize=1024)
def _dual(placed: Placements) -> Placements:
    """Every term of a partial sum gets the whole gradient."""
    return Placements(**placed.shards())


def _term_placements(node: fx.Node, x: fx.Node, seed: Placements) -> Placements:
    result = _dual(placements(x))
    for axis in AXES:
        if isinstance(placements(x)[axis], Replicate):
            result = result.on(axis, Partial() if _is_split(node, axis) else seed[axis])
    return result


def _gradient_placements(placed: Placements, terms: Sequence[Term], may_stay_partial: bool) -> Placements:
    result = _dual(placed)
    for axis in AXES:
        partial = any(isinstance(term.placements[axis], Partial) for term in terms)
        if may_stay_partial and partial and not isinstance(placed[axis], Shard):
            result = result.on(axis, Partial())
    return result


def _reshard_in_place(builder: LocalBuilder, term: Term, want: Placements) -> fx.Node:
    with builder.after(term.local):
        return builder.reshard(term.local, term.placements, want)
