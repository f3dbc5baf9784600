"""Turns a chunk of the placed graph into one rank's forward, for autograd to differentiate at run time.

Each collective's backward is its transpose. So a replicated value has a partial gradient on both axes: DeepSpeed
sums a parameter's over dp, and each block sums those of its replicated parameters over mp.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from meshwright.strategies.deepspeed import kernels
from meshwright.strategies.deepspeed.lowering import Block, Forward
from meshwright.strategies.deepspeed.own_backward import lower_own_backward
from meshwright.strategies.differentiate.attention import local_operands
from meshwright.strategies.differentiate.local import SCALAR, LocalBuilder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Role, arguments, operands, placements, site, substituted, value
from meshwright.strategies.ir.mesh import AXES, Replicate, Shard
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import attention, dropout, shards
from meshwright.strategies.partition.codegen import SourceWriter
from meshwright.strategies.split import Chunk
from meshwright.strategies.torch_private import aten


def lower_forward(model: ModelGraph, chunk: Chunk, mp: int, device: str, recomputed: Mapping[int, str]) -> Forward:
    """For the ranks whose shards are shaped like those at coordinate `mp`. `recomputed` gives layers their modes."""
    stage = StageGraph(fx.Graph(), model.mesh, chunk.index, mp, device, model.layers)
    builder = LocalBuilder(stage, model)
    builder.read_coordinates()
    for node in chunk.received:
        builder.local[node] = builder.read(f"activation:{node.name}", builder.local_spec(node), Role.FORWARD)
    received = [builder.local[node] for node in chunk.received]
    calls = [node for node in chunk.nodes if node.op == "call_function" and node.target is not ops.scale_loss]
    layers = itertools.accumulate((site(node).layer for node in calls), max)
    emitted = {}
    for layer, group in itertools.groupby(zip(layers, calls, strict=True), operator.itemgetter(0)):
        before = len(stage.graph.nodes)
        weights = _emit_block(builder, [node for _, node in group])
        emitted[layer] = weights, list(stage.graph.nodes)[before:]
    sent = [builder.local[node] for node in chunk.sent or [node for node in calls if node.target in ops.LOSSES]]

    writer, blocks = SourceWriter(), []
    sources = [writer.setup([node for node in stage.graph.nodes if site(node).role is Role.SETUP])]
    for layer, (weights, nodes) in emitted.items():
        name = "before_layers" if layer < 0 else "after_layers" if layer == len(model.layers) else f"layer_{layer}"
        if body := [node for node in nodes if site(node).role is not Role.SETUP and node.target is not ops.read]:
            source, takes, gives = _write_block(writer, name, body, list(weights.values()), received, sent)
            sources.append(source)
            blocks.append(Block(name, tuple(weights), takes, gives, recomputed.get(layer)))
    specs = {builder.local[node].name: builder.local_spec(node) for node in chunk.received}
    return Forward("\n\n".join(sources), writer.kernels, tuple(blocks), specs, tuple(node.name for node in sent))


def _emit_block(builder: LocalBuilder, nodes: Sequence[fx.Node]) -> dict[str, fx.Node]:
    """Returns the block's own reads of its parameters, by name."""
    weights, replicated = {}, []
    for x in dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x.op == "placeholder"):
        spec = builder.local_spec(x)
        if "parameter" in x.meta:
            with builder.at(role=Role.FORWARD):
                builder.local[x] = builder.call(ops.read, x.meta["parameter"], val=spec.empty())
            weights[x.meta["parameter"]] = builder.local[x]
            replicated += [x] * (builder.stage.mesh.mp > 1 and placements(x).mp == Replicate())
        elif "batch" in x.meta:
            builder.local[x] = builder.read(x.meta["batch"], spec, Role.FORWARD)
        else:
            builder.local[x] = builder.read(f"constant:{x.meta['constant']}", spec, Role.SETUP)
    if replicated:
        own = [builder.local[x] for x in replicated]
        summed = builder.call(kernels.sum_gradients, _comm(builder), own, val=[value(x) for x in own])
        builder.local.update(zip(replicated, builder.unpack(summed), strict=True))
    for node in (node for node in nodes if node not in builder.in_backward):
        with builder.at(site(node), role=Role.SETUP):  # work on constants alone runs once
            builder.local[node] = _lower(builder, node)
    return weights


def _write_block(
    writer: SourceWriter,
    name: str,
    body: Sequence[fx.Node],
    weights: Sequence[fx.Node],
    received: Sequence[fx.Node],
    sent: Sequence[fx.Node],
) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """A block's source, and the names of the values that it takes and gives."""
    inside = {*body, *weights}
    used = dict.fromkeys(x for node in body for x in node.all_input_nodes)
    outside = [x for x in used if x not in inside and site(x).role is not Role.SETUP]
    reads = [x for x in outside if x.target is ops.read and x not in received]
    takes = tuple(x.name for x in outside if x not in reads)
    gives = tuple(node.name for node in body if node in sent or not inside.issuperset(node.users))
    lines = [
        f"def {name}({', '.join(['inputs', *(weight.name for weight in weights), *takes])}):",
        *(f"{x.name} = inputs[{arguments(x)[0]!r}]" for x in reads),
        *(f"{node.name} = {writer.expression(node)}" for node in body),
        f"return ({''.join(f'{given}, ' for given in gives).rstrip()})",
    ]
    return "\n    ".join(lines) + "\n", takes, gives


