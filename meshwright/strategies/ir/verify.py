"""Checks that a rewrite left a graph well formed."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Role, freeze, infer, operands, placements, site, thaw, value
from meshwright.strategies.ir.mesh import AXES, Partial
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.torch_private import aten, mutates, unsafe_view

_NEEDS_STRIDES = {aten.view.default, unsafe_view, aten.as_strided.default}


class MalformedGraphError(Exception):
    pass


def verify(target: ModelGraph | StageGraph) -> None:
    seen: set[fx.Node] = set()
    for node in target.graph.nodes:
        if node.op == "output":
            continue
        for fault in _node_faults(node, seen):
            raise MalformedGraphError(f"node {node.name} {fault}")
        for fault in _placed_faults(node, target) if isinstance(target, ModelGraph) else _joint_faults(node):
            raise MalformedGraphError(f"node {node.name} {fault}")
        seen.add(node)


def _node_faults(node: fx.Node, seen: set[fx.Node]) -> Iterator[str]:
    if "val" not in node.meta or "site" not in node.meta:
        yield "has no value or site: add nodes with a Builder"
    for source in node.all_input_nodes:
        if source not in seen:
            yield f"uses {source.name} before it is made"
    if mutates(node.target):
        yield "writes to its input, but graphs are functional"
    if node.target in _NEEDS_STRIDES:
        yield "depends on strides: use aten.reshape"
    if node.op == "call_function" and node.target not in (ops.read, ops.directions, ops.map_matrices):
        try:
            actual = infer(node.target, node.args, node.kwargs)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            yield f"cannot run on its inputs: {error}"
        else:
            if actual is not value(node) and freeze(actual) != freeze(value(node)):
                yield f"yields {thaw(freeze(actual), str)}, but is recorded as {thaw(freeze(node), str)}"


def _placed_faults(node: fx.Node, model: ModelGraph) -> Iterator[str]:
    if "placements" not in node.meta:
        yield "has no placements: pass placed= to Builder.call"
    placed, x = placements(node), value(node)
    counts_agree = all(len(shard.sizes) == model.mesh[axis] for axis, shard in placed.shards().items())
    if isinstance(x, torch.Tensor) and not (counts_agree and placed.fit(x.shape)):
        yield f"of shape {tuple(x.shape)} cannot be {placed}"
    for user in node.users if placed.is_partial else ():
        if user.op != "output" and user.target not in _TAKES_PARTIAL:
            axis = next(axis for axis in AXES if placed[axis] == Partial())
            yield f"is a partial sum on {axis}, which {user.name} cannot take"


_TAKES_PARTIAL = {ops.reshard, ops.linear, ops.joined_linear, ops.cast, ops.scale_loss, operator.getitem}


def _joint_faults(node: fx.Node) -> Iterator[str]:
    here = site(node)
    if node.target in ops.COLLECTIVES and [user.target for user in node.users] != [ops.wait]:
        yield "starts a collective that needs exactly one wait"
    if node.target is ops.wait and operands(node)[0].target not in ops.COLLECTIVES:
        yield "waits for something that is no collective"
    if node.target is ops.collect:  # the one place where micro-batches and chunks meet
        return
    for source in node.all_input_nodes:
        there = site(source)
        if there.role > here.role:
            yield f"runs in {here.role.name}, before its input {source.name} in {there.role.name}"
        if there.last_only and not (here.last_only or here.role is Role.OPTIMIZER):
            yield f"runs for every micro-batch, but its input {source.name} only for the last"
        same_task = here.role.per_micro_batch and here.chunk == there.chunk
        if there.role.per_micro_batch and not there.last_only and not same_task:
            yield f"uses {source.name} outside that value's chunk and micro-batch"
