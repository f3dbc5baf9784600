"""Writes each ATen call into the graph, with one spelling for each meaning and nothing that depends on strides."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from meshwright.strategies import torch_private
from meshwright.strategies.capture.constants import Constants
from meshwright.strategies.capture.faults import NotCapturedError
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import has_active_dropout
from meshwright.strategies.ir.graph import META, Builder, Site, freeze, infer, op_name, thaw, value
from meshwright.strategies.ir.model_graph import carries_gradient
from meshwright.strategies.torch_private import OpOverload, aten, named_arguments

Named = dict[str, Any]

IDENTITIES = {aten.alias, aten.clone, aten.contiguous, aten.resolve_conj, aten.resolve_neg, aten.lift_fresh_copy}
RESHAPES = {
    *(aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.view_as, aten.reshape_as, aten.ravel, torch_private.unsafe_view.overloadpacket),
}
CASTS = {aten.to, torch_private.to_copy.overloadpacket}
# Recorded as the simpler ops that torch makes of them, which have signatures and can be written through.
SPELLED_OUT = {
    *(aten.einsum, aten.tensordot, aten.movedim, aten.moveaxis, aten.swapaxes, aten.swapdims, aten.narrow),
    *(aten.mT, aten.mH, aten.numpy_T, aten.matrix_H, aten.adjoint, aten.expand_as, aten.broadcast_to),
    *(aten.broadcast_tensors, aten.meshgrid, aten.real, aten.imag, aten.tensor_split, aten.concat, aten.concatenate),
    aten.sum_to_size,
}


class GraphWriter(Builder):
    """`meta` goes on every new node. Casts to the same type are kept only for `amp`, which changes the types."""

    def __init__(self, keeps_idle_casts: bool) -> None:
        super().__init__(fx.Graph())
        self.keeps_idle_casts = keeps_idle_casts
        self.meta: dict[str, Any] = {}
        self.trained: set[fx.Node] = set()  # the values that carry a gradient
        self.constants = Constants()
        self._dropout_sites = 0

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().call(target, *args, **kwargs)
        node.meta.update(self.meta)
        if carries_gradient(node, self.trained):
            self.trained.add(node)
        return node

    def take_dropout_sites(self, count: int = 1) -> int:
        """The first of so many that no dropout has yet."""
        self._dropout_sites += count
        return self._dropout_sites - count

    def repeat(
        self, node: fx.Node, substitute: Callable[[fx.Node], fx.Node], module: str, dropout_sites: Iterator[int]
    ) -> fx.Node:
        """The same call in another module, on inputs of the same kind."""
        if module != self.site.module:
            self.site = Site(module=module)
        twin = self.twin(node, substitute, self.site)
        if has_active_dropout(node):
            twin.update_arg(len(twin.args) - 1, next(dropout_sites))
        if node in self.trained:
            self.trained.add(twin)
        return twin

    def write_call(self, target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's node, or a list of them if it has several results."""
        op, named = target.overloadpacket, named_arguments(target, args, kwargs)
        if "device" in named:
            kwargs = kwargs | {"device": META} if op not in CASTS else kwargs
        if op in IDENTITIES:
            return args[0]
        if op in RESHAPES and target is not aten.view.dtype:
            return self.reshape(args[0], infer(target, args, kwargs).shape)
        if op in CASTS:
            other = named.get("other")
            dtype = value(other).dtype if other else named.get("dtype")
            return args[0] if dtype is None else self.cast(args[0], dtype, even_if_idle=self.keeps_idle_casts)
        if op in _RULES and (node := _RULES[op](self, named)) is not None:
            return node
        if torch.Tag.nondeterministic_seeded in target.tags:
            return self.drawn(target, infer(target, args, kwargs))
        if _lacks_kernel(target, args, kwargs):
            raise NotCapturedError(
                f"{op_name(target)} has no CPU kernel for these types. Do not choose a path by the device"
            )
        node = self.call(target, *args, **kwargs)
        return self.unpack(node) if isinstance(value(node), list) else node

    def reshape(self, x: fx.Node, shape: Any) -> fx.Node:
        return x if value(x).shape == tuple(shape) else self.call(aten.reshape.default, x, list(shape))

    def cast(self, x: fx.Node, dtype: torch.dtype, even_if_idle: bool = False) -> fx.Node:
        if value(x).is_complex() and dtype.is_floating_point:
            x = self.call(aten.real.default, x)
        elif dtype.is_complex and not value(x).is_complex():
            x = self.cast(x, dtype.to_real())
            return self.call(aten.complex.default, x, self.full([], 0, dtype.to_real()))
        is_needed = value(x).dtype != dtype or (even_if_idle and dtype.is_floating_point)
        return self.call(ops.cast, x, dtype) if is_needed else x

    def detach(self, x: fx.Node) -> fx.Node:
        return self.call(aten.detach.default, x) if x in self.trained else x

    def full(self, shape: Any, number: Any, dtype: torch.dtype) -> fx.Node:
        return self.call(aten.full.default, list(shape), number, dtype=dtype, device=META)

    def drawn(self, op: OpOverload, like: Any) -> Any:
        """Stands for random numbers. They are refused if the logits need them, which those of a new module do not."""
        if isinstance(like, list):
            return [self.drawn(op, each) for each in like]
        node = self.full(like.shape, 0, like.dtype)
        node.meta["drawn_by"] = op_name(op)
        return node

    def dropout(self, x: fx.Node, rate: float) -> fx.Node:
        if rate == 1:
            return self.call(aten.mul.Tensor, x, 0)
        if not _checked(rate):
            return x
        dropped = self.call(ops.dropout, self.reshape(x, value(x).shape or [1]), rate, self.take_dropout_sites())
        return self.reshape(dropped, value(x).shape)

    def attention(
        self, qkv: list[fx.Node], mask: fx.Node | None, causal: bool, scale: float | None, rate: float, **more: Any
    ) -> fx.Node:
        """A mask that only says what `causal` and `window` can say is replaced by them."""
        lengths = value(qkv[0]).shape[-2], value(qkv[1]).shape[-2]
        if mask is not None and lengths[0] == lengths[1] and (reach := self.constants.reach_of(mask, lengths[0])):
            mask, causal, more["window"] = None, True, reach if reach < lengths[0] else None
        more = {key: item for key, item in more.items() if item is not None}
        site = self.take_dropout_sites() if _checked(rate) else 0
        return self.call(ops.attention, *qkv, mask, causal, scale, rate, site, **more)


