"""Regions: runs of ops that torch's native compiler turns into fused kernels."""

import functools
import hashlib
import importlib.util
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from meshwright.strategies import torch_private
from meshwright.strategies.ir.graph import META, Builder, TensorSpec, site, value
from meshwright.strategies.kernels.cache import cached_build, compiler, has_compiler
from meshwright.strategies.kernels.traits import COSTS, Work
from meshwright.strategies.partition.codegen import SourceWriter, global_names

_loaded: dict[tuple[str, str, int], Callable[..., Any]] = {}


def missing_compiler(device: str) -> str | None:
    if not has_compiler():
        return f"it needs a C++ compiler, and {compiler()} was not found. Install one, set CXX, or disable the pass."
    if device == "cuda" and torch.cuda.is_available() and importlib.util.find_spec("triton") is None:
        return "it needs Triton on a GPU. Install triton, or use passes=default."
    return None


@dataclass(frozen=True)
class Region:
    """Equal regions, as in identical layers, have one name and compile once. Calling one only gives its shapes."""

    label: str
    source: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    kernels: Mapping[str, Callable[..., Any]] = field(compare=False, repr=False)
    any_rows: bool = False  # it runs on routed or counted rows, whose number its inputs only stand in for

    @classmethod
    def of(
        cls, label: str, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], first_inputs: Sequence[fx.Node] = ()
    ) -> tuple["Region", list[fx.Node]]:
        """These nodes as a region, and the nodes that it takes."""
        inside = set(nodes)
        read = (*first_inputs, *(x for node in nodes for x in node.all_input_nodes), *outputs)
        inputs = list(dict.fromkeys(x for x in read if x not in inside))
        writer, names = SourceWriter(), {node: f"x{index}" for index, node in enumerate([*inputs, *nodes])}
        lines = [
            f"def region({', '.join(names[node] for node in inputs)}):",
            *(f"{names[node]} = {writer.expression(node, names.__getitem__)}" for node in nodes),
            f"return [{', '.join(f'{names[node]}.contiguous()' for node in outputs)}]",
        ]
        input_specs, output_specs = (tuple(TensorSpec.of(value(node)) for node in part) for part in (inputs, outputs))
        any_rows = any(site(node).routed or site(node).counted for node in nodes)
        return cls(label, "\n    ".join(lines), input_specs, output_specs, writer.kernels, any_rows), inputs

    @property
    def __name__(self) -> str:
        return f"{self.label}_{hashlib.sha256(repr((self.source, self.inputs)).encode()).hexdigest()[:6]}"

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if tuple(map(TensorSpec.of, inputs)) != self.inputs:
            raise ValueError(f"{self.__name__} was made for {self.inputs}")
        return [spec.empty() for spec in self.outputs]

    def uncompiled(self, device: torch.device) -> Callable[..., list[Tensor]]:
        names: dict[str, Any] = global_names(device) | {"kernels": SimpleNamespace(**self.kernels)}
        exec(self.source, names)
        return names["region"]

    def attention_work(self) -> list[Work]:
        """That of its attention kernel, if it has one. The rest of such a region only prepares for it."""
        found: list[Work] = []

        def costed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            found.append(COSTS[function](args, result))
            return result

        ruled = {name: functools.partial(costed, each) for name, each in self.kernels.items() if each in COSTS}
        if ruled:
            replace(self, kernels={**self.kernels, **ruled}).uncompiled(META)(*(x.empty() for x in self.inputs))
        return [work for work in found if work.scores]

    def load(self, device: torch.device, threads: int) -> Callable[..., Any]:
        """The compiled region, from memory or from the cache on disk where possible. Not thread-safe the first time."""
        key = (repr(self), str(device), threads)
        if key not in _loaded and self.any_rows:
            _loaded[key] = self._for_any_rows(device, threads)
        elif key not in _loaded:
            compiled = torch_private.load_compiled(self.build(device, threads))
            _loaded[key] = lambda *inputs: compiled(*[x.contiguous() for x in inputs])
        return _loaded[key]

    def _for_any_rows(self, device: torch.device, threads: int) -> Callable[..., Any]:
        """Compiled now, so that no step waits for it. Fewer than two rows would each be compiled apart."""
        plain = self.uncompiled(device)
        compiled = torch_private.compile_for_any_rows(plain, threads)
        with torch.inference_mode():
            compiled(*(spec.empty(device).zero_() for spec in self.inputs))
        return lambda *inputs: (plain if any(x.shape[:1] in ((0,), (1,)) for x in inputs) else compiled)(*inputs)

    def build(self, device: torch.device, threads: int) -> Path:
        """Compiles the region into the cache, unless it is there."""
        with torch.inference_mode(False), torch.no_grad():
            examples = [spec.empty(device).zero_() for spec in self.inputs]
            traced = torch_private.make_fx(torch.func.functionalize(self.uncompiled(device)), tracing_mode="fake")(
                *examples
            )
            machine = (
                torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
            )
            code = [each.code for each in traced.modules()]  # FlexAttention's functions are graphs inside it
            identity = (code, self.inputs, torch.__version__, str(device), machine, threads)
            return cached_build(identity, lambda path: torch_private.compile_to_file(traced, examples, threads, path))


def regions_of(kernels: Mapping[str, Callable[..., Any]]) -> list[Region]:
    return [kernel for kernel in kernels.values() if isinstance(kernel, Region)]


def outline(builder: Builder, nodes: Sequence[fx.Node], label: str, outputs: Sequence[fx.Node] = ()) -> fx.Node:
    """Replaces nodes by one call of a Region, behind the last. Nodes between them must not use their results.

    Its `outputs` are by default the nodes that others read.
    """
    inside = set(nodes)
    outputs = outputs or [node for node in nodes if any(user not in inside for user in node.users)]
    region, inputs = Region.of(label, nodes, outputs)
    with builder.after(nodes[-1], role=min(site(node).role for node in nodes), module=site(nodes[0]).module):
        call = builder.call(region, *inputs)
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(builder.call(operator.getitem, call, index), lambda user: user not in inside)
    for node in reversed(nodes):
        builder.graph.erase_node(node)
    return call
