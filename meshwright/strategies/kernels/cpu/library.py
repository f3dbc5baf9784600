"""Builds, loads and calls the C++ source files of this folder."""

import ctypes
import functools
import struct
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.strategies.kernels.cache import cached_build, compiler, has_compiler
from meshwright.strategies.kernels.traits import KernelT, Rule, kernel, with_fields

_INSTRUCTIONS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx2", "-mfma", "-mavx512f"]}
_FOLDER = Path(__file__).parent
_TAKE_BF16 = {"causal_attention", "cross_entropy", "gated", "product", "rotary"}
TYPES = (torch.float32, torch.bfloat16)  # of those sources' operands


def run(
    source: str,
    function: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    *reals: float,
    others: Sequence[tuple[Tensor | None, torch.dtype]] = (),
) -> None:
    """The function gets a struct of the addresses, the integers and the doubles, and then the thread count.

    `tensors` are all float32, or all bfloat16 if the source takes that. `others` follow them, each with its type. C++
    would misread any other, so types are checked on meta tensors too, while a plan is made. Nothing runs on those.
    """
    is_narrow = tensors[0].dtype == torch.bfloat16 and source in _TAKE_BF16
    given = [*((x, TYPES[is_narrow]) for x in tensors), *others]
    for x, dtype in given:
        if x is not None and x.dtype != dtype:
            raise TypeError(f"{function} in {source}.cpp takes {dtype}, and was given {x.dtype}")
    if not tensors[0].is_meta:
        addresses = [0 if x is None else x.data_ptr() for x, _ in given]
        packed = struct.pack(f"{len(given)}P{len(integers)}q{len(reals)}d", *addresses, *integers, *reals)
        getattr(_library(source, is_narrow), function)(packed, torch.get_num_threads())


def product_types() -> Sequence[torch.dtype]:
    """Those in which our products and attention replace torch's. Its own use AMX's matrix units for bfloat16."""
    return TYPES[:1] if torch_private.cpu_has_matrix_units() else TYPES


def rows_and_columns(x: Tensor) -> tuple[int, int]:
    shape = x.shape
    return shape[:-1].numel(), shape[-1]


def float_rows(x: Tensor) -> Tensor:
    """In float32, with its last dim's entries side by side."""
    return x.float() if x.stride(-1) == 1 else x.float().contiguous()


def like_each(results: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each result that has a tensor, in that one's type."""
    return [result.to(x.dtype) for result, x in zip(results, tensors, strict=False)]


def sum_in_order(parts: Tensor) -> Tensor:
    """Over the first dim. The order of torch's own sum depends on where an element lies."""
    return functools.reduce(torch.add, parts.unbind())


def can_build(source: str) -> bool:
    """For a kernel that no pass has asked for, and that torch's ops can stand in for. A compiler may lack OpenMP."""
    return has_compiler() and _builds(source, compiler())


@functools.cache
def _builds(source: str, _compiler: str) -> bool:
    try:
        _library(source, False)
    except (subprocess.CalledProcessError, OSError):
        return False
    return True


@functools.cache
def _library(name: str, is_narrow: bool) -> ctypes.CDLL:
    source, capability = _FOLDER / f"{name}.cpp", torch.backends.cpu.get_cpu_capability()
    flags = ["-std=c++17", "-O3", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi", *_INSTRUCTIONS.get(capability, [])]
    if is_narrow:
        flags += ["-DBF16", "-fno-strict-aliasing"]
    if is_narrow and "-mavx512f" in flags and torch_private.cpu_has_bf16_products():
        flags.append("-mavx512bf16")

    def build(path: Path) -> None:
        subprocess.run([compiler(), *flags, str(source), "-o", str(path)], check=True)

    texts = [file.read_text() for file in (source, *sorted(_FOLDER.glob("*.h")))]
    return ctypes.CDLL(str(cached_build((texts, flags), build)))


def native_kernel(cost: Rule, **traits: Any) -> Callable[[KernelT], KernelT]:
    """`kernel`, for one whose arithmetic runs at the processor's peak."""
    return kernel(with_fields(cost, at_peak=True), **traits)
