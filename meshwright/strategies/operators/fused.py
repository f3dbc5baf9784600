"""The ops that fusion passes make. A CPU runs most types in C++, and all else runs as torch's ops."""

import torch
from torch import fx

from meshwright.strategies.differentiate.local import LocalBuilder, Lowered, Terms, pair_terms
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import Kernels, defines
from meshwright.strategies.ir.graph import arguments, operands, value
from meshwright.strategies.kernels.cpu.gated import native_gated, native_gated_backward
from meshwright.strategies.kernels.cpu.library import TYPES
from meshwright.strategies.kernels.cpu.rms_norm import native_rms_norm, native_rms_norm_backward
from meshwright.strategies.kernels.cpu.rotary import native_rotary, native_rotary_backward
from meshwright.strategies.kernels.gated import gated, gated_backward
from meshwright.strategies.kernels.rms_norm import rms_norm, rms_norm_backward
from meshwright.strategies.kernels.rotary import rotary, rotary_backward
from meshwright.strategies.torch_private import aten

_NATIVE = "cpu", torch.float32


def _kernels(native: Kernels, plain: Kernels) -> dict[object, Kernels]:
    return {("cpu", dtype): native for dtype in TYPES} | {"any": plain}


@defines(
    ops.rms_norm,
    kernels={
        _NATIVE: (native_rms_norm, native_rms_norm_backward),
        "any": (rms_norm, rms_norm_backward),
    },
)
def _rms_norm(builder: LocalBuilder, node: fx.Node) -> Lowered:
    forward, backward = builder.kernels_for(node)
    x, weight = (builder.local[each] for each in operands(node))
    result, inverse = builder.unpack(builder.call(forward, x, weight, arguments(node)[2]))
    return result, lambda seed: pair_terms(
        operands(node), builder.unpack(builder.call(backward, seed, x, weight, inverse))
    )


@defines(ops.rotary, kernels=_kernels((native_rotary, native_rotary_backward), (rotary, rotary_backward)))
def _rotary(builder: LocalBuilder, node: fx.Node) -> Lowered:
    """It runs with a position's heads side by side, as the products around attention have them."""
    x, *tables = operands(node)
    is_narrow = value(x).dtype == value(node).dtype == torch.bfloat16  # it may then have wider tables
    forward, backward = builder.kernels_for(node, apart_from=tables if is_narrow else ())

    def swapped(local: fx.Node) -> fx.Node:
        return builder.call(aten.transpose.int, local, 1, 2) if x.target is aten.transpose.int else local

    local, cos, sin = (swapped(builder.local[each]) for each in operands(node))

    def pullback(seed: fx.Node) -> Terms:
        seed = builder.cast(seed, value(x).dtype) if backward is native_rotary_backward else seed  # `amp` narrows it
        yield x, swapped(builder.cast(builder.call(backward, swapped(seed), cos, sin), value(x).dtype))

    return swapped(builder.cast(builder.call(forward, local, cos, sin), value(node).dtype)), pullback


@defines(ops.gated, kernels=_kernels((native_gated, native_gated_backward), (gated, gated_backward)))
def _gated(builder: LocalBuilder, node: fx.Node) -> Lowered:
    forward, backward = builder.kernels_for(node)
    args = (*(builder.local[each] for each in operands(node)), arguments(node)[2])

    def pullback(seed: fx.Node) -> Terms:
        both, sizes = builder.call(backward, seed, *args), [value(seed).shape[-1]] * 2
        return pair_terms(operands(node), builder.unpack(builder.call(aten.split_with_sizes.default, both, sizes, -1)))

    result = builder.call(forward, *args)
    if builder.remakes_in_backward:
        builder.remake[result] = lambda: builder.call(forward, *args)
    return result, pullback
