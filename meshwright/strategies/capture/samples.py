"""Follows the samples through a graph, to find where dropout's tensors hold them and to refuse any op that mixes them.

The graph is traced at a batch size that is a prime and divides no other size, so a dim's size says whether it holds
the samples.
"""

import enum
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from meshwright.strategies.capture.repeats import repeated_layer
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import has_active_dropout
from meshwright.strategies.ir.gradients import is_linear_in
from meshwright.strategies.ir.graph import ancestors, arguments, named, operands, shape_of, value
from meshwright.strategies.place.following import Along, Follower, MixedError
from meshwright.strategies.place.signatures import signature_of
from meshwright.strategies.torch_private import aten


class Single(NamedTuple):
    """All of the value belongs to one sample, as in a Python loop over the batch."""

    sample: int


class Whole(enum.Enum):
    SUMMED = enum.auto()  # a parameter's gradient in a custom backward: micro-batches add theirs up
    NUMBERED = enum.auto()  # made of the samples' positions in the batch


Samples = Along | Single | Whole | None  # None: the same whatever the data


_SUMS = {aten.sum, aten.matmul, aten.mm, aten.bmm, ops.linear}
_LOOKS_UP = {aten.index, aten.index_put}
_ON_LAST_TWO = {aten.diagonal_scatter, aten.linalg_solve_triangular, aten.linalg_inv}
_AFTER_FIRST = {
    *(aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose1d, aten.conv_transpose2d),
    *(aten.group_norm, aten.instance_norm, aten.avg_pool1d, aten.avg_pool2d, aten.max_pool1d, aten.max_pool2d),
}
_DIM_IS_NEW = {aten.stack, aten.repeat_interleave}


