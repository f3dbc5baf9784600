"""Mixed precision, by autocast's rules. Trained weights, gradient sums, norms and the loss stay in float32."""

import dataclasses
import operator
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import fx

from meshwright.strategies.ir import autocast, ops
from meshwright.strategies.ir.definitions import definition
from meshwright.strategies.ir.graph import Builder, infer, operands, placements, prune, site, value
from meshwright.strategies.ir.mesh import Partial
from meshwright.strategies.ir.model_graph import ModelGraph, Source
from meshwright.strategies.passes.base import PassBase, PassContext, PassType
from meshwright.strategies.torch_private import aten

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# They take operands of different types. Any other op gets the widest, as the model was traced with one.
_TAKES_MIXED = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.where, aten.masked_fill, aten.type_as),
    *(operator.getitem, *ops.GRADIENT_MARKS),
}
_PICK_VALUES = {aten.t.default, aten.transpose.int, aten.reshape.default, ops.embedding}
_FILLS = {aten.masked_fill, aten.where, aten.full_like, aten.clamp, aten.clamp_min, aten.clamp_max}


class Amp(PassBase):
    """Products take 16-bit operands. fp16 also scales the loss, by a factor that adapts.

    The model's own autocast regions are left alone, and so is all that no weight takes part in, such as rotary angles.
    """

    name: ClassVar[str] = "amp"
    on_deepspeed: ClassVar[bool] = True
    type: ClassVar[PassType] = PassType.CALCULATION
    keeps_bits: ClassVar[bool] = True
    has_own_bits: ClassVar[bool] = True

    dtype: Literal["bf16", "fp16"] = "bf16"
    residual: Literal["fp32", "16bit"] = "fp32"
    initial_scale: PositiveFloat = 65536.0
    growth_interval: PositiveInt = 2000

    def check_self(self, context: PassContext) -> str | None:
        """A file or a stored run may have set the scale for an fp16 that the command line then replaced."""
        scaling = ("initial_scale", "growth_interval")
        changed = [key for key in scaling if getattr(self, key) != type(self).model_fields[key].default]
        config = context.config
        is_typed = self.name in config.typed_passes and not (config.deepspeed.config or config.checkpoint.resume)
        if changed and is_typed and self.dtype != "fp16":
            return f"{changed[0]} would have no effect, as only fp16 scales the loss. Leave it out."
        return None

    def apply(self, target: ModelGraph, context: PassContext) -> None:
        caster = _Caster(target.graph, DTYPES[self.dtype])
        _hold_frozen_narrow(target, caster)
        if self.residual == "16bit":
            _narrow_embeddings(caster, target.sources())
        sources = target.sources()
        for node in [node for node in target.graph.nodes if node.op == "call_function"]:
            if node.target is ops.cast:
                caster.simplify(node)
                continue
            may_lower = Source.WEIGHTS in sources[node] and not node.meta.get(autocast.FIXED_PRECISION)
            if dtype := _operand_type(node, caster.low, may_lower):
                wide = [node.args[index] for index in definition(node.target).stay_wide]
                for x in node.all_input_nodes:
                    with caster.before(node):
                        node.replace_input_with(x, caster.cast(x, torch.float32 if x in wide else dtype))
            elif node.target is ops.cross_entropy:  # it widens the logits itself, a chunk at a time
                node.update_arg(0, _narrow_source(operands(node)[0]))
            _keep_fills_finite(node)
            node.meta["val"] = infer(node.target, node.args, node.kwargs)
        prune(target.graph)
        _cast_before_leaving_layers(target)
        if self.dtype == "fp16":
            loss = target.loss
            with caster.after(loss):
                scaled = caster.call(
                    ops.scale_loss, loss, self.initial_scale, self.growth_interval, placed=placements(loss)
                )
            target.graph.output_node().replace_input_with(loss, scaled)


def _hold_frozen_narrow(model: ModelGraph, caster: "_Caster") -> None:
    """A frozen weight needs no float32 copy to be updated in. A job that only scores rounds as training did."""
    parameters = model.inputs("parameter").values()
    trains = any(node.meta["trainable"] for node in parameters)

    def hold(x: fx.Node) -> None:
        x.meta["val"] = value(x).to(caster.low)
        for user in list(x.users):
            if x.target is not ops.embedding and user.target in _PICK_VALUES:
                hold(user)
            else:
                with caster.before(user):
                    user.replace_input_with(x, caster.call(ops.cast, x, torch.float32, placed=placements(x)))

    for node in (node for node in parameters if not node.meta["trainable"] and value(node).dtype == torch.float32):
        is_fixed = any(user.meta.get(autocast.FIXED_PRECISION) for user in node.users)
        if not is_fixed and (trains or all(autocast.is_lowered(user.target) for user in node.users)):
            hold(node)


