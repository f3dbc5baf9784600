"""Carries placements from the inputs through every op, and makes each mismatch an explicit reshard."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import Dims, Signature
from meshwright.strategies.ir.graph import (
    Builder,
    arguments,
    freeze,
    op_name,
    operands,
    placements,
    shape_of,
    site,
    substituted,
    value,
)
from meshwright.strategies.ir.mesh import (
    AXES,
    EXPERTS,
    Coordinate,
    Mesh,
    Partial,
    Placement,
    Placements,
    Replicate,
    Shard,
)
from meshwright.strategies.ir.model_graph import ModelGraph, Source
from meshwright.strategies.place.cuts import cut_of, join_of, piece_placements, reshaped
from meshwright.strategies.place.signatures import signature_of
from meshwright.strategies.torch_private import aten

_WEIGHTS_STAY = 10**9  # moving an activation is always cheaper than undoing a rule


class AxisChoice(NamedTuple):
    """One way to run an op on one axis."""

    inputs: tuple[Placement, ...]
    output: Placement


def propagate(model: ModelGraph, reduce_to: Callable[[fx.Node], Placement] = lambda _: Replicate()) -> None:
    """Places every node afresh. A partial sum is reduced at once; on mp, to the placement that `reduce_to` gives."""
    graph, builder = model.graph, Builder(model.graph)
    for node in graph.find_nodes(op="call_function", target=ops.reshard):
        node.replace_all_uses_with(operands(node)[0])
        graph.erase_node(node)
    sources = model.sources()
    resharded: dict[tuple[fx.Node, Placements], fx.Node] = {}
    decided: dict[Hashable, tuple[tuple[list[Placements], Placements], bool]] = {}
    model.replicated_ops.clear()

    def reshard(x: fx.Node, want: Placements) -> fx.Node:
        if placements(x) != want and (x, want) not in resharded:
            resharded[x, want] = builder.call(ops.reshard, x, placed=want)
            sources[resharded[x, want]] = sources[x]
        return resharded.get((x, want), x)

    def cheapest(node: fx.Node, inputs: Sequence[fx.Node]) -> tuple[list[Placements], Placements]:
        """Layers repeat their calls, so each distinct one is decided once."""
        key = node.target, freeze((node.args, node.kwargs)), *((placements(x), sources[x]) for x in inputs)
        if key not in decided:
            signature = signature_of(node)
            is_gathered = signature is None and any(placements(x).shards() for x in inputs)
            decided[key] = _cheapest(node, signature, sources, model.mesh.split_axes), is_gathered
        choice, is_gathered = decided[key]
        if is_gathered:
            model.replicated_ops[site(node).module] = op_name(node.target)
        return choice

    for node in [node for node in graph.nodes if node.op == "call_function"]:
        inputs = operands(node)
        if node.target is operator.getitem:
            node.meta["placements"] = piece_placements(inputs[0], arguments(node)[1], placements(inputs[0]))
            continue
        if node.target in (ops.fetch, *ops.GRADIENT_MARKS):
            node.meta["placements"] = placements(inputs[0])
            continue
        if site(node).routed:
            wanted, result = _on_routed_rows(node, model.mesh)
        elif inputs and EXPERTS in placements(inputs[0]).shards():  # a view of experts' weights
            wanted, result = [placements(inputs[0])], placements(inputs[0])
        else:
            wanted, result = cheapest(node, inputs)
        if any(placements(x) != want for x, want in zip(inputs, wanted, strict=True)):
            with builder.before(node, routed=False):
                _set_operands(node, list(map(reshard, inputs, wanted)))
        node.meta["placements"] = result
        if node.target not in ops.LOSSES and node.users and result.is_partial:
            for axis in (axis for axis in AXES if isinstance(result[axis], Partial)):
                scattered = result.on(axis, reduce_to(node) if axis == "mp" else Replicate())
                result = scattered if scattered.fit(shape_of(node)) else result.on(axis, Replicate())
            users = list(node.users)
            with builder.after(node, routed=False):
                reduced = reshard(node, result)
            for user in users:
                user.replace_input_with(node, reduced)


def _on_routed_rows(node: fx.Node, mesh: Mesh) -> tuple[list[Placements], Placements]:
    """Every rank has rows of its own. Ranks with copies of the same tokens each send a share, and get that one back."""
    inputs = operands(node)
    rows, length = Placements(), shape_of(inputs[0] if node.target is ops.combine else node)[0]
    for axis in mesh.split_axes:
        rows, length = rows.on(axis, Shard.balanced(0, length, mesh[axis])), length // mesh[axis]
    if node.target not in (ops.dispatch, ops.routed_choices, ops.routed_experts, ops.combine):
        return [rows if site(x).routed else Placements() for x in inputs], rows
    choices = inputs[node.target is not ops.routed_choices]
    tokens = Placements(**{axis: shard for axis, shard in placements(choices).shards().items() if shard.dim == 0})
    if node.target is ops.combine:
        return [rows, tokens], Placements(**dict.fromkeys(mesh.split_axes, Partial()) | tokens.shards())
    return [rows, tokens, placements(inputs[2])] if node.target is ops.routed_experts else [tokens] * len(inputs), rows


def _cheapest(
    node: fx.Node, signature: Signature | None, sources: dict[fx.Node, Source], axes: Sequence[str]
) -> tuple[list[Placements], Placements]:
    """The placements of the inputs and of the result. Each axis in turn chooses among what the earlier ones leave."""
    inputs = operands(node)
    placed = [Placements()] * (len(inputs) + 1)
    for axis in axes:
        choices = [
            *_keeping_a_split(signature, inputs, axis),
            *(() if axis == "dp" else _keeping_parts(node, placed, axis)),
        ]
        choices.append(AxisChoice((Replicate(),) * len(inputs), Replicate()))
        for choice in sorted(choices, key=lambda each: _cost(each, inputs, axis, sources)):
            tried = [each.on(axis, new) for each, new in zip(placed, (*choice.inputs, choice.output), strict=True)]
            if all(not each.shards() or each.fit(shape_of(x)) for each, x in zip(tried, (*inputs, node), strict=True)):
                placed = tried
                break
    return placed[:-1], placed[-1]


def _set_operands(node: fx.Node, inputs: Sequence[fx.Node]) -> None:
    remaining = iter(inputs)
    node.args, node.kwargs = substituted(node, lambda _: next(remaining))


def _keeping_a_split(signature: Signature | None, inputs: Sequence[fx.Node], axis: str) -> Iterator[AxisChoice]:
    """Each input's, where the op allows that."""
    for x, dims in zip(inputs, signature.inputs if signature else (), strict=False):
        shard = placements(x)[axis]
        if signature is None or not isinstance(shard, Shard) or (dim := dims[shard.dim]) is None:
            continue
        if (steps := shard.scaled(0, 1, dim.unit)) is None or (shard.parts and signature.in_one_range):
            continue
        if dim.label == signature.only_for_cp and (axis != "cp" or shard.parts):
            continue
        wanted = [_split(other, dim.label, steps) for other in signature.inputs]
        output = _split(signature.output, dim.label, steps)
        if isinstance(output, Replicate) and dim.label != signature.combines:
            output = Partial()
            wanted = [Partial() if index == signature.added_once else want for index, want in enumerate(wanted)]
        yield AxisChoice(tuple(wanted), output)


