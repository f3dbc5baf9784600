"""Writes nodes as Python source that frees every value at its last use.

The set-up program's values are globals. Other values cross between programs in two dicts, `per_step` and
`per_micro`, which the last program to need a value empties.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Role, arguments, op_name, site
from meshwright.strategies.kernels.gradients import add_on_arrival_
from meshwright.strategies.torch_private import OpOverload, aten

# The commonest ops, through torch's direct bindings, which cost less than half as much to call.
_QUICKER: dict[Any, str] = {
    aten.reshape.default: "torch.reshape",
    aten.transpose.int: "torch.transpose",
    aten.split_with_sizes.default: "torch.split_with_sizes",
    aten.linear.default: "torch.nn.functional.linear",
    aten.matmul.default: "torch.matmul",
    aten.cat.default: "torch.cat",
    aten.add_.Tensor: "torch.Tensor.add_",
    aten.native_layer_norm.default: "torch.native_layer_norm",
}


def global_names(device: torch.device) -> dict[str, Any]:
    """What generated source refers to, apart from `comm`, `state` and `kernels`."""
    return {"torch": torch, "aten": torch.ops.aten, "device": device, "inf": float("inf"), "nan": float("nan")}


class SourceWriter:
    def __init__(self) -> None:
        self.kernels: dict[str, Callable[..., Any]] = {}
        self._puts_off = False  # the optimizer's program is written after the backward ones

    def setup(self, nodes: Sequence[fx.Node]) -> str:
        return "\n".join(["# Set-up, once a run", *(f"{node.name} = {self.expression(node)}" for node in nodes)]) + "\n"

    def function(self, name: str, nodes: Sequence[fx.Node], needed_later: Callable[[fx.Node], bool]) -> str:
        last_use = {source: node for node in nodes for source in node.all_input_nodes}
        live: set[fx.Node] = set()
        leaves_sums_running = any(node.target is add_on_arrival_ for node in nodes)  # only one task's at a time
        lines = ["comm.backlog.work()"] if leaves_sums_running or (name == "optimizer" and self._puts_off) else []
        own, unpacked = set(nodes), set[fx.Node]()
        for node in nodes:
            if node in unpacked:
                if node in last_use and needed_later(node):
                    lines.append(f"{_stored(node)} = {node.name}")
                continue
            if site(node).last_only:
                lines.append(f"if last: {_stored(node)} = {self.expression(node, _stored)}")
                continue
            sources = node.all_input_nodes
            for source in sources:
                if source not in live and site(source).role is not Role.SETUP:
                    live.add(source)
                    lines.append(f"{source.name} = {_stored(source) if needed_later(source) else _taken(source)}")
            targets = [node.name] if node in last_use else []
            if needed_later(node):
                targets.append(_stored(node))
            if parts := _results_in_order(node, own):
                targets = [f"[{', '.join(part.name if part in last_use else _stored(part) for part in parts)}]"]
                unpacked.update(parts)
                live.update(parts)
            lines.append(" = ".join([*targets, self.expression(node)]))
            live.add(node)
            if dead := [source.name for source in sources if source in live and last_use[source] is node]:
                lines[-1] += f"; del {', '.join(dead)}"
        return "\n    ".join([f"def {name}(per_step, per_micro, last):", *(lines or ["pass"])]) + "\n"

    def expression(self, node: fx.Node, reference: Callable[[fx.Node], str] | None = None) -> str:
        """`reference` spells its operands, if not by their names."""
        target, args = node.target, arguments(node)
        written = [_literal(arg, reference) for arg in args]
        if target is operator.getitem:
            return f"{written[0]}[{written[1]}]"
        if target is ops.wait:
            return f"{written[0]}.wait()"
        if target is ops.read:
            return (
                f"state.buffers[{written[0]}]" if site(node).role is Role.SETUP else f"{_scope(node)}.pop('<{args[0]}')"
            )
        if target is ops.write:
            return f"{_scope(node)}[{'>' + args[1]!r}] = {written[0]}"
        written += [f"{key}={_literal(arg, reference)}" for key, arg in node.kwargs.items()]
        if site(node).when_idle:
            self._puts_off = True
            return f"comm.backlog.add({', '.join([repr(node.name), self._callee(target), *written])})"
        return f"{self._callee(target)}({', '.join(written)})"

    def _callee(self, target: Any) -> str:
        if target in _QUICKER:
            return _QUICKER[target]
        if isinstance(target, OpOverload):
            return str(target) if target.namespace == "aten" else f"torch.ops.{target}"
        if target in ops.COLLECTIVES or target in ops.STATE_OPS:
            return f"{'comm' if target in ops.COLLECTIVES else 'state'}.{op_name(target)}"
        name = op_name(target)
        while self.kernels.setdefault(name, target) != target:
            name += "_"
        return f"kernels.{name}"


def _results_in_order(node: fx.Node, program: set[fx.Node]) -> list[fx.Node]:
    """Of a call that has several, if the program takes each of them once and has a use for it. Otherwise none."""
    results = node.meta.get("val")
    if not isinstance(results, list) or not program.issuperset(node.users):
        return []
    parts = list(node.users)
    if any(part.target is not operator.getitem or site(part).last_only or not part.users for part in parts):
        return []
    parts.sort(key=lambda part: arguments(part)[1])
    return parts if [arguments(part)[1] for part in parts] == list(range(len(results))) else []


def _scope(node: fx.Node) -> str:
    return "per_micro" if site(node).role.per_micro_batch and not site(node).last_only else "per_step"


def _stored(node: fx.Node) -> str:
    return node.name if site(node).role is Role.SETUP else f"{_scope(node)}['{node.name}']"


def _taken(node: fx.Node) -> str:
    return f"per_micro.pop('{node.name}')" if _scope(node) == "per_micro" else _stored(node)


def _literal(argument: Any, reference: Callable[[fx.Node], str] | None) -> str:
    if isinstance(argument, fx.Node):
        return reference(argument) if reference else argument.name
    if isinstance(argument, list | tuple):
        return f"[{', '.join(_literal(item, reference) for item in argument)}]"
    return "device" if isinstance(argument, torch.device) else repr(argument)
