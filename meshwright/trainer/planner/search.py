"""Searches layouts: the quickest that fits, or the nearest that does. Estimates rank them, and compiling confirms."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.strategies.cost.choice import Choice
from meshwright.strategies.cost.estimate import Estimate, ScaledCosts, balanced_cuts
from meshwright.strategies.cost.machine import Machine
from meshwright.strategies.cost.memory import Capacity
from meshwright.strategies.passes.manager import configured_passes
from meshwright.strategies.plan import Plan
from meshwright.trainer.job.job import compile_job
from meshwright.trainer.planner.choices import Space
from meshwright.trainer.planner.forecast import Forecast
from meshwright.trainer.planner.hardware import rank_capacity, rank_counts, timing
from meshwright.trainer.planner.profiler import Profiler
from meshwright.trainer.planner.ranking import Ranking
from meshwright.trainer.planner.units import size_text

_DEGREES = ("dp", "cp", "mp", "pp")
_LAYER_BUDGET, _MOST_COMPILED, _MOST_MISSES = 72, 8, 3  # how many layers and plans are compiled to confirm estimates
_HEADROOM = 0.95  # of the memory, for an estimate that is costly to confirm
_SHOWN = 5
_SMALL_BUBBLE = 0.1  # of a step; cp leaves more micro-batches to fill a larger one
_SHARDING_EXTRAS = 8  # its added collectives are the least certain part of a prediction
_STATE_BYTES = 16  # of a parameter: its weight, its gradient and two moments


class Search:
    """Its methods take `open_keys`: the fields of Choice that may differ from `config`'s.

    Layouts are timed on `machine`, or else on the config's cluster, which is measured if it is local.
    """

    def __init__(
        self, module: nn.Module, config: Config, most_micro: int | None = None, machine: Machine | None = None
    ) -> None:
        self.most_micro, self._machine = most_micro, machine
        self.module, self.config, self.given = module, config, Choice.of(config)
        self.profiler = Profiler(module, config)
        self.overlapped = "overlap_communication" in configured_passes(config.passes)
        self.refusals: dict[int, ConfigError] = {}  # by mp
        self.confirmable = min(_MOST_COMPILED, _LAYER_BUDGET // max(1, self.profiler.layers))
        self.trusted_share = 1.1 if self.confirmable > 1 else _HEADROOM  # of the memory, that an estimate may take

    def machine(self, ranks: int) -> Machine:
        if self._machine is not None:
            return self._machine
        if (found := timing(self.config, ranks, may_launch=True)) is None:
            raise ConfigError("Choosing a layout for device=cuda needs a GPU here, or cluster=a100 or cluster=h100.")
        return found.machine

    def estimates(self, ranks: int, open_keys: Collection[str], thorough: bool = False) -> list[Estimate]:
        """Unless `thorough`, recomputation and cp are tried only where memory or the batch calls for them."""
        machine, capacity = self.machine(ranks), rank_capacity(self.config, ranks)
        if capacity is None:
            raise ConfigError("Choosing a layout for device=cuda needs a GPU here, or cluster=a100 or cluster=h100.")
        space = Space(self.config, open_keys, ranks, self.profiler.layers, self.profiler.experts, self.most_micro)
        modes = ("none", "selective", "full") if "recompute" in open_keys else (self.given.recompute,)
        everything = []

        def suffices(these: list[Estimate]) -> bool:
            quickest = min(these, key=_plainest_first)
            return quickest.bytes <= capacity.bytes * _HEADROOM

        for split in space.splits():
            try:
                for cp in space.contexts():
                    if not (choices := list(space.choices(split._replace(cp=cp)))):
                        continue
                    for mode in modes:
                        these = self._estimated([x._replace(recompute=mode) for x in choices], machine, capacity)
                        everything += these
                        if suffices(these) and not thorough:
                            break
                    if mode == modes[0] and suffices(these) and min(these, key=_plainest_first).bubble < _SMALL_BUBBLE:
                        break
            except ConfigError as error:
                self.refusals[split.mp] = error
        return everything

    def _estimated(self, choices: list[Choice], machine: Machine, capacity: Capacity) -> list[Estimate]:
        sizes, found = {choice.micro_batch_size for choice in choices}, []
        for choice in choices:
            profile = self.profiler.profile(choice, sizes, machine)
            cuts = choice.stage_layers or balanced_cuts(profile, self.profiler.layers, choice.pp * choice.chunks)
            costs = ScaledCosts(
                choice._replace(stage_layers=cuts), profile, self.config.train.global_batch_size, self.overlapped
            )
            found.append(Estimate.of(costs.choice, costs.time(machine), capacity.needed(costs.peaks())))
        return found

    def confirm(self, choice: Choice) -> tuple[Estimate, Plan | None]:
        """The figures of the whole compiled plan, and that plan if it fits."""
        config = choice.applied_to(self.config)
        plan = compile_job(self.module, config)
        forecast = Forecast.of(config, plan)
        time, capacity = forecast.costs.time(self.machine(choice.ranks)), forecast.capacity
        assert capacity is not None
        found = Estimate.of(choice, time, capacity.needed(forecast.costs.peaks), exact=True)
        return found, plan if forecast.fits else None

    def fits(self, found: Estimate, share: float = 1) -> bool:
        capacity = rank_capacity(self.config, found.choice.ranks)
        return capacity is None or found.bytes <= capacity.bytes * share


def open_keys_of(config: Config, of_the_mesh: Collection[str]) -> set[str]:
    """Those keys, and the rest of the layout that is unset."""
    passes = {name for name in ("sharding", "recompute", "sequence_parallel") if name not in config.passes}
    sizes = {key for key in ("micro_batch_size", "stage_layers") if getattr(config.parallel, key) is None}
    return {*of_the_mesh, *passes, *sizes}


def quickest_that_fits(
    search: Search, ranks: int, open_keys: Collection[str], most_seconds: float
) -> tuple[Config, Plan] | None:
    everything = [each for each in search.estimates(ranks, open_keys) if each.seconds < most_seconds]
    if not any(search.fits(each, search.trusted_share) for each in everything):
        return None
    best, plan = _best_that_fits(search, everything)
    if plan is None or best[0].seconds >= most_seconds:
        return None
    return best[0].choice.applied_to(search.config), plan


def choose(module: nn.Module, config: Config, most_micro: int | None = None) -> tuple[Config, Plan, Ranking]:
    """Settles the keys that are `auto`, and those of the layout that are unset."""
    parallel, search = config.parallel, Search(module, config, most_micro)
    open_keys = open_keys_of(config, parallel.searched)
    fixed = math.prod(getattr(parallel, key) for key in _DEGREES if key not in open_keys)
    counts = rank_counts(config, fixed) if open_keys & set(_DEGREES) else [fixed]
    # A rank alone is measured at another moment than several, and that noise must not decide: it is the last resort.
    everything = [each for ranks in counts if ranks > 1 for each in search.estimates(ranks, open_keys)]
    if 1 in counts and not any(map(search.fits, everything)):
        everything += search.estimates(1, open_keys)
    if not everything:
        raise next(iter(search.refusals.values()), _no_layout(search, counts, open_keys))
    best, plan = _best_that_fits(search, everything)
    if plan is None:
        raise _none_fits(search, best[0], counts, open_keys)
    ranking = Ranking(best[:_SHOWN], len(everything), sum(not search.fits(each) for each in everything))
    return best[0].choice.applied_to(config), plan, ranking


def _best_that_fits(search: Search, everything: list[Estimate]) -> tuple[list[Estimate], Plan | None]:
    waiting = sorted((each for each in everything if search.fits(each, search.trusted_share)), key=_plainest_first)
    return _confirm_best(search, waiting or [min(everything, key=lambda each: each.bytes)])


def _confirm_best(search: Search, waiting: list[Estimate]) -> tuple[list[Estimate], Plan | None]:
    """The best few and the winner's plan; or, with no plan, the smallest of those that did not fit."""
    confirmed: list[Estimate] = []
    misses: list[Estimate] = []
    winner, bias = None, 1.0  # the winner's step, as a multiple of its estimate
    # A large model's runner-up is compiled only if it seems quicker.
    worth_confirming = 1.15 if search.confirmable > 1 else 0.98
    while waiting and len(confirmed) < max(2, search.confirmable) and len(misses) < _MOST_MISSES + search.confirmable:
        (guess,) = _varied(waiting, confirmed, 1)
        if confirmed and guess.seconds > confirmed[0].seconds * worth_confirming:
            break
        waiting.remove(guess)
        try:
            found, plan = search.confirm(guess.choice if guess.choice.pp > 1 else _with_default_cuts(guess).choice)
        except ConfigError:  # a pass or the engine refuses this mesh with this sharding
            refused = guess.choice.mesh, guess.choice.sharding
            waiting = [each for each in waiting if (each.choice.mesh, each.choice.sharding) != refused]
            if not (waiting or confirmed or misses):
                raise
            continue
        if plan is None:  # the estimates were too low by this much, so trust them less
            misses.append(found)
            waiting = [each for each in waiting if search.fits(each, min(1, guess.bytes / found.bytes))]
            continue
        confirmed = sorted([*confirmed, found], key=_plainest_first)
        if confirmed[0] is found:
            winner, bias = plan, found.seconds / guess.seconds
    if winner is None:
        return sorted(misses, key=lambda each: each.bytes), None
    others = _varied([each for each in waiting if search.fits(each)], confirmed, max(0, _SHOWN - len(confirmed)))
    others = [each._replace(seconds=each.seconds * bias) for each in others]
    return [confirmed[0], *sorted(confirmed[1:] + others, key=_plainest_first)], winner