def _narrow_embeddings(caster: "_Caster", sources: dict[fx.Node, Source]) -> None:
    """The stream that starts from them then stays in 16 bits, as products add only 16-bit values to it."""
    for node in caster.graph.find_nodes(op="call_function", target=ops.embedding):
        if Source.WEIGHTS not in sources[node]:
            continue
        if value(node).dtype == caster.low:  # of a frozen table
            for widened in [user for user in node.users if user.target is ops.cast]:
                widened.replace_all_uses_with(node)
            continue
        with caster.after(node):
            narrow = caster.cast(node, caster.low)
        node.replace_all_uses_with(narrow, lambda user: user is not narrow)  # noqa: B023


def _operand_type(node: fx.Node, low: torch.dtype, may_lower: bool) -> torch.dtype | None:
    types = {value(x).dtype for x in node.all_input_nodes if autocast.is_eligible(value(x))}
    if may_lower and autocast.is_lowered(node.target):
        return low
    is_mixed = len(types) > 1 and getattr(node.target, "overloadpacket", node.target) not in _TAKES_MIXED
    makes_complex = node.target in (aten.complex.default, aten.polar.default)  # which has no 16-bit form
    return torch.float32 if is_mixed or makes_complex or (may_lower and autocast.needs_float32(node.target)) else None


class _Caster(Builder):
    def __init__(self, graph: fx.Graph, low: torch.dtype) -> None:
        super().__init__(graph)
        self.low = low
        self._made: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if not autocast.is_eligible(value(x)) or value(x).dtype == dtype:
            return x
        if value(source := _narrow_source(x)).dtype == dtype:
            return source
        if (x, dtype) not in self._made:
            moved = operands(x)[0] if x.target is ops.reshard else None
            if moved is not None and dtype == self.low and Partial() not in placements(moved):
                made = self.call(ops.reshard, self.cast(moved, dtype), placed=placements(x))  # half the data
            elif x.target is ops.dispatch and dtype == self.low:
                made = self.call(ops.dispatch, self.cast(operands(x)[0], dtype), *x.args[1:], placed=placements(x))
            else:
                made = self.call(ops.cast, x, dtype, placed=placements(x))
            self._made[x, dtype] = made
        return self._made[x, dtype]

    def simplify(self, cast: fx.Node) -> None:
        """Capture keeps a cast such as `.float()`, since only now is it known whether it does anything."""
        if value(x := operands(cast)[0]).dtype == value(cast).dtype:
            cast.replace_all_uses_with(x)


def _narrow_source(x: fx.Node) -> fx.Node:
    """The 16-bit value that `x` only widens, or else `x`."""
    source = operands(x)[0] if x.target is ops.cast else x
    is_widened = value(x).dtype == torch.float32 and autocast.is_eligible(value(source))
    return source if is_widened else x


def _keep_fills_finite(node: fx.Node) -> None:
    """`torch.finfo(x.dtype).min` was float32's in the trace."""
    if getattr(node.target, "overloadpacket", None) not in _FILLS:
        return
    types = [value(x).dtype for x in operands(node) if autocast.is_eligible(value(x))]
    largest = max((torch.finfo(dtype).max for dtype in types), default=float("inf"))

    def bounded(item: Any) -> Any:
        is_too_large = isinstance(item, int | float) and largest < abs(item) < float("inf")
        return max(-largest, min(item, largest)) if is_too_large else item

    node.args = tuple(map(bounded, node.args))


def _cast_before_leaving_layers(model: ModelGraph) -> None:
    """An activation that is read only in 16 bits then crosses between stages in 16 bits."""
    sources = model.sources()
    for cast in model.graph.find_nodes(op="call_function", target=ops.cast):
        (x,) = operands(cast)
        is_narrower = value(cast).dtype.itemsize < value(x).dtype.itemsize
        if is_narrower and len(x.users) == 1 and sources[x] is Source.ACTIVATION and site(x).layer < site(cast).layer:
            x.append(cast)
            cast.meta["site"] = dataclasses.replace(site(cast), layer=site(x).layer)
