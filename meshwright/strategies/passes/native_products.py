"""Binds a CPU's float32 linear layers to a product of our own, as torch's BLAS is slow on their shapes."""

from typing import Any, ClassVar

import torch

from meshwright.strategies.ir.graph import operands, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import experts, gradients
from meshwright.strategies.kernels.cpu import product
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import aten

_NATIVE: dict[Any, Any] = {
    aten.linear.default: product.native_linear,
    aten.matmul.default: product.native_matmul,
    gradients.weight_gradient: product.native_weight_gradient,
}
_OF_EXPERTS: dict[Any, Any] = {
    experts.sorted_product: product.native_sorted_product,
    experts.sorted_weight_gradient: product.native_sorted_weight_gradient,
}


class NativeProducts(NativePass):
    name: ClassVar[str] = "native_products"
    runs_after: ClassVar[tuple[str, ...]] = ("fuse_elementwise_add_act", "wide_linear")

    def apply(self, target: StageGraph, context: PassContext) -> None:
        for node in target.graph.nodes if target.device == "cpu" else ():
            if node.target in _OF_EXPERTS and value(node).dtype == torch.float32:
                node.target = _OF_EXPERTS[node.target]
            elif node.target in _NATIVE:
                _, other, *bias = given = [value(each) for each in operands(node)]
                is_plain = other.dim() == 2 or node.target is gradients.weight_gradient
                is_plain = is_plain and all(each.shape == other.shape[:1] for each in bias)
                if is_plain and all(each.dtype == torch.float32 and each.numel() for each in given):
                    node.target = _NATIVE[node.target]
