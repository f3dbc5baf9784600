"""Binds a CPU's cross entropy to a kernel that finishes each row of logits while it is in cache."""

from typing import ClassVar

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, arguments, operands, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import loss
from meshwright.strategies.kernels.cpu.cross_entropy import row_loss, row_scores
from meshwright.strategies.kernels.cpu.library import TYPES
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import aten


class NativeCrossEntropy(NativePass):
    """Only where a rank has the whole vocabulary: shards must meet between the softmax and its gradient."""

    name: ClassVar[str] = "native_cross_entropy"

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder = Builder(target.graph)
        for node in target.graph.find_nodes(op="call_function", target=loss.logit_gradient):
            terms, _, ids, factor, _ = arguments(node)
            _, log_sum, _, weights, tail, z, _ = arguments(operands(factor)[0])
            logits, targets, everyone = (operands(operands(x)[0])[0] for x in (terms, ids, log_sum))
            is_whole = everyone.target is aten.unsqueeze.default
            if target.device == "cpu" and is_whole and value(logits).dtype in TYPES and _is_read_like(node, logits):
                replaced = operands(log_sum)[0]
                with builder.before(replaced):
                    gradient, *results = builder.unpack(builder.call(row_loss, logits, targets, weights, tail, z))
                for same in [node] if value(node).dtype == value(logits).dtype else list(node.users):
                    same.replace_all_uses_with(gradient)
                builder.replace_results(replaced, results)
        for node in target.graph.find_nodes(op="call_function", target=loss.counted_log_probabilities):
            log_probability, targets = arguments(node)
            everyone = operands(operands(log_probability)[0])[0]
            if target.device == "cpu" and everyone.target is aten.unsqueeze.default:
                logits, _, _, tail, _ = arguments(operands(operands(everyone)[0])[0])
                if value(logits).dtype in TYPES:
                    with builder.before(node):
                        node.update_arg(0, builder.call(row_scores, logits, targets, tail))


def _is_read_like(gradient: fx.Node, logits: fx.Node) -> bool:
    """Whether it has their type, or is only cast to it."""
    dtype = value(logits).dtype
    return value(gradient).dtype == dtype or all(
        x.target is ops.cast and value(x).dtype == dtype for x in gradient.users
    )
