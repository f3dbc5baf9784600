"""Builds, loads and calls the C++ source files of this folder."""

import ctypes
import functools
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from meshwright.strategies.kernels.cache import cached_build, compiler

_INSTRUCTIONS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx2", "-mfma", "-mavx512f"]}


def run(
    source: str,
    function: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    *reals: float,
    others: Sequence[tuple[Tensor | None, torch.dtype]] = (),
) -> None:
    """The function gets a struct of the addresses, the integers and the doubles, and then the thread count.

    `tensors` are float32, and `others` follow them, each with its type. C++ would misread any other, so types are
    checked on meta tensors too, while a plan is made. Nothing runs on those.
    """
    given = [*((x, torch.float32) for x in tensors), *others]
    for x, dtype in given:
        if x is not None and x.dtype != dtype:
            raise TypeError(f"{function} in {source}.cpp takes {dtype}, and was given {x.dtype}")
    if not tensors[0].is_meta:
        addresses = [0 if x is None else x.data_ptr() for x, _ in given]
        packed = struct.pack(f"{len(given)}P{len(integers)}q{len(reals)}d", *addresses, *integers, *reals)
        getattr(_library(source), function)(packed, torch.get_num_threads())


def rows_and_columns(x: Tensor) -> tuple[int, int]:
    shape = x.shape
    return shape[:-1].numel(), shape[-1]


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    source, header = Path(__file__).with_name(f"{name}.cpp"), Path(__file__).with_name("vectors.h")
    flags = ["-std=c++17", "-O3", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi"]
    flags += _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), [])

    def build(path: Path) -> None:
        subprocess.run([compiler(), *flags, str(source), "-o", str(path)], check=True)

    return ctypes.CDLL(str(cached_build((source.read_text(), header.read_text(), flags), build)))