def _keeping_parts(node: fx.Node, earlier: Sequence[Placements], axis: str) -> Iterator[AxisChoice]:
    """What no signature can say. `earlier` has the input's and the result's placements on the axes before."""
    x = next(iter(operands(node)), None)
    if x is None or not isinstance(shard := placements(x)[axis], Shard):
        return
    if node.target is aten.reshape.default:
        before, after = (
            placed.local_shape(shape_of(y), Coordinate()) for placed, y in zip(earlier, (x, node), strict=True)
        )
        if before[shard.dim] == sum(shard.sizes):
            yield from (AxisChoice((shard,), result) for result in reshaped(shard, before, after))
    elif axis == "mp" and (cut := cut_of(node)) and cut.dim == shard.dim:
        first, *others = (shard.within(piece) for piece in cut.pieces)
        if first and all(others):
            yield AxisChoice((shard,), first)
    elif axis == "mp" and (join := join_of(node)) and join.dim == shard.dim:
        joined = [each for y in operands(node) if (each := join.shard_in(placements(y)))]
        if len(joined) == len(join.pieces):
            yield AxisChoice(tuple(joined), Shard.of_parts(join.dim, [x for each in joined for x in each.each_part]))


def _split(dims: Dims, label: int | str, steps: Shard) -> Placement:
    found = (steps.scaled(index, dim.unit, 1) for index, dim in enumerate(dims) if dim and dim.label == label)
    return next(found, None) or Replicate()


def _cost(choice: AxisChoice, inputs: Sequence[fx.Node], axis: str, sources: dict[fx.Node, Source]) -> int:
    """The elements that must be gathered first."""
    return sum(
        value(x).numel() * (_WEIGHTS_STAY if sources[x] is Source.WEIGHTS else 1)
        for x, want in zip(inputs, choice.inputs, strict=True)
        if isinstance(placements(x)[axis], Shard) and placements(x)[axis] != want
    )