def unique_batch_size(graph: fx.Graph) -> int:
    sizes = {size for node in graph.nodes if isinstance(x := node.meta.get("val"), Tensor) for size in x.shape} - {0}
    primes = (number for number in itertools.count(3) if all(number % each for each in range(2, number)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def follow_samples(logits: fx.Node, batch: int) -> dict[int, Along | None]:
    """For each dropout site, where its tensor holds the samples. Raises MixedError at the first op that mixes them.

    A folded layer gives no sites, and is taken to mix samples that lie otherwise than in the layer that it repeats.
    """
    found = _SampleFollower(logits, 0, batch).found
    if found.get(logits) not in (Along(0, 1), None):
        raise MixedError(logits)
    return {arguments(node)[-1]: found.get(node) for node in ancestors([logits]) if has_active_dropout(node)}


class _SampleFollower(Follower):
    """Adds what the sizes tell: of loops over the batch, of indices into it, and of ops that have no signature."""

    def follow(self, node: fx.Node) -> Samples:
        found = self._held_by(node)
        if has_active_dropout(node) and isinstance(found, Single | Whole):
            raise MixedError(node)
        return found or (self.by_shape(node) if has_active_dropout(node) else None)

    def _held_by(self, node: fx.Node) -> Samples:
        inputs = [(x, self.found.get(x)) for x in operands(node)]
        kinds, op = {found for _, found in inputs} - {None}, getattr(node.target, "overloadpacket", node.target)
        if node.op == "placeholder":
            return Whole.NUMBERED if self._dims(node) else None
        if op is ops.incoming_gradient:
            return inputs[0][1] or self.by_shape(node) or Whole.SUMMED
        if op is ops.outgoing_gradient:
            if inputs[0][1] is None and inputs[1][1] is not Whole.SUMMED and not self.by_shape(node):
                raise MixedError(inputs[1][0])
            return None
        if op is ops.custom_backward:
            return inputs[0][1]
        if op is repeated_layer:
            own, given, made = (found for _, found in inputs)
            if own != given:
                raise MixedError(node)
            return made
        if op is operator.getitem:
            return self._part(node, *inputs[0])
        if not kinds:
            return Whole.NUMBERED if op in (aten.arange, aten.linspace, aten.eye) and self._dims(node) else None
        if Whole.SUMMED in kinds:
            if len(kinds) > 1 or not is_linear_in(node, {x for x, found in inputs if found}):
                raise MixedError(node)
            return Whole.SUMMED
        if Whole.NUMBERED in kinds:
            return self._with_numbers(node, op, inputs)
        if any(isinstance(kind, Single) for kind in kinds):
            return self._of_singles(node, op, inputs)
        return self._along(node, op, inputs)

    def by_shape(self, node: fx.Node) -> Along | None:
        """For a value that is only as large as the batch, such as ones to drop whole samples with."""
        dims = self._dims(node)
        return Along(dims[0], shape_of(node)[dims[0]] // self.count) if dims else None

    def _dims(self, node: fx.Node) -> list[int]:
        return [dim for dim, size in enumerate(shape_of(node)) if size and size % self.count == 0]

    def _part(self, node: fx.Node, several: fx.Node, found: Samples) -> Samples:
        is_one_each = isinstance(found, Along) and len(value(several)) == self.count and not self._dims(node)
        return Single(arguments(node)[1]) if is_one_each else found

    def _with_numbers(self, node: fx.Node, op: Any, inputs: Sequence[tuple[fx.Node, Samples]]) -> Samples:
        """Positions in the batch may only pick each sample's own row, as in `x[arange(batch)[:, None], ids]`."""
        data = [(x, found) for x, found in inputs if found not in (None, Whole.NUMBERED)]
        if op not in _LOOKS_UP:
            if data:
                raise MixedError(node)
            return Whole.NUMBERED
        (table, rows), indices = inputs[0], arguments(node)[1]
        if rows is Whole.NUMBERED or not all(_is_plain_range(x) for x, found in inputs if found is Whole.NUMBERED):
            raise MixedError(node)
        picks = indices[rows.dim] if isinstance(rows, Along) and rows.dim < len(indices) else None
        if isinstance(rows, Along) and (picks is None or self.found.get(picks) is not Whole.NUMBERED):
            raise MixedError(node)
        return self.by_shape(node) if data else None if self._dims(table) else Whole.NUMBERED

    def _of_singles(self, node: fx.Node, op: Any, inputs: Sequence[tuple[fx.Node, Samples]]) -> Samples:
        kinds = [found for _, found in inputs if found]
        if len(set(kinds)) == 1 and not self._dims(node):
            return kinds[0]
        if op in (aten.stack, aten.cat) and kinds == [Single(sample) for sample in range(self.count)]:
            return self.by_shape(node)
        raise MixedError(node)

    def _along(self, node: fx.Node, op: Any, inputs: Sequence[tuple[fx.Node, Samples]]) -> Samples:
        x, first = inputs[0]
        if isinstance(first, Along) and (single := self._cut_into_singles(node, op, x, first)):
            return single
        if not (dims := self._dims(node)) and node in self.in_backward and op in _SUMS:
            return Whole.SUMMED
        result = self.through(node)
        if result is None or [result.dim] != dims:
            raise MixedError(node)
        return result

    def _cut_into_singles(self, node: fx.Node, op: Any, x: fx.Node, held: Along) -> Samples:
        if (
            op not in (aten.select, aten.slice, aten.unbind, aten.split, aten.chunk)
            or shape_of(x)[held.dim] != self.count
        ):
            return None
        given = named(node)
        if given["dim"] % len(shape_of(x)) != held.dim or self._dims(node):
            return None
        if isinstance(value(node), list):
            return held if len(value(node)) == self.count else None
        is_one = op is aten.select or shape_of(node)[held.dim] == 1
        return Single((given.get("index") or given.get("start") or 0) % self.count) if is_one else None

    def carried(self, node: fx.Node, index: int, x: fx.Node) -> Along | None:
        held, dims, op = self.found[x], self._dims(node), getattr(node.target, "overloadpacket", node.target)
        if op is not aten.repeat_interleave and signature_of(node):
            return super().carried(node, index, x)
        if not dims or held.dim in _worked_dims(node, op, x, index):
            return None
        grown = shape_of(node)[dims[0]] // shape_of(x)[held.dim] if op is aten.repeat_interleave else 1
        return Along(dims[0], held.run * grown)


def _worked_dims(node: fx.Node, op: Any, x: fx.Node, index: int) -> Iterable[int]:
    """The dims of an input along which an op without a signature combines or moves entries."""
    rank, given = len(shape_of(x)), named(node)
    if op is aten.embedding:  # it is left as ATen's only where it counts how often each id occurs in the batch
        return range(rank)
    if op in _LOOKS_UP:
        return [dim for dim, each in enumerate(given["indices"]) if each is not None] if index == 0 else []
    if op is aten.batch_norm:
        return [dim for dim in range(rank) if given["training"] != (dim == 1)]
    if op in _AFTER_FIRST:
        return range(1 if index == 0 else 0, rank)
    if op in _ON_LAST_TWO:
        return [rank - 2, rank - 1]
    keys = [key for key in ("dim", "dims", "dim1", "dim2", "dimension") if key in given and op not in _DIM_IS_NEW]
    dims = [dim for key in keys for dim in (given[key] if isinstance(given[key], list) else [given[key]])]
    return range(rank) if keys and (not dims or None in dims) else [dim % rank for dim in dims]


def _is_plain_range(node: fx.Node) -> bool:
    while node.target in (aten.reshape.default, aten.expand.default, aten.slice.Tensor, ops.cast):
        node = operands(node)[0]
    return node.target is aten.arange.default or (node.target is aten.arange.start and arguments(node)[0] == 0)
