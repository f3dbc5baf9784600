"""Every use of torch's private names, so that a torch upgrade is checked in one place."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as active_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "active_modes",
    "make_fx",
    "tree_leaves",
    "tree_map_only",
]

aten = torch.ops.aten

cpu_has_bf16_products = torch.cpu._is_avx512_bf16_supported
cpu_has_matrix_units = torch.cpu._is_amx_tile_supported
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_
cpu_flash_attention = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash_attention = aten._flash_attention_forward.default
cuda_flash_attention_backward = aten._flash_attention_backward.default
cudnn_attention = aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward.default
cuda_efficient_attention = aten._scaled_dot_product_efficient_attention.default
cuda_efficient_attention_backward = aten._scaled_dot_product_efficient_attention_backward.default
unsafe_view = aten._unsafe_view.default
to_copy = aten._to_copy.default
lazy_conj = aten._conj.default
lazy_neg = aten._neg_view.default
replaces_data = aten._has_compatible_shallow_copy_type.default  # what `x.data = y` asks first
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_modes = torch._C._DisableTorchDispatch  # quicker than `outside_modes`, but no op may take a FakeTensor
checkpoint_input_saver = getattr(checkpoint, "_NoopSaveInputs", None)  # torch 2.11 has it, and 2.13 does not
_FLEX_OPTIONS = {  # what the public function fills in for training, and never its kernel for decoding
    **dict.fromkeys(("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "OUTPUT_MAX"), False),
    **{"WRITE_DQ": True, "OUTPUT_LOGSUMEXP": True, "BACKEND": "TRITON"},
}
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Takes the dispatch modes off for a while. Torch's own way also looks for those of `export`, which is slow."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


@functools.lru_cache(maxsize=4096)
def mutates(target: Callable[..., Any] | str) -> bool:
    """Whether this is an ATen op that writes to an argument."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def named_arguments(target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults filled in."""
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, (name, default) in enumerate(_defaults(target))
    }


@functools.cache
def _defaults(target: OpOverload) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in target._schema.arguments]


def input_types(target: OpOverload) -> list[str]:
    return [str(argument.type) for argument in target._schema.arguments if not argument.is_out]


def has_autocast_rule(target: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(target.name(), key) for key in ("AutocastCPU", "AutocastCUDA"))


def settings_of_region(region: torch.autocast) -> tuple[str, torch.dtype | None, bool]:
    return region.device, region.fast_dtype, region._enabled


def set_arguments(node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Several times as quick as assigning to `node.args` and `node.kwargs`."""
    node._update_args_kwargs(args, kwargs)


def share_memory(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.untyped_storage()._cdata == y.untyped_storage()._cdata


def as_parameter(x: torch.Tensor) -> torch.Tensor:
    """The same tensor, which modules now take for a parameter."""
    x._is_param = True
    return x


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def has_backward_hooks(x: torch.Tensor | torch.nn.Module) -> bool:
    names = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    return any(getattr(x, name, None) for name in names)


def applying_functions_by(apply: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside, `SomeFunction.apply(...)` calls `apply(SomeFunction, ...)`, even where it was looked up earlier."""
    stand_in = classmethod(lambda function, *args, **kwargs: apply(function, *args, **kwargs))
    return mock.patch.object(torch.autograd.function._SingleLevelFunction, "apply", stand_in)


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    with mock.patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True):
        yield


def flex_forward(
    qkv: Sequence[torch.Tensor], score_mod: Any, blocks: Any, masking: tuple[torch.Tensor, ...], scale: float
) -> Sequence[torch.Tensor]:
    """FlexAttention's output and its log-sum-exp in base 2. The mask's function gets `masking` after its indices."""
    from torch._higher_order_ops.flex_attention import flex_attention

    q, k, v = qkv
    return flex_attention(q, k, v, score_mod, blocks.as_tuple(), scale, dict(_FLEX_OPTIONS), (), masking)[:2]


def flex_backward(
    gradient: torch.Tensor,
    qkv: Sequence[torch.Tensor],
    saved: Sequence[torch.Tensor],
    score_mod: Any,
    pulled_back: Any,
    blocks: Any,
    masking: tuple[torch.Tensor, ...],
    scale: float,
) -> Sequence[torch.Tensor]:
    """The public function offers this only through autograd."""
    from torch._higher_order_ops.flex_attention import flex_attention_backward

    (q, k, v), (out, log_sums) = qkv, saved
    tensors = q, k, v, out, log_sums, gradient, torch.zeros_like(log_sums)
    rest = blocks.as_tuple(), scale, dict(_FLEX_OPTIONS), (), masking
    return flex_attention_backward(*tensors, score_mod, pulled_back, *rest)[:3]


def compile_to_file(graph: torch.fx.GraphModule, examples: list[Any], threads: int, path: Path) -> None:
    """Compiles a functional graph with Inductor, for exactly these shapes. The file appears whole or not at all."""
    from torch._inductor import standalone_compile

    options = {"config_patches": _inductor_settings(threads)}
    artifact = standalone_compile(graph, examples, dynamic_shapes="from_example_inputs", options=options)
    artifact.save(path=str(path), format="binary")


def compile_for_any_rows(function: Callable[..., Any], threads: int) -> Callable[..., Any]:
    """Compiles at its first call, with every input's first dim left open. torch checks each call's other sizes.

    Left to itself, torch would take all regions for one function, and open every dim in which two of them differ. A
    kernel would then divide in 64 bits to find each element's row.
    """
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=_inductor_settings(threads))

    def call(*inputs: torch.Tensor) -> Any:
        dense = [x.contiguous().detach() for x in inputs]
        for x in dense:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled(*dense)

    return call


def _inductor_settings(threads: int) -> dict[str, Any]:
    """`deterministic` keeps it from choosing a reduction by timing, in which two ranks or two runs could differ.

    The parts of a `cat` that take arithmetic are written each to its place. One elementwise kernel for them all would
    work out every part for every element, and keep one.
    """
    return {
        "cpp.threads": threads,
        "compile_threads": 1,
        "size_asserts": False,
        "deterministic": True,
        "max_complex_pointwise_cat_inputs": 0,
    }


def load_compiled(path: Path) -> Callable[..., Any]:
    from torch._inductor import CompiledArtifact

    return CompiledArtifact.load(path=str(path), format="binary")
