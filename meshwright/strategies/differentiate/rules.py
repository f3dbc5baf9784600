"""How each op of the placed graph runs on one rank, forward and backward. Ops not listed here go to autograd."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from meshwright.strategies.capture.faults import refusal
from meshwright.strategies.differentiate import fused
from meshwright.strategies.differentiate.attention import lower_attention
from meshwright.strategies.differentiate.autograd import NoDerivativeError, call_with_autograd
from meshwright.strategies.differentiate.local import LocalBuilder, Lowered, Terms, pair_terms
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Role, arguments, op_name, operands, placements, site, substituted, value
from meshwright.strategies.ir.mesh import Shard
from meshwright.strategies.ir.model_graph import Source
from meshwright.strategies.kernels import activation, dropout, gradients, loss, shards
from meshwright.strategies.torch_private import aten

HEAD_ALIGNMENT = {"cpu": 1, "cuda": 64}  # rows


def lower(builder: LocalBuilder, node: fx.Node) -> Lowered:
    """Emits a node's local forward. Returns its local value, and what emits its backward."""
    return _RULES.get(node.target, _by_autograd)(builder, node)


def _by_autograd(builder: LocalBuilder, node: fx.Node) -> Lowered:
    args, kwargs = substituted(node, builder.local.__getitem__)
    if node.target in (aten.reshape.default, aten.expand.default):
        args = (args[0], list(builder.local_spec(node).shape))
    wanted = [builder.needs_gradient(x) for x in operands(node)]
    if not (builder.needs_gradient(node) and any(wanted)):
        result = builder.call(node.target, *args, **kwargs)
        return builder.unpack(result) if isinstance(value(result), list) else result, None
    try:
        result, pullback = call_with_autograd(builder, node.target, args, kwargs, wanted)
    except NoDerivativeError as error:
        raise refusal(node, f"{op_name(node.target)} {error}") from error
    return result, lambda seed: pair_terms(operands(node), pullback(seed))


def _reshard(builder: LocalBuilder, node: fx.Node) -> Lowered:
    (x,) = operands(node)
    return builder.reshard(builder.local[x], placements(x), placements(node)), None


def _cast(builder: LocalBuilder, node: fx.Node) -> Lowered:
    return builder.cast(builder.local[operands(node)[0]], value(node).dtype), None


def _same_value(builder: LocalBuilder, node: fx.Node) -> Lowered:
    return builder.local[operands(node)[0]], None


def _getitem(builder: LocalBuilder, node: fx.Node) -> Lowered:
    several, index = arguments(node)
    return builder.local[several][index], None


