"""What the passes that bind natively compiled kernels share."""

from typing import ClassVar

from meshwright.strategies.native import missing_compiler
from meshwright.strategies.passes.base import PassBase, PassContext, PassLevel, PassType


class NativePass(PassBase):
    type: ClassVar[PassType] = PassType.FUSION
    level: ClassVar[PassLevel] = PassLevel.PROGRAM
    keeps_bits: ClassVar[bool] = True
    has_own_bits: ClassVar[bool] = True

    def check_self(self, context: PassContext) -> str | None:
        return missing_compiler(context.device)