def _comm(builder: LocalBuilder) -> fx.Node:
    return builder.read("collectives", None, Role.SETUP)


def _lower(builder: LocalBuilder, node: fx.Node) -> Any:
    return _RULES.get(node.target, _as_it_is)(builder, node)


def _as_it_is(builder: LocalBuilder, node: fx.Node) -> Any:
    args, kwargs = substituted(node, builder.local.__getitem__)
    if node.target in (aten.reshape.default, aten.expand.default):
        args = (args[0], list(builder.local_spec(node).shape))
    result = builder.call(node.target, *args, **kwargs)
    return builder.unpack(result) if isinstance(value(result), list) else result


def _getitem(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    several, index = arguments(node)
    return builder.local[several][index]


def _reshard(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    (x,) = operands(node)
    return builder.reshard(builder.local[x], placements(x), placements(node))


def _joined_linear(builder: LocalBuilder, node: fx.Node) -> list[fx.Node]:
    x, weights, biases = substituted(node, builder.local.__getitem__)[0]
    weight, bias = (builder.call(aten.cat.default, list(parts)) if parts else None for parts in (weights, biases))
    joined, sizes = builder.call(ops.linear, x, weight, bias), [len(value(part)) for part in weights]
    return builder.unpack(builder.call(aten.split_with_sizes.default, joined, sizes, -1))


def _embedding(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    weight, ids, padding_id = substituted(node, builder.local.__getitem__)[0]
    start = builder.start(placements(operands(node)[0]), 0)
    if not isinstance(start, fx.Node):
        return builder.call(aten.embedding.default, weight, ids, padding_id)
    rows, inside = builder.unpack(builder.call(shards.local_ids, ids, start, len(value(weight))))
    result = builder.call(shards.zero_rows, builder.call(aten.embedding.default, weight, rows), inside)
    if padding_id < 0:
        return result
    return builder.call(kernels.hold_rows, result, builder.call(aten.ne.Scalar, ids, padding_id))


def _dropout(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    x = operands(node)[0]
    return builder.call(dropout.apply_mask, builder.local[x], *builder.dropout_mask(node, x))


def _gelu(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    x = builder.local[operands(node)[0]]
    if builder.stage.device == "cpu" and node.kwargs.get("approximate") == "tanh" and value(x).dtype.itemsize >= 4:
        return builder.call(kernels.gelu, x, val=value(x))
    return _as_it_is(builder, node)


def _attention(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    q, k, _, _, causal, scale, rate, _ = arguments(node)
    if not rate:
        return _as_it_is(builder, node)
    inputs, mask, structure = local_operands(builder, node)
    qkv, drop = [builder.local[x] for x in inputs], builder.dropout_mask(node, q, value(k).shape[-2])
    return builder.call(attention.explicit_attention, qkv, mask, causal, scale, *drop, **structure)


def _loss(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    if node.target is ops.cross_entropy:
        (x, targets), weight, bias, chunk_rows = arguments(node), None, None, math.inf
        start = builder.start(placements(x), value(x).dim() - 1)
    else:
        x, weight, bias, targets, chunk_bytes = arguments(node)
        start, split = builder.start(placements(weight), 0), placements(weight).mp
        widest = max(split.sizes) if isinstance(split, Shard) else len(value(weight))  # the same on every rank
        chunk_rows = max(1, chunk_bytes // (4 * widest))
    rows, mesh = value(builder.local[targets]).numel(), builder.stage.mesh
    sizes = list(Shard.balanced(0, rows, max(1, math.ceil(rows / chunk_rows))).sizes)
    # Ranks that all work out the same loss each start backward from a share of it.
    alike = [axis for axis in AXES if all(placements(operand)[axis] == Replicate() for operand in operands(node))]
    shares = math.prod(getattr(mesh, axis) for axis in alike)
    seed = builder.call(aten.div.Scalar, builder.read("loss_weight", SCALAR, Role.FORWARD), shares)
    local = (operand and builder.local[operand] for operand in (x, weight, bias, targets))
    return builder.call(kernels.summed_loss, *local, seed, start, sizes, _comm(builder), val=SCALAR.empty())


def _fetch(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    x, name, gradient = arguments(node)
    args = (builder.read("fetcher", None, Role.FORWARD), name, builder.local[x])
    if not gradient:
        return builder.call(kernels.fetch_value, *args, val=None)
    axes = [axis for axis in AXES if getattr(builder.stage.mesh, axis) > 1 and placements(x)[axis] == Replicate()]
    return builder.call(kernels.fetch_gradient, *args, axes, val=None)


_RULES: dict[Any, Callable[[LocalBuilder, fx.Node], Any]] = {
    operator.getitem: _getitem,
    ops.reshard: _reshard,
    ops.joined_linear: _joined_linear,
    ops.embedding: _embedding,
    ops.dropout: _dropout,
    aten.gelu.default: _gelu,
    ops.attention: _attention,
    ops.cross_entropy: _loss,
    ops.linear_cross_entropy: _loss,
    ops.fetch: _fetch,
    ops.outgoing_gradient: lambda builder, node: None,
    ops.custom_backward: lambda builder, node: lower_own_backward(builder, node, _lower),
}
