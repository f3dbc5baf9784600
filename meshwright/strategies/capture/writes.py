"""Turns a write to a tensor, or to a view of one, into new values for it and for all that share its memory."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from meshwright.strategies import torch_private
from meshwright.strategies.capture.faults import NotCapturedError
from meshwright.strategies.capture.writer import CASTS, IDENTITIES, RESHAPES, GraphWriter
from meshwright.strategies.ir.graph import op_name, value
from meshwright.strategies.torch_private import OpOverload, aten, named_arguments

_SAME_ORDER = {*IDENTITIES, *RESHAPES, *CASTS, aten.detach, aten.dropout, aten.type_as, aten.expand}
_SCATTERS = {aten.slice: aten.slice_scatter, aten.select: aten.select_scatter, aten.diagonal: aten.diagonal_scatter}
_INVERSES = {aten.view_as_real: aten.view_as_complex.default, aten.view_as_complex: aten.view_as_real.default}
# Their backward does not read their result.
_FORGETS_RESULT = {aten.clone, aten.add, aten.sub, aten.mul, aten.div, aten.linear, aten.matmul, aten.layer_norm}


class View(NamedTuple):
    """`op(base, *args, **kwargs)`, or its result at `part`."""

    base: "Tracked"
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    part: int | None
    cuts_gradient: bool


@dataclass(eq=False)
class Tracked:
    """One of the model's tensors. A view's node is current while its version is that of the memory's owner."""

    node: fx.Node
    view: View | None = None
    version: int = 0
    state_name: str | None = None  # of a parameter or a buffer, which must not change
    maker: Any = None
    maybe_saved: bool = False  # an op has read it whose backward may read it again

    @property
    def owner(self) -> "Tracked":
        return self if self.view is None else self.view.base.owner


def current(writer: GraphWriter, tensor: Tracked) -> fx.Node:
    if (view := tensor.view) is not None and tensor.version != tensor.owner.version:
        base = current(writer, view.base)
        result = writer.write_call(
            view.op, (writer.detach(base) if view.cuts_gradient else base, *view.args), view.kwargs
        )
        tensor.node, tensor.version = result if view.part is None else result[view.part], tensor.owner.version
    return tensor.node


def write(writer: GraphWriter, tensor: Tracked, new: fx.Node, with_gradient: bool) -> None:
    owner, changed = tensor.owner, []
    if owner.state_name is not None:
        raise NotCapturedError(f"it changes {owner.state_name} as it runs. Keep forward free of state")
    old = current(writer, tensor)
    new = writer.cast(new, value(old).dtype)
    if value(new).shape != value(old).shape:
        new = writer.call(aten.expand.default, new, list(value(old).shape))
    changed.append((tensor, new if with_gradient else _with_gradient_of(writer, old, new)))
    while (view := changed[-1][0].view) is not None:
        old = current(writer, view.base)
        new = _written_back(writer, view, old, changed[-1][1])
        if view.cuts_gradient and old in writer.trained:
            if view.op is aten.detach.default and (owner.maybe_saved or owner.maker not in _FORGETS_RESULT):
                raise NotCapturedError(
                    "it writes through .data or detach() to a tensor that backward may read. Write to a clone()"
                )
            new = _with_gradient_of(writer, old, new)
        elif view.cuts_gradient:
            new = writer.detach(new)
        changed.append((view.base, new))
    version = owner.version + 1
    for each, node in changed:
        each.node, each.version = node, version


def _with_gradient_of(writer: GraphWriter, old: fx.Node, new: fx.Node) -> fx.Node:
    """Autograd does not see a write that is made without gradient, so the old value's gradient passes through."""
    if old not in writer.trained:
        return writer.detach(new)
    nothing = writer.call(aten.sub.Tensor, old, writer.detach(old))
    return writer.call(aten.add.Tensor, writer.detach(new), writer.call(aten.nan_to_num.default, nothing))


def _written_back(writer: GraphWriter, view: View, base: fx.Node, new: fx.Node) -> fx.Node:
    """The base, with the view's part of it replaced."""
    op, named = view.op.overloadpacket, named_arguments(view.op, (base, *view.args), view.kwargs)
    if op in _SAME_ORDER and (value(new).numel(), value(new).dtype) == (value(base).numel(), value(base).dtype):
        return writer.reshape(new, value(base).shape)
    if op in _SCATTERS:
        return writer.call(_SCATTERS[op].default, base, new, *list(named.values())[1:])
    if op in _INVERSES:
        return writer.write_call(_INVERSES[op], (new,), {})
    if op in (aten.transpose, aten.t):
        return writer.call(view.op, new, *view.args, **view.kwargs)
    if op is aten.permute:
        order = [dim % value(base).dim() for dim in named["dims"]]
        return writer.call(view.op, new, [order.index(dim) for dim in range(len(order))])
    if op is aten.unbind:
        return writer.call(aten.select_scatter.default, base, new, named["dim"], view.part)
    if op in (aten.split, aten.split_with_sizes, aten.chunk):
        dim, parts = named["dim"], view.op(value(base), *view.args, **view.kwargs)
        start = sum(part.shape[dim] for part in parts[: view.part])
        return writer.call(aten.slice_scatter.default, base, new, dim, start, start + value(new).shape[dim])
    raise NotCapturedError(f"it writes to a view that {op_name(view.op)} made. Write to a clone()")


def new_value(writer: GraphWriter, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
    """What an in-place call, or one with `out=`, leaves in its tensor. It may still need to be broadcast."""
    if op.overloadpacket in (aten.copy_, aten.fill_, aten.zero_):
        source = args[1] if len(args) > 1 else 0
        return source if isinstance(source, fx.Node) else writer.full([], source, value(args[0]).dtype)
    return writer.write_call(functional_twin(op), args, {key: item for key, item in kwargs.items() if key != "out"})


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload:
    name = op_name(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None) if op.namespace == "aten" else None
    for twin in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if not torch_private.mutates(twin) and torch_private.input_types(twin) == torch_private.input_types(op):
            return twin
    raise NotCapturedError(f"{op_name(op)} writes to its input, and has no form that does not. Use another op")
