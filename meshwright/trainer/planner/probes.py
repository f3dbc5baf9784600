"""Small timed kernels and messages, and the rates that fit them."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.strategies.cost.calls import Strided, cost_of_call
from meshwright.strategies.cost.machine import LinkRate, Rate, amounts, rate_name
from meshwright.strategies.ir.graph import META
from meshwright.strategies.ir.mesh import WORLD, stage_group
from meshwright.strategies.ir.stage_graph import Gpu
from meshwright.strategies.kernels import gradients
from meshwright.strategies.kernels.traits import Work, traffic
from meshwright.strategies.operators.attention import choose_kernels
from meshwright.strategies.torch_private import aten
from meshwright.trainer.transport.protocol import Transport

_WARM_BYTES = 2**19  # a step finds operands this small, and the code that it runs often, in the cache
MESSAGE_BYTES = (2**12, 2**17, 2**20, 2**23)
_TERMS = {"product": 3, "attention": 2, "attention_backward": 2}  # of a Rate; the samples cannot tell more apart
_GPU_SCALE = 8  # a GPU needs larger shapes to be kept busy


class Sample(NamedTuple):
    kernel: Callable[..., Any]
    args: tuple[Any, ...]


def _samples(kind: str, device: torch.device) -> Iterator[Sample]:
    """For a kind of device, with tensors on that or on meta."""
    scale, gpu = (_GPU_SCALE, Gpu(Gpu.capability_here() or 8.0, deterministic=False)) if kind == "cuda" else (1, None)

    def make(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(shape, 0.01, dtype=dtype, device=device)

    yield Sample(aten.transpose.int, (make(8, 8), 0, 1))
    for rows, width in ((8, 64), (128, 128), (512, 384), (1024, 1536)):
        x, weight = make(rows * scale**2, width), make(width)
        yield Sample(aten.add.Tensor, (x, x.clone()))
        yield Sample(aten.mul_.Tensor, (x, torch.ones_like(x)))
        yield Sample(aten.native_layer_norm.default, (x, [width], weight, weight, 1e-5))
        yield Sample(aten.sigmoid.default, (x,))
        yield Sample(_update, ([x.clone() for _ in range(4)], make() + 1))
    shapes = [(16, 64, 64), (128, 128, 128), (128, 128, 512), (512, 384, 384), (48, 512, 8192), (256, 768, 1536)]
    for dtype in (torch.float32, torch.float16 if gpu and gpu.capability < 8 else torch.bfloat16):
        slow = dtype.itemsize == 2 and kind == "cpu" and not torch_private.cpu_has_bf16_products()  # it is emulated
        for rows, inner, outer in (np.array(shapes[:2] if slow else shapes) * scale).tolist():
            x, y, weight = (make(*shape, dtype=dtype) for shape in ((rows, inner), (rows, outer), (outer, inner)))
            yield Sample(aten.linear.default, (x, weight, None))
            yield Sample(aten.matmul.default, (y, weight))
            yield Sample(gradients.add_weight_gradient_, (weight.clone(), y, x))
        for batch, length, heads, width in [(1, 16, 2, 32), (2, 64, 4, 32), (1, 256, 4, 64)][: 2 if slow else 3]:
            qkv = [make(batch * scale, length * scale, heads, width, dtype=dtype).transpose(1, 2) for _ in range(3)]
            forward, backward = choose_kernels(gpu, qkv, masked=False, causal=True, structure=set())
            yield Sample(forward, (qkv, None, True, None))
            yield Sample(backward, (qkv[0], qkv, list(forward(qkv, None, True, None)), None, True, None))


def _update(state: list[Tensor], step: Tensor) -> None:
    options: dict[str, Any] = {"lr": 0.0, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8}
    weights, gradient, first, second = ([x] for x in state)
    torch_private.fused_adamw_(weights, gradient, first, second, [], [step], **options, amsgrad=False, maximize=False)


def _layouts(tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return tuple(map(_layouts, tree))
    return Strided.of(tree) if isinstance(tree, Tensor) else tree


def _seconds(call: Callable[[], object], device: torch.device, batch: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(batch):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - started) / batch


class KernelTimer:
    """Samples take turns, so all see the same changes of speed, and a cold cache. The first round warms up."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._samples = device, list(_samples(device.type, device))
        self._timed: list[list[float]] = [[] for _ in self._samples]

    def run_round(self) -> None:
        for (kernel, args), seconds in zip(self._samples, self._timed, strict=True):
            if traffic(args) < _WARM_BYTES:
                kernel(*args)
            seconds.append(_seconds(partial(kernel, *args), self._device, 8 if self._device.type == "cuda" else 1))

    def medians(self) -> list[float]:
        return [statistics.median(seconds[1:]) for seconds in self._timed]