def _checked(rate: float) -> float:
    """torch checks a rate in its kernels, which tracing does not run."""
    if not 0 <= rate < 1:
        raise NotCapturedError(f"it has a dropout rate of {rate}. Give a share from 0 to below 1, such as 0.1")
    return rate


def _lacks_kernel(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tracing accepts integers where real kernels do not, so try such a call on a few zeros."""
    if not (args and isinstance(args[0], fx.Node) and value(args[0]).dtype == torch.int32):
        return False
    args, kwargs = thaw(
        freeze((args, kwargs)), lambda spec: torch.zeros([min(size, 2) for size in spec.shape], dtype=spec.dtype)
    )
    try:
        op(*args, **kwargs)
    except Exception as error:  # the shrunken shapes may be wrong in any way
        return isinstance(error, NotImplementedError)
    return False


def _addmm(writer: GraphWriter, named: Named) -> fx.Node | None:
    if value(named["self"]).shape != value(named["mat2"]).shape[1:] or (named["alpha"], named["beta"]) != (1, 1):
        return None
    return writer.call(ops.linear, named["mat1"], writer.call(aten.t.default, named["mat2"]), named["self"])


def _linear(writer: GraphWriter, named: Named) -> fx.Node | None:
    x, weight, bias = named["input"], named["weight"], named["bias"]
    is_plain = value(weight).dim() == 2 and (bias is None or value(bias).shape == value(weight).shape[:1])
    return writer.call(ops.linear, x, weight, bias) if is_plain and not value(x).is_complex() else None


def _embedding(writer: GraphWriter, named: Named) -> fx.Node | None:
    if named["scale_grad_by_freq"]:
        return None
    return writer.call(ops.embedding, named["weight"], named["indices"], named["padding_idx"])


def _attention(writer: GraphWriter, named: Named) -> fx.Node:
    """The op takes four dims: batch, heads, positions and width."""
    tensors = [named[key] for key in ("query", "key", "value")]
    mask, causal, rate = named["attn_mask"], named["is_causal"], named["dropout_p"]
    leads = [value(x).shape[:-2] for x in tensors]
    lead = torch.broadcast_shapes(*((*each[:-1], 1) for each in leads))[:-1]
    heads = [each[-1] if each else 1 for each in leads]
    heads = [max(heads), *[heads[1] if heads[1] == heads[2] else max(heads)] * 2]

    def in_four_dims(x: fx.Node, count: int) -> fx.Node:
        whole = [*lead, count, *value(x).shape[-2:]]
        x = x if list(value(x).shape) == whole else writer.call(aten.expand.default, x, whole)
        return writer.reshape(x, [lead.numel(), *whole[-3:]])

    if mask is not None and len(lead) > 1:
        mask = in_four_dims(mask, heads[0])
    elif mask is not None:
        mask = writer.reshape(mask, [*[1] * (4 - value(mask).dim()), *value(mask).shape])
    result = writer.attention(list(map(in_four_dims, tensors, heads)), mask, causal, named["scale"], rate)
    rank = max(value(x).dim() for x in tensors)
    return writer.reshape(result, [*lead, *value(result).shape[1:]][-rank:])


def _filled(number: float | None) -> Callable[[GraphWriter, Named], fx.Node]:
    """`x.new_zeros(...)` and its kin take only a type from x. What is left empty is zero, on every layout alike."""

    def rule(writer: GraphWriter, named: Named) -> fx.Node:
        dtype = named["dtype"] or (value(named["self"]).dtype if "self" in named else torch.get_default_dtype())
        return writer.full(named["size"], named.get("fill_value", number), dtype)

    return rule


def _index_put(writer: GraphWriter, named: Named) -> fx.Node | None:
    """`x[mask] = number` selects nothing by values."""
    x, (mask, *others), number = named["self"], named["indices"], named["values"]
    if others or mask is None or value(mask).dtype != torch.bool or value(number).dim() or named["accumulate"]:
        return None
    mask = writer.reshape(mask, [*value(mask).shape, *[1] * (value(x).dim() - value(mask).dim())])
    return writer.call(aten.where.self, mask, number, x)


def _as_complex(writer: GraphWriter, named: Named) -> fx.Node:
    return writer.call(aten.complex.default, *(writer.call(aten.select.int, named["self"], -1, i) for i in (0, 1)))


def _as_real(writer: GraphWriter, named: Named) -> fx.Node:
    parts = [writer.call(part, named["self"]) for part in (aten.real.default, aten.imag.default)]
    return writer.call(aten.stack.default, parts, -1)


def _batch_norm(writer: GraphWriter, named: Named) -> None:
    """Its schema does not say that it writes to them."""
    if named["running_mean"] is not None and named.get("training", named.get("use_input_stats")):
        name = named["running_mean"].meta.get("constant", "its running mean")
        raise NotCapturedError(f"it changes {name} as it runs. Keep forward free of state")


def _by_strides(writer: GraphWriter, named: Named) -> None:
    raise NotCapturedError("as_strided depends on how a tensor lies in memory. Use unfold, slices or gather")


# A rule that returns None leaves the call as it is.
_RULES: dict[Any, Callable[[GraphWriter, Named], Any]] = {
    aten.linear: _linear,
    aten.addmm: _addmm,
    aten.embedding: _embedding,
    aten.scaled_dot_product_attention: _attention,
    aten.dropout: lambda writer, named: writer.dropout(named["input"], named["p"] * named["train"]),
    aten.detach: lambda writer, named: writer.detach(named["self"]),
    aten.index_put: _index_put,
    aten.view_as_complex: _as_complex,
    aten.view_as_real: _as_real,
    aten.as_strided: _by_strides,
    aten.empty_like: lambda writer, named: writer.call(aten.zeros_like.default, named["self"], dtype=named["dtype"]),
    aten.new_ones: _filled(1),
    **dict.fromkeys((aten.new_zeros, aten.new_empty, aten.new_full, aten.empty, aten.empty_strided), _filled(0)),
    **dict.fromkeys((aten.batch_norm, aten.instance_norm), _batch_norm),
    **dict.fromkeys(
        (aten.conj, torch_private.lazy_conj.overloadpacket),
        lambda writer, named: writer.call(aten.conj_physical.default, named["self"]),
    ),
}
