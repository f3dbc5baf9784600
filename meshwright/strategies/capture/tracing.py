"""Runs a copy of the model under the recorder, with the parts of torch that bypass its dispatcher stood in for."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import random
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from torch import Tensor, fx, nn

from meshwright.conf.errors import ConfigError
from meshwright.strategies import torch_private
from meshwright.strategies.capture import custom_backward
from meshwright.strategies.capture.faults import NotCapturedError, refusal, refusing_failures
from meshwright.strategies.capture.guards import Own
from meshwright.strategies.capture.recorder import Recorder
from meshwright.strategies.capture.repeats import Repeats
from meshwright.strategies.capture.sameness import first_difference, same_value
from meshwright.strategies.capture.transformers_hooks import stating_structure
from meshwright.strategies.capture.transformers_recurrences import stating_recurrences
from meshwright.strategies.ir.graph import TensorSpec, ancestors, value
from meshwright.strategies.torch_private import tree_leaves

_NO_HOOKS = "Change the gradient in a torch.autograd.Function"
_MUCH_LATER = 10**6  # calls
_LOSS_NAME = re.compile(r"loss|penalty|(^|_)aux$", re.IGNORECASE)


class NoLogitsError(ConfigError):
    pass


@dataclass(frozen=True)
class TraceSetting:
    """What the model runs under. `low` is the type that `amp` will lower products to, if it is on."""

    device: str = "cpu"
    low: torch.dtype | None = None
    training: bool = True


@dataclass
class Trace:
    """The graph has no output yet, and may have dead nodes. `outputs` has each module's, in the order of their ends."""

    recorder: Recorder
    logits: fx.Node
    outputs: dict[str, fx.Node]
    losses: list[fx.Node]  # what else it gives that looks like a loss, and has a gradient
    needs_targets: bool  # without them, the model does not give every position's logits
    repeats: Repeats

    def unfold(self) -> Self:
        """Gives the layers that repeat another their own nodes."""
        results = self.repeats.unfold(self.outputs)
        self.logits = results.get(self.logits, self.logits)
        self.outputs = {name: results.get(node, node) for name, node in self.outputs.items()}
        self.losses = [results.get(node, node) for node in self.losses]
        return self


def trace(model: nn.Module, batch: int, seq_len: int, setting: TraceSetting) -> Trace:
    """Repeated layers are still folded."""
    _check_parameters(model)
    if targets := inspect.signature(model.forward).parameters.get("targets"):
        with contextlib.suppress(NoLogitsError):
            is_required = targets.default is targets.empty
            return trace_with_targets(model, batch, seq_len, setting, "targets" if is_required else None)
    return trace_with_targets(model, batch, seq_len, setting, "targets" if targets else None)


def trace_with_targets(
    model: nn.Module,
    batch: int,
    seq_len: int,
    setting: TraceSetting,
    name: str | None,
    logits_like: fx.Node | None = None,
) -> Trace:
    """`name` is the argument that takes them, or None to pass none.

    Where the model then keeps its logits to itself, they are found by `logits_like`, those of another trace.
    """
    recorder, outputs = Recorder(setting.low, sys._getframe()), dict[str, fx.Node]()
    named_losses: list[fx.Node] = []
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        twin = _copy_without_values(model, recorder).train(setting.training)
        tokens = recorder.add_input("batch", "tokens", TensorSpec((batch, seq_len), torch.int64).empty())
        given = {name: recorder.add_input("unread", "given_targets", tokens)} if name else {}
        for path, module in twin.named_modules():
            module.register_forward_pre_hook(Own(_enter, recorder, path), prepend=True)
            module.register_forward_hook(Own(_leave, recorder, outputs, path))
        repeats = Repeats(recorder, twin, outputs)
        if logits_like is None:  # which is looked for among unfolded nodes
            repeats.take_over()

        def run() -> list[fx.Node]:
            with (
                refusing_failures(),
                _standing_in(recorder, setting),
                stating_structure(recorder, twin),
                stating_recurrences(recorder, twin),
                recorder.on(),
            ):
                output = twin(tokens, **given)
                named_losses.extend(recorder.node_of(x) for x in _named_losses(output, twin))
                results = [recorder.node_of(x) for x in _tensors(output)]
            hidden = logits_like and same_value(logits_like, results)
            return [hidden, *results] if hidden else results

        state, drawn = _state(twin), _generators()
        returned = run()
        if _generators() != drawn:
            raise refusal(None, "it draws from Python's or NumPy's generator, which a graph would do only once")
        logits = _logits(returned, (batch, seq_len))
        _check_sources(logits)
        by_token = [node for node in returned if value(node).shape == (batch, seq_len)]
        losses = dict.fromkeys((*filter(_is_number, returned), *by_token, *named_losses))
        trained = [node for node in losses if node in recorder.writer.trained]
        traced = Trace(recorder, logits, dict(outputs), trained, bool(name), repeats)
        if changed := [key for key, item in _state(twin).items() if not _is_same(item, state.get(key))]:
            _make_much_later(twin, changed, state)
            later = dataclasses.replace(traced, logits=_logits(run(), (batch, seq_len)))
            if difference := first_difference(traced.unfold().logits, later.unfold().logits):
                attribute = ".".join(filter(None, changed[0]))
                raise refusal(difference, f"it changes {attribute} as it runs. Keep forward free of state")
    return traced


def _check_sources(logits: fx.Node) -> None:
    sources = ancestors([logits])
    if any("unread" in node.meta for node in sources):
        raise refusal(logits, "its logits depend on its targets. Use those for its loss alone")
    for node in sorted(node for node in sources if "drawn_by" in node.meta):
        cause = "draws random numbers, which would differ by layout. Only dropout may"
        raise refusal(node, f"{node.meta['drawn_by']} {cause}")


