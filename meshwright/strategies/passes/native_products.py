"""Binds a CPU's linear layers to a product of our own, as torch's BLAS is slow on their shapes."""

import math
from typing import Any, ClassVar

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.batch import REAL_ROWS, field_placements
from meshwright.strategies.ir.graph import Builder, Role, Site, arguments, operands, shape_of, site, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import exact, experts, gradients
from meshwright.strategies.kernels.cpu import product
from meshwright.strategies.kernels.cpu.library import product_types
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import aten

_NATIVE: dict[Any, Any] = {
    aten.linear.default: product.native_linear,
    aten.matmul.default: product.native_matmul,
    gradients.weight_gradient: product.native_weight_gradient,
}
_OF_EXPERTS: dict[Any, Any] = {
    experts.expert_product: product.native_expert_product,
    experts.expert_weight_gradient: product.native_expert_weight_gradient,
    experts.sorted_product: product.native_sorted_product,
    experts.sorted_weight_gradient: product.native_sorted_weight_gradient,
}


class NativeProducts(NativePass):
    name: ClassVar[str] = "native_products"
    runs_after: ClassVar[tuple[str, ...]] = ("fuse_elementwise_add_act", "wide_linear")

    def apply(self, target: StageGraph, context: PassContext) -> None:
        for node in target.graph.nodes if target.device == "cpu" else ():
            if node.target in _OF_EXPERTS and value(node).dtype in product_types():
                node.target = _OF_EXPERTS[node.target]
            elif node.target in _NATIVE:
                _, other, *bias = given = [value(each) for each in operands(node)]
                is_plain = other.dim() == 2 or node.target is gradients.weight_gradient
                is_plain = is_plain and all(each.shape == other.shape[:1] for each in bias)
                if (
                    is_plain
                    and other.dtype in product_types()
                    and all(x.dtype == other.dtype and x.numel() for x in given)
                ):
                    node.target = _NATIVE[node.target]
        for node in [node for node in target.graph.nodes if node.target is exact.in_units]:
            pieces, *rest = arguments(node)
            if all(piece.target is product.native_weight_gradient for piece in pieces):
                operands_by_side = map(list, zip(*map(arguments, pieces), strict=True))
                node.target, node.args = product.weight_gradient_in_units, (*operands_by_side, *rest)
        if count := _skip_padding(target, context):
            context.note(f"Stage {target.at.pp}: {count} products leave out the rows of padding.")


def _skip_padding(stage: StageGraph, context: PassContext) -> int:
    """In each product that has a row for each of the rank's tokens. Returns their count."""
    products = [node for node in stage.graph.nodes if node.target in _NATIVE.values() and site(node).by_token]
    if not products:
        return 0
    shape = (context.config.parallel.micro_batch_size or 1) * stage.mesh.dp, context.config.data.seq_len or 1
    tokens = math.prod(field_placements("tokens", shape, stage.mesh).local_shape(shape, stage.at))
    products = [node for node in products if math.prod(shape_of(operands(node)[0])[:-1]) == tokens]
    builder, reads = Builder(stage.graph), dict[int, fx.Node]()
    for node in products:
        chunk = site(node).chunk
        if chunk not in reads:
            with stage.graph.inserting_before(node), builder.at(Site(chunk=chunk, role=Role.FORWARD)):
                reads[chunk] = builder.call(ops.read, REAL_ROWS, val=None)
        no_bias = [None] if node.target is product.native_linear and len(node.args) == 2 else []
        node.args = (*node.args, *no_bias, reads[chunk])
    return len(products)