def _plainest_first(found: Estimate) -> tuple[float, float]:
    """By time, but a plainer layout wins a near tie."""
    choice = found.choice
    extras = (
        _SHARDING_EXTRAS * choice.sharding
        + choice.chunks
        - 1
        + (choice.schedule != "1f1b")
        + (choice.recompute != "none")
        + choice.sequence_parallel
    )
    return found.seconds * (1 + 0.002 * extras), found.bytes


def _varied(waiting: Sequence[Estimate], taken: Sequence[Estimate], count: int) -> list[Estimate]:
    """The next best, with a handicap for meshes already taken so that near-copies do not fill the list."""
    meshes, left, found = Counter(each.choice.mesh for each in taken), list(waiting), list[Estimate]()
    while left and len(found) < count:
        found.append(min(left, key=lambda each: _plainest_first(each)[0] * (1 + 0.05 * meshes[each.choice.mesh])))
        meshes[found[-1].choice.mesh] += 1
        left.remove(found[-1])
    return sorted(found, key=_plainest_first)


def _no_layout(search: Search, counts: Sequence[int], open_keys: Collection[str]) -> ConfigError:
    keys = [key for key in (*_DEGREES, "micro_batch_size", "stage_layers") if key not in open_keys]
    kept = "".join(f", {search.given.overrides()[key]}" for key in keys)
    return ConfigError(
        f"No layout puts a model of depth {search.profiler.layers} and train.global_batch_size="
        f"{search.config.train.global_batch_size} on {counts[-1]} devices{kept}. dp x cp x mp x pp must equal "
        "parallel.devices, dp x micro_batch_size must divide the batch, and each stage needs a layer."
    )


