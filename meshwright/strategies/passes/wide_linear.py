"""Cuts a CPU's very wide linear layers, such as an output head, into blocks. torch's BLAS slows down on them whole."""

from typing import ClassVar

import torch
from pydantic import PositiveInt

from meshwright.strategies.ir.graph import Builder, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels.wide_linear import wide_linear
from meshwright.strategies.passes.base import PassBase, PassContext, PassLevel, PassType
from meshwright.strategies.torch_private import aten


class WideLinear(PassBase):
    name: ClassVar[str] = "wide_linear"
    type: ClassVar[PassType] = PassType.FUSION
    level: ClassVar[PassLevel] = PassLevel.PROGRAM
    runs_after: ClassVar[tuple[str, ...]] = ("fuse_elementwise_add_act",)

    min_outputs: PositiveInt = 8192

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder = Builder(target.graph)
        if target.device == "cpu":
            for node in target.graph.find_nodes(op="call_function", target=aten.linear.default):
                if value(node).dtype == torch.float32 and value(node).shape[-1] >= self.min_outputs:
                    with builder.before(node):
                        node.replace_all_uses_with(builder.call(wide_linear, *node.args))
