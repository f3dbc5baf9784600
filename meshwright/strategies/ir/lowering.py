"""What a plan holds for the DeepSpeed engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.strategies.ir.graph import TensorSpec


@dataclass(frozen=True)
class Block:
    """One function of a forward: a layer, or what comes before or after the layers. ZeRO-3 gathers it as a unit.

    It is called with the micro-batch's inputs, its parameters and the values that it takes.
    """

    name: str
    parameters: tuple[str, ...]
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    recompute: str | None  # a mode of the recompute pass


@dataclass(frozen=True)
class Forward:
    """A stage's local forward, as source that autograd can differentiate."""

    source: str
    kernels: Mapping[str, Callable[..., Any]]
    blocks: tuple[Block, ...]
    received: Mapping[str, TensorSpec]
    sent: tuple[str, ...]  # on the last stage, the loss


@dataclass(frozen=True)
class Lowering:
    ds_config: Mapping[str, Any]
    forwards: tuple[tuple[Forward, ...], ...]  # by stage and mp coordinate
    loss_copies: int  # the ranks that hold each term of the loss
    loss_scaling: tuple[float, int] | None  # under fp16: the initial scale, and the steps between doublings

    @property
    def zero_stage(self) -> int:
        return self.ds_config["zero_optimization"]["stage"]

    def held(self, elements: int, dp: int, ranks: int) -> int:
        """How much of a parameter's mp shard a dp rank holds between steps."""
        zero = self.ds_config["zero_optimization"]
        if self.zero_stage < 3 or elements <= zero["stage3_param_persistence_threshold"]:
            return elements
        share = -(-elements // ranks)
        return max(0, min(share, elements - dp * share))
