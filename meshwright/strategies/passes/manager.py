"""Builds the configured passes, puts them in order, and runs them."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from meshwright.conf.compose import validate
from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.faults import user_fault
from meshwright.conf.section import Section
from meshwright.conf.targets import import_target
from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir.graph import count_ops, prune
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.ir.stage_graph import StageGraph
from meshwright.strategies.ir.verify import MalformedGraphError, verify
from meshwright.strategies.passes.base import PassBase, PassContext, PassLevel, PassType
from meshwright.strategies.passes.exact import summation_of
from meshwright.strategies.passes.fuse_linear_cross_entropy import FuseLinearCrossEntropy
from meshwright.strategies.passes.presets import passes_of_presets

_MOST_NODES_VERIFIED = 5000  # after each built-in pass; the finished graphs always are


class _Switch(Section):
    enabled: bool = True


class PassManager:
    """Every pass that it is given is applied or refused. Only one of a preset may be listed in `skipped` instead."""

    def __init__(self, passes: Mapping[str, PassBase], context: PassContext) -> None:
        self.context = context
        self.summation = context.summation = summation_of(passes.values())
        engine, of_presets = ENGINES[context.config.engine], passes_of_presets(context.config)
        idle = [name for name, each in passes.items() if not engine.takes_pass(each)]
        if named := [name for name in idle if name not in of_presets]:
            raise ConfigError(
                f"passes.{named[0]} would have no effect on engine={engine.name}. Set passes.{named[0]}.enabled=false, "
                "or use engine=torch."
            )
        ours = (name for name, each in passes.items() if name in of_presets and each.is_built_in())
        self.skipped = (*idle, *(name for name in ours if not self.summation.takes_pass(passes[name])))
        implied = {name: PassBase.registry[name]() for name in self.summation.implied_passes}
        if context.config.loss.teacher and FuseLinearCrossEntropy.name not in context.config.passes:
            implied[FuseLinearCrossEntropy.name] = FuseLinearCrossEntropy()  # or two models' logits would be whole
        passes = implied | {name: each for name, each in passes.items() if name not in self.skipped}
        for name, each in passes.items():
            if reason := each.check_self(context):
                raise ConfigError(f"passes.{name} cannot run: {reason}")
        for (name, each), (other_name, other) in itertools.permutations(passes.items(), 2):
            if reason := each.check_conflict(other):
                raise ConfigError(f"passes.{name} conflicts with passes.{other_name}: {reason} Disable one of them.")
        self.passes = _in_order(passes)

    @classmethod
    def from_config(cls, context: PassContext) -> "PassManager":
        return cls(configured_passes(context.config.passes), context)

    def built_in_options(self) -> dict[str, dict[str, Any]]:
        return {each.name: dict(each) for each in self.passes.values() if each.is_built_in()}

    def run(self, level: PassLevel, groups: Sequence[Sequence[ModelGraph | StageGraph]]) -> None:
        """Each group holds the variants of one graph; the first stands for them all in the history."""

        def census() -> Counter[str]:
            return count_ops(node for group in groups for node in group[0].graph.nodes)

        is_large = sum(len(target.graph.nodes) for target in itertools.chain(*groups)) > _MOST_NODES_VERIFIED
        counts = census()
        for name, each in self.passes.items():
            if each.level is level:
                for target in itertools.chain(*groups):
                    _apply(name, each, target, self.context)
                    prune(target.graph)
                    if is_large and each.is_built_in():
                        continue
                    try:
                        verify(target)
                    except MalformedGraphError as error:
                        if each.is_built_in():
                            raise
                        raise ConfigError(f"passes.{name} left a malformed graph: {error}.") from error
                before, counts = counts, census()
                self.context.record(name, each, before, counts)


def _apply(name: str, each: PassBase, target: ModelGraph | StageGraph, context: PassContext) -> None:
    try:
        each.apply(target, context)
    except ConfigError:
        raise
    except Exception as error:  # a user's pass may raise anything
        if each.is_built_in():
            raise
        raise ConfigError(f"passes.{name} failed: {user_fault(error)}") from error


def configured_passes(config: Mapping[str, Mapping[str, Any]]) -> dict[str, PassBase]:
    """The enabled passes. Giving any option enables a pass; a disabled one's name and options are still checked."""
    passes = {}
    for name, given in config.items():
        options = dict(given)
        switch = validate(_Switch, {"enabled": options.pop("enabled", True)}, f"passes.{name}.")
        built = validate(_pass_class(name, options.pop("_target_", None)), options, f"passes.{name}.", ["enabled"])
        if switch.enabled:
            passes[name] = built
    return passes


def _pass_class(name: str, target: str | None) -> type[PassBase]:
    if target is None:
        if name not in PassBase.registry:
            raise ConfigError(f"passes.{name} is not a known pass. {suggest(name, PassBase.registry)}")
        return PassBase.registry[name]
    found = import_target(f"passes.{name}", target)
    if not (isinstance(found, type) and issubclass(found, PassBase)):
        raise ConfigError(f"passes.{name}._target_={target} is not a subclass of meshwright.passes.PassBase.")
    return found


def _in_order(passes: Mapping[str, PassBase]) -> dict[str, PassBase]:
    """By level, type and name, with each pass held back until those that it runs after are placed."""
    levels, types = list(PassLevel), list(PassType)
    waiting = sorted(passes, key=lambda name: (levels.index(passes[name].level), types.index(passes[name].type), name))
    ordered = {}
    while waiting:
        same_level = [name for name in waiting if passes[name].level is passes[waiting[0]].level]
        ready = next((name for name in same_level if not set(passes[name].runs_after) & set(waiting)), None)
        if ready is None:
            stuck = [
                f"passes.{name} runs after {' and '.join(sorted(set(passes[name].runs_after) & set(waiting)))}"
                for name in same_level
            ]
            raise ConfigError(f"The passes have no valid order: {'; '.join(stuck)}. Disable one of them.")
        ordered[ready] = passes[ready]
        waiting.remove(ready)
    return ordered