def fit_rates(kind: str, timed: Sequence[float]) -> dict[str, Rate]:
    """A sample's time goes to its one real kernel, less the views around that."""
    call, rows = timed[0], defaultdict(list)
    for (kernel, args), seconds in list(zip(_samples(kind, META), timed, strict=True))[1:]:
        layouts = _layouts(args)
        if kernel is _update:
            work: Sequence[Work] = [Work("update", bytes=7 * layouts[0][0].bytes)]
        else:
            work = cost_of_call(kernel, layouts).work
        main = max(work, key=lambda each: (each.flops, each.bytes))
        terms = amounts(main)[: _TERMS.get(main.kind, 4)]
        rows[rate_name(main)].append((terms, max(seconds - call * (len(work) - 1), seconds / 2)))
    return {"call": Rate(call)} | {name: Rate(*_fit(points)) for name, points in rows.items()}


def time_messages(transport: Transport, device: torch.device, rounds: int) -> dict[str, LinkRate]:
    """Between two ranks on two stages. Some work precedes each call, as a peer that has gone to sleep costs more."""
    filler, points = torch.ones(128, 128, device=device), defaultdict(list)
    for size in MESSAGE_BYTES:
        x, received = torch.zeros(2, 2, size // 8, device=device)
        calls = {  # with the share of the tensor that each rank sends, and how many passes that takes
            "all_reduce": (partial(_wait, transport.all_reduce, x, WORLD), 1 / 2, 2),
            "all_gather": (partial(_wait, transport.all_gather, x[0], WORLD, 2), 1 / 2, 1),
            "reduce_scatter": (partial(_wait, transport.reduce_scatter, x, WORLD), 1 / 2, 1),
            "send": (partial(_swap, transport, x, received), 1, 1),
        }
        for name, (call, share, passes) in calls.items():
            seconds = []
            for _ in range(rounds if size < MESSAGE_BYTES[-1] else rounds // 2):
                filler.mm(filler)
                seconds.append(_seconds(call, device))
            points[name].append(((1, size * share), statistics.mean(sorted(seconds)[:-1]) / passes))
    return {name: LinkRate(*_fit(found)) for name, found in points.items()}


def _wait(start: Callable[..., Any], *args: Any) -> None:
    start(*args).wait()


def _swap(transport: Transport, x: Tensor, received: Tensor) -> None:
    for pending in transport.exchange(stage_group((0, 1)), [x], [received]):
        pending.wait()


def _fit(points: Sequence[tuple[Sequence[float], float]]) -> list[float]:
    """The weights, none negative, with the least squared relative error. Few enough to try every subset."""
    features = np.array([np.array(row) / seconds for row, seconds in points])
    scale, best = np.maximum(features.max(0), 1e-30), (np.inf, np.zeros(features.shape[1]))
    for used in itertools.product((0, 1), repeat=features.shape[1]):
        weights = np.linalg.lstsq(features / scale * used, np.ones(len(points)), rcond=None)[0] * used / scale
        if (weights >= 0).all() and (error := np.square(features @ weights - 1).sum()) < best[0]:
            best = error, weights
    return best[1].tolist()
