"""A linear layer's bias add and the GELU behind it as one native kernel, forward and backward."""

import operator
from typing import ClassVar

import torch
from torch import fx

from meshwright.strategies.ir.graph import Builder, arguments, operands, site, value
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.kernels import activation, gradients
from meshwright.strategies.kernels.cpu.bias_gelu import bias_gelu, bias_gelu_backward
from meshwright.strategies.native import outline
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.native_pass import NativePass
from meshwright.strategies.torch_private import aten

_TANH_GELU = (activation.gelu, activation.gelu_backward)


class FuseElementwiseAddAct(NativePass):
    """A CPU's float32 tanh GELU has a kernel ready. Any other goes to torch's native compiler."""

    name: ClassVar[str] = "fuse_elementwise_add_act"

    def apply(self, target: StageGraph, context: PassContext) -> None:
        builder = Builder(target.graph)

        def may_fuse(node: fx.Node) -> bool:
            is_ready = node.target in _TANH_GELU and value(operands(node)[0]).dtype == torch.float32 and not target.gpu
            return is_ready or context.summation.fuses_neighbours

        # A GPU's product adds the bias at no cost.
        for linear in () if target.gpu else target.graph.find_nodes(op="call_function", target=aten.linear.default):
            gelus = sorted(user for user in linear.users if user.target in (activation.gelu, aten.gelu.default))
            if gelus and arguments(linear)[2] is not None and all(map(may_fuse, gelus)):
                _fuse_forward(builder, linear, gelus)
        for node in [node for node in target.graph.nodes if node.target is gradients.bias_gradient]:
            gradient = operands(node)[0]
            if gradient.target in (activation.gelu_backward, aten.gelu_backward.default) and may_fuse(gradient):
                _fuse_backward(builder, gradient, node)


def _fuse_forward(builder: Builder, linear: fx.Node, gelus: list[fx.Node]) -> None:
    """Selective recomputation gives a linear layer a second GELU, in backward."""
    bias = arguments(linear)[2]
    linear.update_arg(2, None)
    with builder.after(linear):
        biased = builder.call(aten.add.Tensor, linear, bias)  # for its other users, such as a fetch
    linear.replace_all_uses_with(biased, lambda user: user is not biased)
    if [gelu.target for gelu in gelus] == [aten.gelu.default]:  # its backward reads the sum too
        biased.append(gelus[0])
        outline(builder, [biased, gelus[0]], "bias_gelu")
        return
    for gelu in gelus:
        with builder.before(gelu):
            if gelu.target is activation.gelu and value(linear).dtype == torch.float32:
                gelu.replace_all_uses_with(builder.call(bias_gelu, linear, bias))
                continue
            gelu.update_arg(0, own_sum := builder.call(aten.add.Tensor, linear, bias))
        parts = sorted(user for user in gelu.users if user.target is operator.getitem)
        for part in reversed(parts):
            gelu.append(part)
        outline(builder, [own_sum, gelu, *parts], "bias_gelu")


def _fuse_backward(builder: Builder, of_x: fx.Node, of_bias: fx.Node) -> None:
    if of_x.target is activation.gelu_backward and value(of_x).dtype == torch.float32:
        with builder.before(of_x):
            results = builder.unpack(builder.call(bias_gelu_backward, *of_x.args))
        for old, new in zip((of_x, of_bias), results, strict=True):
            old.replace_all_uses_with(new)
        return
    of_x.append(of_bias)
    of_bias.meta["site"] = site(of_x)
    outline(builder, [of_x, of_bias], "bias_gelu_backward")
