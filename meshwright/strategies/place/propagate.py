"""Carries placements from the inputs through every op, and makes each mismatch an explicit reshard."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, op_name, operands, placements, site, substituted, value
from meshwright.strategies.ir.mesh import AXES, Partial, Placement, Placements, Replicate, Shard
from meshwright.strategies.ir.model_graph import ModelGraph, Source
from meshwright.strategies.place.signatures import Dims, Signature, signature_of

_WEIGHTS_STAY = 10**9  # moving an activation is always cheaper than undoing a rule


class Choice(NamedTuple):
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
    model.replicated_ops.clear()

    def reshard(x: fx.Node, want: Placements) -> fx.Node:
        if placements(x) != want and (x, want) not in resharded:
            resharded[x, want] = builder.call(ops.reshard, x, placed=want)
            sources[resharded[x, want]] = sources[x]
        return resharded.get((x, want), x)

    for node in [node for node in graph.nodes if node.op == "call_function"]:
        inputs = operands(node)
        if node.target in (operator.getitem, ops.fetch, *ops.GRADIENT_MARKS):
            node.meta["placements"] = placements(inputs[0])
            continue
        signature = signature_of(node)
        if signature is None and any(placements(x).shards() for x in inputs):
            model.replicated_ops[site(node).module] = op_name(node.target)
        dp = min(_choices(signature, inputs, "dp"), key=lambda choice: _cost(choice, inputs, "dp", sources))
        apart = (choice for choice in _choices(signature, inputs, "mp") if not _share_a_dim(dp, choice))
        mp = min(apart, key=lambda choice: _cost(choice, inputs, "mp", sources))
        with builder.before(node):
            placed = [reshard(x, Placements(*want)) for x, *want in zip(inputs, dp.inputs, mp.inputs, strict=True)]
        _set_operands(node, placed)
        node.meta["placements"] = result = Placements(dp.output, mp.output)
        if node.target not in ops.LOSSES and Partial() in (result.dp, result.mp):
            for axis in AXES:
                if isinstance(result[axis], Partial):
                    result = result.on(axis, reduce_to(node) if axis == "mp" else Replicate())
            users = list(node.users)
            with builder.after(node):
                reduced = reshard(node, result)
            for user in users:
                user.replace_input_with(node, reduced)


def _set_operands(node: fx.Node, inputs: Sequence[fx.Node]) -> None:
    remaining = iter(inputs)
    node.args, node.kwargs = substituted(node, lambda _: next(remaining))


def _choices(signature: Signature | None, inputs: Sequence[fx.Node], axis: str) -> Iterator[Choice]:
    """Keeping each input's split, where the op allows that, and lastly running replicated."""
    for x, dims in zip(inputs, signature.inputs if signature else (), strict=False):
        shard = placements(x)[axis]
        dim = dims[shard.dim] if isinstance(shard, Shard) else None
        if signature is None or dim is None or not isinstance(shard, Shard):
            continue
        if any(size % dim.unit for size in shard.sizes):
            continue
        steps = tuple(size // dim.unit for size in shard.sizes)
        wanted = [_split(other, dim.label, steps) for other in signature.inputs]
        output = _split(signature.output, dim.label, steps)
        if isinstance(output, Replicate) and dim.label != signature.combines:
            output = Partial()
            wanted = [Partial() if index == signature.added_once else want for index, want in enumerate(wanted)]
        yield Choice(tuple(wanted), output)
    yield Choice((Replicate(),) * len(inputs), Replicate())


def _split(dims: Dims, label: int | str, steps: Sequence[int]) -> Placement:
    for index, dim in enumerate(dims):
        if dim is not None and dim.label == label:
            return Shard(index, tuple(step * dim.unit for step in steps))
    return Replicate()


def _cost(choice: Choice, inputs: Sequence[fx.Node], axis: str, sources: dict[fx.Node, Source]) -> int:
    """The elements that must be gathered first."""
    return sum(
        value(x).numel() * (_WEIGHTS_STAY if sources[x] is Source.WEIGHTS else 1)
        for x, want in zip(inputs, choice.inputs, strict=True)
        if isinstance(placements(x)[axis], Shard) and placements(x)[axis] != want
    )


def _share_a_dim(dp: Choice, mp: Choice) -> bool:
    pairs = zip((*dp.inputs, dp.output), (*mp.inputs, mp.output), strict=True)
    return any(isinstance(a, Shard) and isinstance(b, Shard) and a.dim == b.dim for a, b in pairs)
