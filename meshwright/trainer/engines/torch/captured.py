"""A step captured as a CUDA graph."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

ResultT = TypeVar("ResultT")
Inputs = dict[str, Tensor]


class CapturedStep(Generic[ResultT]):
    """Replays `run` on fresh inputs. Every replay overwrites the tensors that the last one returned."""

    def __init__(self, run: Callable[[Inputs], ResultT], example: Inputs, device: torch.device) -> None:
        """`run` must have run once already, so that its libraries have set themselves up. Capturing runs nothing."""
        self._inputs = {name: x.to(device, copy=True) for name, x in example.items()}
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # NCCL's watchdog thread calls CUDA
            self._result = run(self._inputs)

    def __call__(self, inputs: Inputs) -> ResultT:
        for name, x in inputs.items():
            self._inputs[name].copy_(x, non_blocking=True)
        self._graph.replay()
        return self._result
