"""Refuses a model whose own loss is more than the cross entropy of its logits, which is all that a plan would train.

A loss may be written in any way, so it is not read but run: in float64, from random values in place of the activations
that it shares with the logits.
"""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from meshwright.conf.errors import ConfigError
from meshwright.strategies.capture.faults import where
from meshwright.strategies.capture.tracing import NoLogitsError, Trace, TraceSetting, trace, trace_with_targets
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import ancestors, substituted, value

_TARGET_NAMES = ("targets", "labels", "target", "label", "y", "tgt", "target_ids", "label_ids")
_SHORT = 8  # tokens a sample, so that the logits are few
_TRIES = 3  # each has other ids, as a model may leave out those of its padding
_SAME_SHARE = 1e-10


def check_own_loss(model: nn.Module, traced: Trace, setting: TraceSetting) -> list[str]:
    """A loss that cannot be read is refused too, but for the classes that transformers ships, which get a notice."""
    name, seq_len = _targets_name(model), value(traced.logits).shape[1]
    if name is None and not traced.losses:
        return []
    failure = None
    for length in dict.fromkeys((min(_SHORT, seq_len), seq_len)):  # a model may take only its own length
        try:
            whole = _with_its_loss(model, length, setting, name)
        except ConfigError as error:
            failure = error
            continue
        _refuse_extra_losses(whole)
        return []
    _refuse_extra_losses(traced)
    if not _is_shipped(model):
        raise ConfigError(
            "The model's own loss could not be read, so it may be more than the cross entropy of its logits, which is "
            f"all that would be trained. Set loss.ignore_own=true to train the cross entropy alone. {failure}"
        )
    return [f"The cross entropy of the logits is trained, as the model's own loss could not be read. {failure}"]


def _with_its_loss(model: nn.Module, length: int, setting: TraceSetting, name: str | None) -> Trace:
    try:
        return trace_with_targets(model, 2, length, setting, name)
    except NoLogitsError:  # given targets, it returns its loss alone
        return trace_with_targets(model, 2, length, setting, name, trace(model, 2, length, setting).unfold().logits)


def _is_shipped(model: nn.Module) -> bool:
    return getattr(inspect.unwrap(model.forward), "__module__", "").startswith("transformers.")


def _targets_name(model: nn.Module) -> str | None:
    """The argument that makes it compute a loss. None if there is none, or if that loss is known."""
    forward: Any = inspect.unwrap(model.forward)
    if _is_shipped(model) and "loss_function" in forward.__code__.co_names:
        return None  # the library's cross entropy; what a family adds to it is `loss.balance` or `loss.z`
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    if named := [name for name in _TARGET_NAMES if any(each.name == name for each in parameters)]:
        return named[0]
    passes_on = hasattr(model, "config_class") and any(each.kind is each.VAR_KEYWORD for each in parameters)
    return "labels" if passes_on else None


def _refuse_extra_losses(traced: Trace) -> None:
    if traced.losses:
        traced.unfold()
    for loss in traced.losses:
        if not any(_is_cross_entropy(traced, loss, attempt) for attempt in range(_TRIES)):
            raise ConfigError(
                f"The model has a loss of its own: {where(loss)}it computes more than the cross entropy of its logits, "
                "and that would not be trained. Set loss.ignore_own=true to train without it; loss.z and loss.balance "
                "add the usual terms. If the value is only for logging, detach it."
            )


def _is_cross_entropy(traced: Trace, loss: fx.Node, attempt: int) -> bool:
    """Whether it is one multiple of the cross entropy, as a sum or a mean is, on two draws of values."""
    shape, generator = value(traced.logits).shape, torch.Generator().manual_seed(attempt)
    tokens, targets = (torch.randint(2, (2, *shape[:2]), generator=generator) + 2 * attempt) % shape[-1]
    shares = []
    for _ in range(2):
        try:
            own, logits = _run(traced, loss, tokens, targets, generator)
        except (RuntimeError, IndexError):  # it is no function of the logits and the targets alone
            return False
        readings = ((logits, targets), (logits[:, :-1], targets[:, 1:]), (logits[:, :-1], tokens[:, 1:]))
        shares.append([float(own.sum() / F.cross_entropy(x.flatten(0, 1), ids.flatten())) for x, ids in readings])
    return any(math.isclose(*pair, rel_tol=_SAME_SHARE) for pair in zip(*shares, strict=True))


def _run(
    traced: Trace, loss: fx.Node, tokens: Tensor, targets: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The loss and the logits."""
    writer, shared = traced.recorder.writer, ancestors([loss]) & ancestors([traced.logits])

    def is_drawn(node: fx.Node) -> bool:
        is_activation = node in shared and node in writer.trained and isinstance(value(node), Tensor)
        return is_activation or "parameter" in node.meta

    roots = [node for node in (loss, traced.logits) if not is_drawn(node)]
    computed = ancestors(roots, within=lambda node: not is_drawn(node))
    found: dict[fx.Node, Any] = {}
    for node in sorted({loss, traced.logits, *computed, *_inputs_of(computed)}):
        if is_drawn(node):
            found[node] = torch.rand(value(node).shape, dtype=torch.float64, generator=generator)
        elif "constant" in node.meta:
            found[node] = _widened(writer.constants.values[node.meta["constant"]])
        elif node.op == "placeholder":
            found[node] = (tokens if "batch" in node.meta else targets).clone()
        elif node.target in ops.GRADIENT_MARKS:
            found[node] = found[node.all_input_nodes[0]]
        else:
            args, kwargs = fx.node.map_aggregate(substituted(node, found.__getitem__), _widened)
            found[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return found[loss], found[traced.logits]


def _inputs_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return {x for node in nodes for x in node.all_input_nodes}


def _widened(item: Any) -> Any:
    """An argument, for a call in float64 on the CPU."""
    if isinstance(item, torch.dtype) and item.is_floating_point:
        return torch.float64
    if isinstance(item, Tensor) and item.is_floating_point():
        return item.double()
    return torch.device("cpu") if isinstance(item, torch.device) else item