def _parameter_terms(builder: LocalBuilder, seed: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> Terms:
    for parameter, kernel, args in ((weight, gradients.weight_gradient, (x,)), (bias, gradients.bias_gradient, ())):
        if parameter is not None and builder.needs_gradient(parameter):
            yield parameter, builder.call(kernel, seed, *args)


def _deferred(builder: LocalBuilder, seed: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> Terms:
    """A linear layer's parameter gradients, in the role that a schedule may put off."""
    can_wait = all(builder.sources[node] is not Source.ACTIVATION for node in (weight, bias) if node is not None)
    with builder.at(role=Role.WEIGHT if can_wait else Role.BACKWARD):
        return iter(list(_parameter_terms(builder, seed, x, weight, bias)))


def _linear(builder: LocalBuilder, node: fx.Node) -> Lowered:
    x, weight, bias = arguments(node)
    local_x, local_weight, local_bias = (builder.local.get(operand) for operand in (x, weight, bias))

    def pullback(seed: fx.Node) -> Terms:
        if builder.needs_gradient(x):
            yield x, builder.call(aten.matmul.default, seed, local_weight)
        yield from _deferred(builder, seed, builder.local[x], weight, bias)

    return builder.call(aten.linear.default, local_x, local_weight, local_bias), pullback


def _end_to_end(builder: LocalBuilder, parts: list[fx.Node]) -> fx.Node | None:
    """Joins first and casts then, since parameters that lie end to end need no copy to be joined."""
    if parts and all(part.target is ops.cast and operands(part)[0].target is ops.slot for part in parts):
        return builder.cast(
            builder.call(aten.cat.default, [operands(part)[0] for part in parts]), value(parts[0]).dtype
        )
    return builder.call(aten.cat.default, parts) if parts else None


def _joined_linear(builder: LocalBuilder, node: fx.Node) -> Lowered:
    x, weights, biases = arguments(node)
    weight, bias = (_end_to_end(builder, [builder.local[x] for x in parts]) for parts in (weights, biases))
    joined = builder.call(aten.linear.default, builder.local[x], weight, bias)
    sizes = [builder.local_spec(part).shape[0] for part in weights]
    results = builder.unpack(builder.call(aten.split_with_sizes.default, joined, sizes, -1))

    def pullback(given: Sequence[fx.Node | None]) -> Terms:
        seeds = [seed or builder.call(aten.zeros_like.default, y) for seed, y in zip(given, results, strict=True)]
        seed = builder.call(aten.cat.default, seeds, -1)
        if builder.needs_gradient(x):
            yield x, builder.call(aten.matmul.default, seed, weight)
        for first, whole in _deferred(builder, seed, builder.local[x], weights[0], biases[0] if biases else None):
            with builder.at(site(whole)):
                terms = builder.unpack(builder.call(aten.split_with_sizes.default, whole, sizes))
            yield from zip(weights if first is weights[0] else biases, terms, strict=True)

    return results, pullback


def _embedding(builder: LocalBuilder, node: fx.Node) -> Lowered:
    weight, whole_ids, padding_id = arguments(node)
    ids, rows, inside = builder.local[whole_ids], builder.local_spec(weight).shape[0], None
    if isinstance(start := builder.start(placements(weight), 0), fx.Node):
        ids, inside = builder.unpack(builder.call(shards.local_ids, ids, start, rows))
    result = builder.call(aten.embedding.default, builder.local[weight], ids)

    def pullback(seed: fx.Node) -> Terms:
        with builder.at(role=Role.BACKWARD if builder.sources[weight] is Source.ACTIVATION else Role.WEIGHT):
            if inside is not None:
                seed = builder.call(shards.zero_rows, seed, inside)
            if padding_id >= 0:
                real = builder.call(aten.ne.Scalar, builder.local[whole_ids], padding_id)
                seed = builder.call(shards.zero_rows, seed, real)
            term = builder.call(gradients.embedding_gradient, seed, ids, rows)
        yield weight, term

    return result if inside is None else builder.call(shards.zero_rows, result, inside), pullback


def _dropout(builder: LocalBuilder, node: fx.Node) -> Lowered:
    x = operands(node)[0]
    mask = builder.dropout_mask(node, x)
    return (
        builder.call(dropout.apply_mask, builder.local[x], *mask),
        lambda seed: [(x, builder.call(dropout.apply_mask, seed, *mask))],
    )


def _gelu(builder: LocalBuilder, node: fx.Node) -> Lowered:
    (x,) = operands(node)
    if builder.stage.device != "cpu" or node.kwargs.get("approximate") != "tanh" or value(x).dtype.itemsize < 4:
        return _by_autograd(builder, node)
    result, slope = builder.unpack(builder.call(activation.gelu, builder.local[x]))
    return result, lambda seed: [(x, builder.call(activation.gelu_backward, seed, slope))]


def _logit_gradient(
    builder: LocalBuilder, logits: fx.Node, targets: fx.Node, seed: fx.Node, start: fx.Node | int, columns: int
) -> fx.Node:
    """Emits the loss of a block of logits and their gradient. A split vocabulary costs one small gather.

    Logits beyond the first `columns` are padding.
    """
    ids, inside = builder.unpack(builder.call(shards.local_ids, targets, start, columns))
    terms, own = builder.unpack(builder.call(loss.local_softmax, logits, ids, inside))
    if isinstance(start, fx.Node):
        everyone = builder.collective(ops.all_gather, own, "mp", builder.stage.mesh.mp)
    else:
        everyone = builder.call(aten.unsqueeze.default, own, 0)
    total, log_sum = builder.unpack(builder.call(loss.summed_loss, everyone, targets))
    builder.loss_terms.append(total)
    gradient = builder.call(loss.logit_gradient, terms, own, log_sum, ids, inside, targets, seed)
    return builder.cast(gradient, value(logits).dtype)


def _cross_entropy(builder: LocalBuilder, node: fx.Node) -> Lowered:
    """Nothing downstream needs the loss, so it is worked out in backward, together with its gradient."""
    logits, targets = arguments(node)
    start = builder.start(placements(logits), value(logits).dim() - 1)
    local = builder.local[logits], builder.local[targets]
    return None, lambda seed: [(logits, _logit_gradient(builder, *local, seed, start, value(local[0]).shape[-1]))]


def _aligned_head(builder: LocalBuilder, weight: fx.Node, bias: fx.Node | None) -> tuple[fx.Node, fx.Node | None]:
    """Pads a 16-bit head with rows that can never be predicted. Tensor cores are slow on unaligned rows of logits."""
    missing = -len(value(weight)) % HEAD_ALIGNMENT[builder.stage.device]
    if not missing or value(weight).dtype.itemsize > 2:
        return weight, bias
    with builder.at(role=Role.LR):
        head, offsets = builder.unpack(builder.call(loss.padded_head, weight, bias, missing))
    return head, offsets


def _without_padding(builder: LocalBuilder, term: fx.Node, rows: int) -> fx.Node:
    if len(value(term)) == rows:
        return term
    with builder.at(site(term)):
        if term.target is gradients.weight_gradient:  # which can then still add itself in place
            return builder.call(term.target, *term.args, rows)
        return builder.call(aten.narrow.default, term, 0, 0, rows)


def _linear_cross_entropy(builder: LocalBuilder, node: fx.Node) -> Lowered:
    x, weight, bias, targets, chunk_bytes = arguments(node)
    start, split = builder.start(placements(weight), 0), placements(weight).mp
    widest = max(split.sizes) if isinstance(split, Shard) else value(weight).shape[0]  # the same on every rank
    rows = value(builder.local[targets]).numel()
    chunks = -(-rows // max(1, chunk_bytes // (widest * max(4, value(x).dtype.itemsize))))
    sizes = list(Shard.balanced(0, rows, chunks).sizes)

    def blocks(whole: fx.Node, *rest: int) -> list[fx.Node]:
        flat = builder.call(aten.reshape.default, builder.local[whole], [rows, *rest])
        return builder.unpack(builder.call(aten.split_with_sizes.default, flat, sizes)) if chunks > 1 else [flat]

    def pullback(seed: fx.Node) -> Terms:
        parts, columns = [], builder.local_spec(weight).shape[0]
        head, offsets = _aligned_head(builder, builder.local[weight], builder.local.get(bias))
        terms_of = _parameter_terms if chunks > 1 else _deferred  # a chunk is freed before the next is made
        for block, block_targets in zip(blocks(x, value(x).shape[-1]), blocks(targets), strict=True):
            logits = builder.call(aten.linear.default, block, head, offsets)
            gradient = _logit_gradient(builder, logits, block_targets, seed, start, columns)
            parts.append(builder.call(aten.matmul.default, gradient, head))
            for parameter, term in terms_of(builder, gradient, block, weight, bias):
                yield parameter, _without_padding(builder, term, columns)
        joined = builder.call(aten.cat.default, parts) if chunks > 1 else parts[0]
        yield x, builder.call(aten.reshape.default, joined, list(builder.local_spec(x).shape))

    return None, pullback


_RULES: dict[Any, Callable[[LocalBuilder, fx.Node], Lowered]] = {
    ops.reshard: _reshard,
    ops.cast: _cast,
    operator.getitem: _getitem,
    **dict.fromkeys((aten.detach.default, ops.outgoing_gradient, ops.custom_backward), _same_value),
    ops.linear: _linear,
    ops.joined_linear: _joined_linear,
    ops.rms_norm: fused.lower_rms_norm,
    ops.rotary: fused.lower_rotary,
    ops.gated: fused.lower_gated,
    ops.embedding: _embedding,
    ops.dropout: _dropout,
    aten.gelu.default: _gelu,
    ops.attention: lower_attention,
    ops.cross_entropy: _cross_entropy,
    ops.linear_cross_entropy: _linear_cross_entropy,
}
