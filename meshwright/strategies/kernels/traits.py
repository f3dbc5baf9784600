"""What the compiler must know of a kernel, which states it with `@kernel` where it is defined."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
KernelT = TypeVar("KernelT", bound=Callable[..., Any])
Kind = Literal["call", "wait", "stream", "normalise", "update", "copy", "product", "attention", "attention_backward"]


class Work(NamedTuple):
    """Kernels of one kind share a rate. A `call` starts no kernel, and in a `wait` the host reads from the device."""

    kind: Kind
    flops: float = 0
    bytes: float = 0
    itemsize: int = 4
    scores: int = 0  # attention's length x length entries
    head_dim: int = 0
    experts: int = 0  # that a grouped product serves
    rows: int = 0  # of all those experts
    for_hopper: bool = False  # attention that uses the instructions of compute capability 9
    at_peak: bool = False  # a CPU's native arithmetic, whose rate is the processor's and not that of torch's BLAS


Rule = Callable[[Sequence[Any], Any], Work]  # from a call's arguments and its result, as meta tensors
Steps = Callable[[Work, Sequence[Any], Sequence[Work]], list[Work]]  # from that work, the arguments and the ATen ops'
Fits = Callable[[float | None, torch.dtype, torch.dtype], bool]  # from a GPU's capability, a term's type and its sum's

COSTS: dict[Any, Rule] = {}
STEPS: dict[Any, Steps] = {}
FRESH: set[Any] = set()
IN_PLACE: dict[Any, Any] = {}
ADDING: defaultdict[Any, list[tuple[Any, Fits]]] = defaultdict(list)
REPEATS = ContextVar("repeats", default=1)
_SAMPLED_TURNS = 4


def kernel(
    cost: Rule | None = None,
    *,
    steps: Steps | None = None,
    fresh: bool = False,
    in_place_of: Any = None,
    adds: Any = None,
    fits: Fits = lambda _, term, total: term == total,
) -> Callable[[KernelT], KernelT]:
    """Without a `cost`, a kernel costs what the ATen ops cost that it calls on meta tensors. With `steps`, it
    costs some of both.

    A `fresh` one's results share memory with nothing else. One `in_place_of` another does the same, and overwrites its
    first argument. One that `adds` another adds that one's result to its first argument, wherever it `fits`.
    """

    def register(function: KernelT) -> KernelT:
        if cost is not None:
            COSTS[function] = cost
        if steps is not None:
            STEPS[function] = steps
        if fresh:
            FRESH.add(function)
        if in_place_of is not None:
            IN_PLACE[in_place_of] = function
        if adds is not None:
            ADDING[adds].insert(0, (function, fits))  # a special form comes after the plain one, and wins
        return function

    return register


def sampled(turns: range) -> Iterator[int]:
    """A few turns of a kernel's loop on meta tensors, each of which is costed for the `REPEATS` around it.

    The last two come whole, as a loop's last turns need the most memory.
    """
    earlier = turns[:-2]
    size = max(1, math.ceil(len(earlier) / _SAMPLED_TURNS))
    for first in range(0, len(earlier), size):
        run = earlier[first : first + size]
        REPEATS.set(len(run))
        yield run[len(run) // 2]
    REPEATS.set(1)
    yield from turns[-2:]


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from tensors_in(item)


def traffic(*trees: Any) -> int:
    """The bytes of these tensors. A broadcast dim is read once."""
    return sum(
        math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride) * x.element_size()
        for x in tensors_in(trees)
    )


def with_fields(cost: Rule, **fields: Any) -> Rule:
    return lambda args, result: cost(args, result)._replace(**fields)


def planned_on_host(calls: int, kernels: int) -> Callable[[KernelT], KernelT]:
    """For a kernel that waits for counts, and then makes about so many small calls and kernels of them."""
    return kernel(
        lambda *_: Work("wait"), steps=lambda wait, *_: [wait, *[Work("call")] * calls, *[Work("stream")] * kernels]
    )


def stream(args: Sequence[Any], result: Any) -> Work:
    """The default: every input is read once, and every output written once."""
    return Work("stream", bytes=traffic(args, result))


def normalise(args: Sequence[Any], result: Any) -> Work:
    return Work("normalise", bytes=traffic(args, result))


def product(flops: Callable[..., float]) -> Rule:
    """`flops` gets the call's result, and then its arguments."""

    def rule(args: Sequence[Any], result: Any) -> Work:
        itemsize = min((x.element_size() for x in tensors_in(args) if x.is_floating_point()), default=4)
        return Work("product", flops(result, *args), traffic(args, result), itemsize)

    return rule


plain_product = product(lambda result, x, *_: 2 * result.numel() * x.shape[-1])
