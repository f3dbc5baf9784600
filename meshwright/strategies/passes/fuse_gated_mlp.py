"""A gated MLP's activation and product as one kernel each way. `fuse_qkv` makes gate and up one matrix product."""

from typing import ClassVar

from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import freeze, operands
from meshwright.strategies.passes.patterns import Call, FormulaPass, both_ways
from meshwright.strategies.torch_private import aten


class FuseGatedMlp(FormulaPass):
    """Finds `silu(gate) * up`, and the same with the tanh GELU."""

    name: ClassVar[str] = "fuse_gated_mlp"

    def match(self, node: fx.Node, trained: set[fx.Node]) -> Call | None:
        for active, up in both_ways(node, aten.mul):
            if isinstance(active, fx.Node) and isinstance(up, fx.Node) and freeze(active) == freeze(up):
                if active.target is aten.silu.default:
                    return ops.gated, operands(active)[0], up, "silu"
                if active.target is aten.gelu.default and active.kwargs.get("approximate") == "tanh":
                    return ops.gated, operands(active)[0], up, "gelu"
        return None
