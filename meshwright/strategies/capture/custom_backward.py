"""Records a `torch.autograd.Function`: its forward without gradient, and its own backward beside it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from meshwright.strategies.capture import writes
from meshwright.strategies.capture.recorder import Recorder
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import value
from meshwright.strategies.torch_private import checkpoint_input_saver


class _Context:
    """Stands in for autograd's `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.dirty: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Only forward-mode differentiation reads them."""

    def set_materialize_grads(self, value: bool) -> None:
        """A result that is not used always gets zeros, which every backward takes."""


def apply(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function is CheckpointFunction:  # it saves memory and changes no gradient
        return args[0](*args[2:])
    writer = recorder.writer
    inputs = [recorder.node_of(x) if isinstance(x, Tensor) else None for x in (*args, *kwargs.values())]
    context = _Context(tuple(torch.is_grad_enabled() and node in writer.trained for node in inputs))
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            returned = function.forward(context, *args, **kwargs)
        else:
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, (*args, *kwargs.values()), returned)
    if function is checkpoint_input_saver or not any(context.needs_input_grad):
        return returned
    results = list(returned) if isinstance(returned, tuple) else [returned]
    values = {index: recorder.node_of(x) for index, x in enumerate(results) if isinstance(x, Tensor)}
    with recorder.writing():
        values = {index: writer.detach(node) for index, node in values.items()}
        incoming = {index: writer.call(ops.incoming_gradient, node) for index, node in values.items()}
    seeds = [recorder.tensor_for(incoming[index]) if index in incoming else None for index in range(len(results))]
    with torch.no_grad():
        found = function.backward(context, *seeds)
    found = found if isinstance(found, tuple) else (found,)
    if len(found) < len(inputs):
        raise ValueError(f"{function.__name__}.backward returns {len(found)} gradients for {len(inputs)} inputs")
    outgoing = []
    for x, needed, gradient in zip(inputs, context.needs_input_grad, found, strict=False):
        if x is not None and needed and gradient is not None:
            node = recorder.node_of(gradient.sum_to_size(value(x).shape))
            with recorder.writing():
                outgoing.append(writer.call(ops.outgoing_gradient, x, node))
    for index, node in values.items():
        result = results[index]
        with recorder.writing():
            if not any(result is each for each in context.non_differentiable):
                node = writer.call(ops.custom_backward, node, incoming[index], outgoing)
            if any(result is each for each in context.dirty):
                writes.write(writer, recorder.tracked(result), node, with_gradient=True)
                continue
        results[index] = recorder.tensor_for(node)
    return tuple(results) if isinstance(returned, tuple) else results[0]
