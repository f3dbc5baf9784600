"""Makes a constructor's large tensors on the meta device, and notes which of them need their values after all.

`nn.Parameter(torch.randn(shape) * 0.02)` has its memory before any module hears of it, so it is caught where it begins.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.strategies.torch_private import (
    OpOverload,
    TorchDispatchMode,
    aten,
    mutates,
    tree_leaves,
    tree_map_only,
    without_modes,
)

LARGE = 2**20  # elements. A tensor of at most that many is made, and dropped again if it is not needed.
_MAKERS = {
    *(aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full, aten.eye),
    *(aten.rand, aten.randn, aten.randint, aten.normal),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.repeat),
}


class Making(NamedTuple):
    """One call that makes a large tensor. It is the same in every run of the constructor."""

    op: str
    shape: tuple[int, ...]
    place: int  # how many parameters came before it
    repeat: int  # how many such calls there have been since the last of them

    @property
    def kind(self) -> "Kind":
        return self.op, self.shape


Kind = tuple[str, tuple[int, ...]]


class Deferring(TorchDispatchMode):
    """Only the calls that are `wanted`, themselves or by their kind, give values."""

    def __init__(self, wanted: Collection[Making | Kind]) -> None:
        super().__init__()
        self.place = 0
        self.missed: set[Making] = set()  # what a tensor with values should have been made of
        self._wanted, self._counts = wanted, Counter[tuple[Kind, int]]()
        self._sources = WeakIdKeyDictionary()  # by storage, which views share
        self._stand_ins = WeakIdKeyDictionary()  # the storages of parameters

    def sources_of(self, tensors: Iterable[Tensor]) -> frozenset[Making]:
        storages = (x.untyped_storage() for x in tensors if x.is_meta)
        return frozenset().union(*(self._sources.get(storage, ()) for storage in storages))

    def stand_in_for(self, weight: nn.Parameter) -> nn.Parameter:
        with without_modes():  # several times as quick as `empty_like` under this mode
            like = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")
            stand_in = nn.Parameter(like, weight.requires_grad)
        self._stand_ins[stand_in.untyped_storage()] = True
        self._note(stand_in, self.sources_of([weight]))
        return stand_in

    def _note(self, tensor: Tensor, sources: frozenset[Making]) -> None:
        if sources and tensor.is_meta:
            self._sources[tensor.untyped_storage()] = sources

    def in_use(self, apart_from: Iterable[Tensor] = ()) -> set[Making]:
        """The sources of every tensor that something still refers to, other than as a parameter."""
        known = {*map(id, self._stand_ins), *(id(x.untyped_storage()) for x in apart_from)}
        return {each for storage, sources in self._sources.items() if id(storage) not in known for each in sources}

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        sources = self.sources_of(tensors)
        if not sources:
            makes = op.overloadpacket in _MAKERS and not mutates(op) and not any(x.is_meta for x in tensors)
            return self._make(op, args, kwargs) if makes else op(*args, **kwargs)
        written = kwargs.get("out", args[0]) if mutates(op) else None
        if isinstance(written, Tensor) and not written.is_meta:
            self.missed |= sources
            return written
        result = _on_meta(op, args, kwargs)
        for x in tree_leaves(result):
            if isinstance(x, Tensor):
                self._note(x, sources)
        return result

    def _make(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if _most_elements(op, args) <= LARGE:
            return op(*args, **kwargs)
        stand_in = _on_meta(op, args, kwargs if isinstance(args[0], Tensor) else kwargs | {"device": "meta"})
        kind = (str(op), tuple(stand_in.shape))
        making = Making(*kind, self.place, self._counts[kind, self.place])
        self._counts[kind, self.place] += 1
        if making in self._wanted or kind in self._wanted:
            return op(*args, **kwargs)
        self._note(stand_in, frozenset([making]))
        return stand_in


def _most_elements(op: OpOverload, args: Any) -> int:
    if op.overloadpacket is aten.eye:
        return args[0] * args[-1]
    shape = next((each for each in args if isinstance(each, list | tuple)), ())
    return math.prod(shape) * (args[0].numel() if op.overloadpacket is aten.repeat else 1)


def _on_meta(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda x: x if x.is_meta else x.to("meta"), (args, kwargs))
    return op(*args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))
