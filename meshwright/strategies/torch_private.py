"""Every use of torch's private names, so that a torch upgrade is checked in one place."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "make_fx"]

aten = torch.ops.aten

fused_adamw_ = torch._fused_adamw_
cpu_flash_attention = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash_attention = aten._scaled_dot_product_flash_attention.default
cuda_flash_attention_backward = aten._scaled_dot_product_flash_attention_backward.default
cuda_efficient_attention = aten._scaled_dot_product_efficient_attention.default
cuda_efficient_attention_backward = aten._scaled_dot_product_efficient_attention_backward.default
unsafe_view = aten._unsafe_view.default
to_copy = aten._to_copy.default
assert_tensor_metadata = aten._assert_tensor_metadata.default


def mutates(target: Callable[..., Any] | str) -> bool:
    """Whether this is an ATen op that writes to an argument."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def named_arguments(target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults filled in."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(target._schema.arguments)
    }


def compile_to_file(graph: torch.fx.GraphModule, examples: list[Any], threads: int, path: Path) -> None:
    """Compiles a functional graph with Inductor, for exactly these shapes. The file appears whole or not at all."""
    from torch._inductor import standalone_compile

    options = {"config_patches": {"cpp.threads": threads, "compile_threads": 1, "size_asserts": False}}
    artifact = standalone_compile(graph, examples, dynamic_shapes="from_example_inputs", options=options)
    artifact.save(path=str(path), format="binary")


def load_compiled(path: Path) -> Callable[..., Any]:
    from torch._inductor import CompiledArtifact

    return CompiledArtifact.load(path=str(path), format="binary")
