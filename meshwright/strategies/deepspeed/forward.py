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
from meshwright.strategies.deepspeed.own_backward import lower_own_backward
from meshwright.strategies.differentiate.local import SCALAR, LocalBuilder
from meshwright.strategies.differentiate.rules import lower, lower_by_autograd
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import definition
from meshwright.strategies.ir.graph import Role, arguments, last_node, nodes_after, operands, placements, site, value
from meshwright.strategies.ir.lowering import Block, Forward
from meshwright.strategies.ir.mesh import AXES, PIPELINE, Coordinate, Replicate
from meshwright.strategies.ir.model_graph import Chunk, ModelGraph
from meshwright.strategies.ir.recurrences import RECURRENCES
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import activation, attention, experts
from meshwright.strategies.operators import recurrence
from meshwright.strategies.operators.attention import local_call
from meshwright.strategies.operators.head import chunk_rows, counted_rows
from meshwright.strategies.partition.codegen import SourceWriter
from meshwright.strategies.torch_private import aten


def lower_forward(
    model: ModelGraph, chunk: Chunk, at: Coordinate, device: str, recomputed: Mapping[int, str]
) -> Forward:
    """For the ranks whose shards are shaped like those at this coordinate. `recomputed` gives layers their modes."""
    stage = StageGraph(fx.Graph(), model.mesh, at.on(PIPELINE, chunk.index), device, model.layers)
    builder = LocalBuilder(stage, model)
    builder.trained = set()  # so that the rules emit no more than the forward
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
    """By the torch engine's rules, except where autograd needs to be told what their pullbacks know."""
    if node.target in _FOR_AUTOGRAD:
        return _FOR_AUTOGRAD[node.target](builder, node)
    if definition(node.target).kernels:  # autograd cannot see into them, so it gets the op's meaning
        return lower_by_autograd(builder, node)[0]
    last, result = last_node(builder.graph), lower(builder, node)[0]
    for added in nodes_after(last):
        added.target = _DIFFERENTIABLE.get(added.target, added.target)
    return result


def _embedding(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    (_, ids, padding_id), result = arguments(node), lower(builder, node)[0]
    if padding_id < 0:
        return result
    return builder.call(kernels.hold_rows, result, builder.call(aten.ne.Scalar, builder.local[ids], padding_id))


def _attention(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    if not arguments(node)[6]:  # without dropout, torch chooses the kernel
        return lower_by_autograd(builder, node)[0]
    _, args, structure = local_call(builder, node)
    return builder.call(attention.explicit_attention, *args, **structure)


def _recurrence(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    tensors, starts, plain = recurrence.local_call(builder, node)
    chosen = recurrence.choose_kernels(builder, node, tensors, starts, *plain)
    return builder.call(kernels.Recurrence(*chosen), tensors, starts, *plain)


def _loss(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    if node.target is ops.cross_entropy:
        (x, targets), weight, bias = arguments(node), None, None
        start, sizes = builder.start(placements(x), value(x).dim() - 1), [value(builder.local[targets]).numel()]
    else:
        x, weight, bias, targets, _ = arguments(node)
        start, sizes = builder.start(placements(weight), 0), chunk_rows(builder, node)
    # Ranks that all work out the same loss each start backward from a share of it.
    copied_on = [axis for axis in AXES if all(placements(operand)[axis] == Replicate() for operand in operands(node))]
    shares = math.prod(builder.stage.mesh[axis] for axis in copied_on)
    seed = builder.call(aten.div.Scalar, builder.read("loss_weight", SCALAR, Role.FORWARD), shares)
    local = (operand and builder.local[operand] for operand in (x, weight, bias, targets))
    options = start, sizes, counted_rows(builder, node), node.kwargs.get("tail", ())
    return builder.call(kernels.summed_loss, *local, seed, *options, _comm(builder), val=SCALAR.empty())


def _fetch(builder: LocalBuilder, node: fx.Node) -> fx.Node:
    x, name, gradient = arguments(node)
    args = (builder.read("fetcher", None, Role.FORWARD), name, builder.local[x])
    if not gradient:
        return builder.call(kernels.fetch_value, *args, val=None)
    axes = [axis for axis in builder.stage.mesh.split_axes if placements(x)[axis] == Replicate()]
    return builder.call(kernels.fetch_gradient, *args, axes, val=None)


_DIFFERENTIABLE: dict[Any, Any] = {
    aten.linear.default: ops.linear,
    activation.gelu: kernels.gelu,
    experts.expert_product: kernels.expert_product,
}
_FOR_AUTOGRAD: dict[Any, Callable[[LocalBuilder, fx.Node], Any]] = {
    aten.detach.default: lambda builder, node: lower_by_autograd(builder, node)[0],
    ops.embedding: _embedding,
    ops.attention: _attention,
    **dict.fromkeys(RECURRENCES, _recurrence),
    ops.cross_entropy: _loss,
    ops.linear_cross_entropy: _loss,
    ops.fetch: _fetch,
    **dict.fromkeys((ops.outgoing_gradient, ops.count_choices), lambda builder, node: None),
    ops.custom_backward: lambda builder, node: lower_own_backward(builder, node, _lower),
}