def _none_fits(search: Search, smallest: Estimate, counts: Sequence[int], open_keys: Collection[str]) -> ConfigError:
    capacity = rank_capacity(search.config, smallest.choice.ranks)
    assert capacity is not None
    more = more_devices(search, counts[-1], open_keys)
    return ConfigError(
        f"No layout that was tried fits in {size_text(capacity.bytes)} a rank: the smallest needs "
        f"{size_text(smallest.bytes)}. "
        + (f"parallel.devices={more.choice.ranks} would fit." if more else "Use a smaller model, or more memory.")
    )


def more_devices(search: Search, ranks: int, open_keys: Collection[str]) -> Estimate | None:
    """The quickest layout that has been planned whole on the fewest doublings of the devices."""
    if (capacity := rank_capacity(search.config, ranks)) is None or capacity.pooled:  # more ranks add no memory
        return None
    for doublings in range(1, 13):
        everything = search.estimates(ranks << doublings, open_keys)
        if any(search.fits(each, search.trusted_share) for each in everything):
            best, plan = _best_that_fits(search, everything)
            if plan is not None:
                return best[0]
    return None


def nearest_that_fits(module: nn.Module, config: Config, machine: Machine | None) -> Estimate | None:
    """The fewest changed settings, and then the quickest. The same devices, if any layout on them fits."""
    search = Search(module, config, config.parallel.micro_batch_size, machine)
    given, every_key = search.given, set(Choice._fields)
    state = _STATE_BYTES * sum(weight.numel() for weight in module.parameters()) / given.ranks
    is_hopeless = not search.fits(Estimate(given, 0, state, 0, 0))
    for open_keys in () if is_hopeless else (every_key - {"mp", "cp", "ep", "sequence_parallel"}, every_key):
        found = map(_with_default_cuts, search.estimates(given.ranks, open_keys, thorough=True))
        fitting = [each for each in found if search.fits(each, search.trusted_share) and each.choice != given]
        fitting.sort(key=lambda each: (len(each.choice.changes_from(given)), _plainest_first(each)))
        for _ in range(_MOST_MISSES + search.confirmable):
            if not fitting:
                break
            exact, plan = search.confirm((guess := fitting.pop(0)).choice)
            if plan is not None:
                return exact
            fitting = [
                each for each in fitting if search.fits(each, min(search.trusted_share, guess.bytes / exact.bytes))
            ]
    return more_devices(search, given.ranks, every_key)


def _with_default_cuts(found: Estimate) -> Estimate:
    return found._replace(choice=found.choice._replace(stage_layers=None))
