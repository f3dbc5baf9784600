"""Has a `transformers` model state its attention and its experts, through the hooks that the library offers."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from meshwright.strategies.capture.recorder import Recorder
from meshwright.strategies.capture.transformers_experts import mixture

_IMPLEMENTATIONS = ("sdpa", "eager")
# Arguments that an attention function gets, and that the mask has already accounted for or that change nothing.
_HARMLESS = {
    *("sliding_window", "position_ids", "cache_position", "use_cache", "is_causal", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


@contextlib.contextmanager
def stating_structure(recorder: Recorder, model: nn.Module) -> Iterator[None]:
    """Masks are still built, for a model that reads or changes them. Where none does, they are pruned."""
    library = sys.modules.get("transformers.modeling_utils")
    models = [each for each in model.modules() if library and isinstance(each, library.PreTrainedModel)]
    if library is None or not models:
        yield
        return
    from transformers import masking_utils
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    # Only these promise that their own eager attention is one that any other implementation may replace.
    replaceable = all(getattr(each, "_supports_attention_backend", False) for each in models)
    masks, functions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, library.ALL_ATTENTION_FUNCTIONS

    def holds_data(tensor: Tensor | None = None) -> bool:
        if not isinstance(tensor, Tensor):
            return True
        node = recorder.node_of(tensor)
        with recorder.writing():
            return recorder.writer.constants.work_out(node) is None

    with contextlib.ExitStack() as stack:
        # While it is traced, the library would take plain positions for packed documents, without looking.
        stack.enter_context(mock.patch.object(masking_utils, "is_tracing", holds_data, create=True))
        for name in _IMPLEMENTATIONS:
            _replace(stack, masks, name, functools.partial(_mask, recorder, masks[name]))
            if name == "sdpa" or replaceable:
                _replace(stack, functions, name, functools.partial(_attention, recorder, functions.get(name)))
        for name in ("eager", *ALL_EXPERTS_FUNCTIONS):
            _replace(stack, ALL_EXPERTS_FUNCTIONS, name, functools.partial(mixture, recorder))
        yield


def _replace(stack: contextlib.ExitStack, interface: Any, name: str, function: Callable[..., Any]) -> None:
    before = interface.get(name)

    def restore() -> None:
        del interface[name]
        if interface.get(name) is not before:
            interface[name] = before

    interface[name] = function
    stack.callback(restore)


def _mask(recorder: Recorder, theirs: Callable[..., Any], **given: Any) -> Tensor | None:
    mask = theirs(**given)
    if mask is not None and mask.shape[-1] == mask.shape[-2] and (reach := _reach(mask.shape[-1], given)):
        recorder.writer.constants.reaches[recorder.node_of(mask)] = reach
    return mask


def _reach(length: int, given: dict[str, Any]) -> int | None:
    from transformers.masking_utils import causal_mask_function

    function, size, padding = given.get("mask_function"), given.get("local_size"), given.get("attention_mask")
    if padding is not None and (sys.modules["transformers.masking_utils"].is_tracing(padding) or not padding.all()):
        return None
    if function is causal_mask_function:
        return length
    if function is None or size is None or not given.get("allow_is_causal_skip"):  # something is laid over it
        return None
    if size >= length:
        return length
    # It is a sliding window or chunks, and only a window lets a chunk's first query see earlier keys.
    return size if function(*map(torch.tensor, (0, 0, size, 1))) else None


def _attention(
    recorder: Recorder,
    theirs: Callable[..., Any] | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *more: Any,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """`theirs` is None for eager attention, which each model defines for itself, and which alone has caps and sinks."""
    known = {"dropout", "scaling", *_HARMLESS, *(() if theirs else ("softcap", "s_aux"))}
    unknown = [name for name, item in given.items() if item is not None and name not in known]
    if more or unknown or attention_mask is None or attention_mask.shape[-1] != key.shape[-2]:
        theirs = theirs or sys.modules[type(module).__module__].eager_attention_forward
        return theirs(module, query, key, value, attention_mask, *more, **given)
    qkv, mask = [recorder.node_of(x) for x in (query, key, value)], recorder.node_of(attention_mask)
    sinks = None if given.get("s_aux") is None else recorder.node_of(given["s_aux"])
    rate = given.get("dropout", 0.0) if theirs or module.training else 0.0
    with recorder.writing():
        writer = recorder.writer
        node = writer.attention(qkv, mask, False, given.get("scaling"), rate, softcap=given.get("softcap"), sinks=sinks)
        node = node if torch.is_grad_enabled() else writer.detach(node)
    return recorder.tensor_for(node).transpose(1, 2).contiguous(), None
