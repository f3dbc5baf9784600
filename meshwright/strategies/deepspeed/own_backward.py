"""Gives autograd a model's own backward function, as the placed graph spells it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.capture.faults import where
from meshwright.strategies.differentiate.local import LocalBuilder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.gradients import is_linear_in
from meshwright.strategies.ir.graph import ancestors, arguments, operands, placements, value
from meshwright.strategies.native import Region
from meshwright.strategies.torch_private import aten


def lower_own_backward(builder: LocalBuilder, node: fx.Node, lower: Callable[[LocalBuilder, fx.Node], Any]) -> fx.Node:
    result, incoming, outgoing = arguments(node)
    inputs, gradients = ([operands(each)[index] for each in outgoing] for index in (0, 1))
    steps = sorted(ancestors(gradients, within=builder.in_backward.__contains__) & builder.in_backward - {incoming})
    if not _takes_partial_gradients(builder, node, steps):
        raise ConfigError(
            f"engine=deepspeed cannot run the model's own backward on this layout: {where(node)}it needs whole "
            "gradients, or has several results. Use engine=torch, which can."
        )
    local = builder.local
    seed = local[incoming] = builder.call(aten.alias.default, local[result])
    before = len(builder.graph.nodes)
    for step in steps:  # a replicated value's gradient stays a partial sum
        local[step] = local[operands(step)[0]] if step.target is ops.reshard else lower(builder, step)
    emitted = list(builder.graph.nodes)[before:]
    region, (_, *read) = Region.of("backward", emitted, [local[x] for x in gradients], first_inputs=[seed])
    for each in reversed([seed, *emitted]):
        builder.graph.erase_node(each)
    return builder.call(
        _WithBackward(region), local[result], [local[x] for x in inputs], read, val=value(local[result])
    )


def _takes_partial_gradients(builder: LocalBuilder, node: fx.Node, steps: Sequence[fx.Node]) -> bool:
    """It must move no data, and be linear unless every rank has whole gradients of its own part."""
    _, incoming, outgoing = arguments(node)
    reshards = [step for step in steps if step.target is ops.reshard]
    pairs = [*map(operands, outgoing), *((step, operands(step)[0]) for step in reshards)]
    if any(placements(x).shards() != placements(y).shards() for x, y in pairs):
        return False
    is_split = all(axis in placements(node).shards() for axis in builder.stage.mesh.split_axes)
    flow = {incoming, *steps}
    is_linear = all(is_linear_in(step, flow) for step in steps) and all(y in flow for _, y in pairs)
    return all(step.target is not ops.incoming_gradient for step in steps) and (
        is_linear or (is_split and not reshards)
    )


@dataclass(frozen=True)
class _WithBackward:
    """Gives `inputs` the gradients that a region makes of the result's gradient and of what it `read`."""

    region: Region

    @property
    def __name__(self) -> str:
        return self.region.__name__

    def __call__(self, result: Tensor, inputs: Sequence[Tensor], read: Sequence[Tensor]) -> Tensor:
        return _Replaced.apply(self.region, result, read, *inputs)


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Region, result: Tensor, read: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.region = backward
        ctx.save_for_backward(*read)
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.region.uncompiled(gradient.device)(gradient, *ctx.saved_tensors)
