"""How each op of the placed graph runs on one rank, forward and backward: by its record, or else by autograd."""

from typing import Any

from torch import fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.capture.faults import refusal
from meshwright.strategies.differentiate.autograd import NoDerivativeError, call_with_autograd
from meshwright.strategies.differentiate.local import LocalBuilder, Lowered, pair_terms
from meshwright.strategies.ir.definitions import definition
from meshwright.strategies.ir.graph import (
    arguments,
    named,
    op_name,
    operands,
    placements,
    shape_of,
    site,
    substituted,
    value,
)
from meshwright.strategies.kernels import routing, shards
from meshwright.strategies.place.cuts import cut_of
from meshwright.strategies.place.signatures import reduced_dims
from meshwright.strategies.torch_private import aten


def lower(builder: LocalBuilder, node: fx.Node) -> Lowered:
    """Emits a node's local forward. Returns its local value, and what emits its backward."""
    return (definition(node.target).lower or lower_by_autograd)(builder, node)


def lower_by_autograd(builder: LocalBuilder, node: fx.Node) -> Lowered:
    target, args, kwargs = _local_call(builder, node)
    wanted = [builder.needs_gradient(x) for x in operands(node)]
    if not (builder.needs_gradient(node) and any(wanted)):
        result = builder.call(target, *args, **kwargs)
        return builder.unpack(result) if isinstance(value(result), list) else result, None
    try:
        result, pullback = call_with_autograd(builder, target, args, kwargs, wanted)
    except NoDerivativeError as error:
        raise refusal(node, f"{op_name(node.target)} {error}") from error
    return result, lambda seed: pair_terms(operands(node), pullback(seed))


def _local_call(builder: LocalBuilder, node: fx.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The op on a rank's shards, with the sizes that it names made local."""
    args, kwargs = substituted(node, builder.local.__getitem__)
    if node.target in (aten.reshape.default, aten.expand.default):
        return node.target, (args[0], list(builder.local_spec(node).shape)), kwargs
    if node.target in (aten.mean.default, aten.mean.dim) and placements(node).is_partial:
        x = value(operands(node)[0])
        dims, count = list(reduced_dims(node)), x.numel() // value(node).numel()
        return shards.share_of_mean, (args[0], dims, value(node).dim() == x.dim(), value(node).dtype, count), {}
    if (cut := cut_of(node)) and (shard := cut.shard_in(placements(operands(node)[0]))):
        own = shard.ranges(builder.stage.at.mp)
        bounds = [
            [sum(len(each) for each in own if each.stop <= end) for end in (piece.start, piece.stop)]
            for piece in cut.pieces
        ]
        if node.target is aten.slice.Tensor:
            return node.target, (args[0], cut.dim, *bounds[0]), {}
        sizes = [stop - start for start, stop in bounds]
        return aten.split_with_sizes.default, (args[0], sizes, cut.dim - value(args[0]).dim()), {}
    return node.target, args, kwargs


def free_row_counts(graph: fx.Graph) -> None:
    """An op on routed rows must not name their count."""
    for node in (node for node in graph.nodes if site(node).routed and site(node).role.per_micro_batch):
        if node.target is aten.slice_backward.default:
            node.target = routing.slice_gradient
        elif named(node).keys() & {"size", "shape", "input_sizes"} and shape_of(node):
            if (
                node.target not in (aten.reshape.default, aten.expand.default)
                or shape_of(arguments(node)[0])[:1] != shape_of(node)[:1]
            ):
                raise ConfigError(
                    f"parallel.ep cannot run the {op_name(node.target)} of {site(node).module}. Set parallel.ep=1."
                )
            node.update_arg(1, [-1, *shape_of(node)[1:]])
