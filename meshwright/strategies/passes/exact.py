"""The same bits on every layout. The model is placed on one finest layout, which `differentiate.blocks` then runs."""

from typing import ClassVar

from pydantic import PositiveInt

from meshwright.conf.errors import ConfigError
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import operands, shape_of
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.passes.amp import Amp
from meshwright.strategies.passes.base import PassBase, PassContext, PassType
from meshwright.strategies.passes.fuse_linear_cross_entropy import FuseLinearCrossEntropy
from meshwright.strategies.passes.sequence_parallel import SequenceParallel


class Exact(PassBase):
    """The finest layout has the sequence split and the loss fused, so those two passes cannot change the bits."""

    name: ClassVar[str] = "exact"
    type: ClassVar[PassType] = PassType.COMMUNICATION
    keeps_bits: ClassVar[bool] = True

    mp: PositiveInt | None = None

    @staticmethod
    def implied() -> dict[str, PassBase]:
        return {each.name: each() for each in (SequenceParallel, FuseLinearCrossEntropy)}

    def check_self(self, context: PassContext) -> str | None:
        for axis in (axis for axis in ("cp", "ep") if context.mesh[axis] > 1):
            return f"parallel.{axis} changes the order of sums. Leave it at 1."
        if context.config.fetch:
            return "fetch cannot join a value's blocks. Leave it unset."
        return None

    def check_conflict(self, other: PassBase) -> str | None:
        if isinstance(other, Amp) and other.dtype == "fp16":
            return "fp16's loss scale would overflow the sums of gradients, so use bf16."
        if isinstance(other, FuseLinearCrossEntropy) and other.chunk_mib:
            return "its chunk_mib changes the order of sums."
        return None if other.keeps_bits else "its kernels round in another way."

    def finest_mp(self, model: ModelGraph, context: PassContext) -> int:
        if model.graph.find_nodes(op="call_function", target=ops.experts):
            raise ConfigError("passes.exact cannot run: the products of experts have shapes that depend on the data.")
        calls = model.graph.find_nodes(op="call_function", target=ops.attention)
        heads = {(shape_of(operands(x)[0])[1], shape_of(operands(x)[1])[1]) for x in calls}
        most = (context.config.data.seq_len or 1) if heads and context.config.rules.mp else 1
        allowed = (
            count
            for count in (8, 4, 2, 1)
            if count <= most and all(q % count == 0 and (kv % count == 0 or count % kv == 0) for q, kv in heads)
        )
        if (finest := self.mp or next(allowed)) % context.mesh.mp:
            raise ConfigError(
                f"parallel.mp={context.mesh.mp} does not divide passes.exact.mp={finest}. Choose a divisor, or set "
                "passes.exact.mp to a multiple of it in every run that is to have the same bits."
            )
        return finest

    def apply(self, target: ModelGraph, context: PassContext) -> None:
        target.saves_little &= context.config.has_pass(SequenceParallel.name)
        context.note(f"Each sample runs by itself, in the {target.mesh.mp} blocks of passes.exact.mp={target.mesh.mp}.")