def _check_parameters(model: nn.Module) -> None:
    for name, each in (*model.named_modules(), *model.named_parameters()):
        if torch_private.has_backward_hooks(each):
            raise refusal(None, f"{name or 'it'} has a backward hook, which a graph cannot keep. {_NO_HOOKS}")
        if isinstance(each, Tensor) and not each.is_floating_point():
            raise refusal(None, f"{name} is {each.dtype}. Keep its numbers in a floating-point parameter")


def _copy_without_values(model: nn.Module, recorder: Recorder) -> nn.Module:
    recorder.buffer_names = {id(buffer): name for name, buffer in model.named_buffers()}
    ready: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for name, weight in model.named_parameters():
        ready[id(weight)] = torch_private.as_parameter(recorder.add_input("parameter", name, weight))
    for module in model.modules():  # each has a dozen empty tables of hooks, which `deepcopy` is slow to make
        tables = (item for item in vars(module).values() if type(item) in (OrderedDict, set) and not item)
        ready.update({id(table): type(table)() for table in tables})
    with refusing_failures():
        return copy.deepcopy(model, ready)


def _enter(recorder: Recorder, name: str, *_: Any) -> None:
    recorder.modules.append(name)


def _leave(recorder: Recorder, outputs: dict[str, fx.Node], name: str, _module: Any, _inputs: Any, output: Any) -> None:
    for tensor in _tensors(output)[:1]:
        if name and (node := recorder.node_of(tensor)).op != "placeholder":
            outputs.pop(name, None)
            outputs[name] = node
    recorder.modules.pop()


def _tensors(output: Any) -> list[Tensor]:
    leaves = (vars(leaf).values() if dataclasses.is_dataclass(leaf) else [leaf] for leaf in tree_leaves(output))
    return [leaf for some in leaves for leaf in some if isinstance(leaf, Tensor)]


def _named_losses(output: Any, model: nn.Module) -> list[Tensor]:
    """Those in its result, and those that its modules keep for a training loop to collect."""
    fields = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
    holders = [output if isinstance(output, Mapping) else fields, *map(vars, model.modules())]
    names = {key for key in set().union(*holders) if _LOSS_NAME.search(str(key))}
    named = [item for holder in holders for key, item in holder.items() if key in names]
    return [x for x in _tensors(named) if isinstance(x, torch_private.FakeTensor)]


def _is_number(node: fx.Node) -> bool:
    return value(node).dim() <= 1


def _logits(returned: list[fx.Node], tokens: tuple[int, int]) -> fx.Node:
    logits = next((node for node in returned if not _is_number(node)), None)
    if logits is None or value(logits).shape[:-1] != tokens:
        shape = tuple(value(logits or returned[0]).shape) if returned else "no such tensor"
        raise NoLogitsError(
            f"The model must map token ids (batch, length) to logits (batch, length, vocabulary), alone or as its "
            f"first result. For {tokens} it gives {shape}."
        )
    return logits


@contextlib.contextmanager
def _standing_in(recorder: Recorder, setting: TraceSetting) -> Iterator[None]:
    """The model's tensors say that they are on the CPU, so a region for the CPU counts for the job's device too."""
    make_region, regions = torch.autocast.__init__, recorder.regions

    def make(region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        make_region(region, device_type, dtype, enabled, cache_enabled)
        region.asked = (device_type, dtype, enabled)

    def enter(region: Any) -> Any:
        # A decorator made its region before the trace.
        device, dtype, enabled = getattr(region, "asked", None) or torch_private.settings_of_region(region)
        region.counts = not enabled or device in ("cpu", setting.device)
        default = setting.low or (torch.float16 if setting.device == "cuda" else torch.bfloat16)
        regions.extend([(dtype or default) if enabled and dtype != torch.float32 else None] * region.counts)
        return region

    def leave(region: Any, *_: Any) -> None:
        del regions[len(regions) - region.counts :]

    def low(*_: Any) -> torch.dtype | None:
        return regions[-1] if regions else setting.low

    def refuse_hook(*_: Any) -> None:
        raise NotCapturedError(f"it puts a hook on a tensor, which a graph cannot keep. {_NO_HOOKS}")

    with (
        mock.patch.multiple(torch.autocast, __init__=make, __enter__=enter, __exit__=leave),
        mock.patch.multiple(
            torch,
            is_autocast_enabled=lambda *_: low() is not None,
            get_autocast_dtype=lambda *_: low() or torch.bfloat16,
        ),
        mock.patch.object(Tensor, "register_hook", refuse_hook),
        torch_private.applying_functions_by(functools.partial(custom_backward.apply, recorder)),
        torch_private.as_if_exporting(),  # libraries then leave out the checks that read values
    ):
        yield


def _generators() -> tuple[Any, ...]:
    return random.getstate(), repr(np.random.get_state(legacy=True)[2:]), np.random.get_state()[1].tobytes()  # type: ignore[index]


def _state(model: nn.Module) -> dict[tuple[str, str], Any]:
    return {
        (path, name): item
        for path, module in model.named_modules()
        for name, item in (*vars(module).items(), *torch_private.own_buffers(module).items())
        if isinstance(item, (int, float, Tensor))
    }


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (not isinstance(now, Tensor) and not isinstance(before, Tensor) and now == before)


def _make_much_later(model: nn.Module, changed: list[tuple[str, str]], before: dict[tuple[str, str], Any]) -> None:
    """A counter may matter only once it has grown."""
    for path, name in changed:
        module = model.get_submodule(path)
        if type(now := getattr(module, name)) is int and before.get((path, name)) == now - 1:
            setattr(module, name, now + _MUCH_LATER)
