"""Searches layouts: the quickest that fits, or the nearest that does. Estimates rank them, and compiling confirms."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.strategies.cost.choice import Choice
from meshwright.strategies.cost.estimate import Estimate, ScaledCosts, balanced_cuts
from meshwright.strategies.passes.manager import configured_passes
from meshwright.strategies.plan import Plan
from meshwright.trainer.job.job import compile_job
from meshwright.trainer.planner.forecast import Forecast
from meshwright.trainer.planner.hardware import rank_capacity, rank_counts, timing
from meshwright.trainer.planner.profiler import Profiler
from meshwright.trainer.planner.units import size_text

_DEGREES = ("dp", "mp", "pp")
_SCHEDULES = [("1f1b", 1), ("zero_bubble", 1), *(("interleaved", chunks) for chunks in (2, 3, 4, 6)), ("gpipe", 1)]
_MOST_TOKENS = 2**16  # in a micro-batch; no device gains from more
_LAYER_BUDGET, _MOST_COMPILED, _MOST_MISSES = 72, 8, 3  # how many layers and plans are compiled to confirm estimates
_HEADROOM = 0.95  # of the memory, for an estimate that is costly to confirm
_SHOWN = 5
_SHARDING_EXTRAS = 8  # its added collectives are the least certain part of a prediction
_STATE_BYTES = 16  # of a parameter: its weight, its gradient and two moments


@dataclass(frozen=True)
class Ranking:
    """The winner comes first."""

    best: Sequence[Estimate]
    tried: int
    too_large: int


class Search:
    """Its methods take `open_keys`: the fields of Choice that may differ from `config`'s."""

    def __init__(self, module: nn.Module, config: Config, most_micro: int | None = None) -> None:
        self.most_micro = most_micro
        self.module, self.config, self.given = module, config, Choice.of(config)
        self.profiler = Profiler(module, config)
        self.overlapped = "overlap_communication" in configured_passes(config.passes)
        self.refusals: dict[int, ConfigError] = {}  # by mp
        self.confirmable = min(_MOST_COMPILED, _LAYER_BUDGET // max(1, self.profiler.layers))
        self.trusted_share = 1.1 if self.confirmable > 1 else _HEADROOM  # of the memory, that an estimate may take

    def estimates(self, ranks: int, open_keys: Collection[str], thorough: bool = False) -> list[Estimate]:
        """Unless `thorough`, recomputation is tried only where memory keeps an mp degree from its quickest layout."""
        found, capacity = timing(self.config, ranks, may_launch=True), rank_capacity(self.config, ranks)
        if found is None or capacity is None:
            raise ConfigError("Choosing a layout for device=cuda needs a GPU here, or cluster=a100 or cluster=h100.")
        batch, everything = self.config.train.global_batch_size, []
        for mp, group in itertools.groupby(self._choices(ranks, open_keys), key=lambda choice: choice.mp):
            choices = list(group)
            sizes = {choice.micro_batch_size for choice in choices}
            for mode in ("none", "selective", "full") if "recompute" in open_keys else (self.given.recompute,):
                these = []
                try:
                    for choice in (choice._replace(recompute=mode) for choice in choices):
                        profile = self.profiler.profile(choice, sizes, found.machine)
                        cuts = choice.stage_layers or balanced_cuts(
                            profile, self.profiler.layers, choice.pp * choice.chunks
                        )
                        choice = choice._replace(stage_layers=cuts)
                        costs = ScaledCosts(choice, profile, batch, self.overlapped)
                        these.append(Estimate.of(choice, costs.time(found.machine), capacity.needed(costs.peaks())))
                except ConfigError as error:
                    self.refusals[mp] = error
                    break
                everything += these
                if not thorough and min(these, key=_plainest_first).bytes <= capacity.bytes * _HEADROOM:
                    break
        return everything

    def _choices(self, ranks: int, open_keys: Collection[str]) -> Iterator[Choice]:
        given, batch, layers = self.given, self.config.train.global_batch_size, max(1, self.profiler.layers)
        own_engine = self.config.engine == "torch"

        def options(key: str, values: Sequence[int]) -> Sequence[int]:
            return values if key in open_keys else [getattr(given, key)]

        most_mp = self.config.cluster.devices_per_node or 8
        for mp, pp in itertools.product(options("mp", range(1, most_mp + 1)), options("pp", range(1, layers + 1))):
            dp = ranks // (mp * pp)
            if dp * mp * pp != ranks or dp not in options("dp", [dp]) or batch % dp:
                continue
            most = min(batch // dp, max(1, _MOST_TOKENS // (self.config.data.seq_len or 1)))
            most = min(most, self.most_micro or most)
            sizes = [size for size in options("micro_batch_size", range(1, most + 1)) if batch // dp % size == 0]
            stages = options("sharding", range(1 if dp == 1 else 4 if own_engine or pp == 1 else 2))
            for (schedule, chunks), size, stage in itertools.product(self._schedules(pp, open_keys), sizes, stages):
                cuts = None if "stage_layers" in open_keys else given.stage_layers
                if pp * chunks <= layers and (cuts is None or len(cuts) == pp * chunks):
                    yield Choice(dp, mp, pp, size, schedule, chunks, stage, given.recompute, cuts)

    def _schedules(self, pp: int, open_keys: Collection[str]) -> list[tuple[str, int]]:
        if "schedule" not in open_keys:
            found = [each for each in _SCHEDULES if each[0] == self.given.schedule]
        else:
            found = _SCHEDULES if pp > 1 and self.config.engine == "torch" else _SCHEDULES[:1]
        fixed = None if "chunks" in open_keys else self.config.parallel.chunks
        return list(dict.fromkeys((name, 1 if pp == 1 or chunks == 1 else fixed or chunks) for name, chunks in found))

    def confirm(self, choice: Choice) -> tuple[Estimate, Plan | None]:
        """The figures of the whole compiled plan, and that plan if it fits."""
        config = choice.applied_to(self.config)
        plan = compile_job(self.module, config)
        forecast = Forecast.of(config, plan, may_launch=True)
        time, capacity = forecast.time, forecast.capacity
        assert time is not None and capacity is not None
        found = Estimate.of(choice, time, capacity.needed(forecast.costs.peaks), exact=True)
        return found, plan if forecast.fits else None

    def fits(self, found: Estimate, share: float = 1) -> bool:
        capacity = rank_capacity(self.config, found.choice.ranks)
        return capacity is None or found.bytes <= capacity.bytes * share


def choose(module: nn.Module, config: Config) -> tuple[Config, Plan, Ranking]:
    """Settles the keys that are `auto`, and those of the layout that are unset."""
    parallel, search = config.parallel, Search(module, config)
    open_keys = {*parallel.searched, *(name for name in ("sharding", "recompute") if name not in config.passes)}
    open_keys |= {key for key in ("micro_batch_size", "stage_layers") if getattr(parallel, key) is None}
    fixed = math.prod(getattr(parallel, key) for key in _DEGREES if key not in open_keys)
    counts = rank_counts(config, fixed) if open_keys & set(_DEGREES) else [fixed]
    # A rank alone is measured at another moment than several, and that noise must not decide: it is the last resort.
    everything = [each for ranks in counts if ranks > 1 for each in search.estimates(ranks, open_keys)]
    if 1 in counts and not any(map(search.fits, everything)):
        everything += search.estimates(1, open_keys)
    if not everything:
        raise next(iter(search.refusals.values()), _no_layout(search, counts, open_keys))
    waiting = sorted((each for each in everything if search.fits(each, search.trusted_share)), key=_plainest_first)
    best, plan = _confirm_best(search, waiting or [min(everything, key=lambda each: each.bytes)])
    if plan is None:
        raise _none_fits(search, best[0], counts, open_keys)
    ranking = Ranking(best[:_SHOWN], len(everything), sum(not search.fits(each) for each in everything))
    return best[0].choice.applied_to(config), plan, ranking


def _confirm_best(search: Search, waiting: list[Estimate]) -> tuple[list[Estimate], Plan | None]:
    """The best few and the winner's plan; or, with no plan, the smallest of those that did not fit."""
    confirmed: list[Estimate] = []
    misses: list[Estimate] = []
    winner, bias = None, 1.0  # how much longer the winner's step is than its estimate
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
            refused = guess.choice[:3], guess.choice.sharding
            waiting = [each for each in waiting if (each.choice[:3], each.choice.sharding) != refused]
            if not (waiting or confirmed or misses):
                raise
            continue
        if plan is None:  # the estimates were too low by this much, so trust them less
            misses.append(found)
            waiting = [each for each in waiting if search.fits(each, min(1, guess.bytes / found.bytes))]
            continue
        confirmed = sorted([*confirmed, found], key=_plainest_first)
        if confirmed[0] is found:
            winner, bias = plan, max(1, found.seconds / guess.seconds)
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
    )
    return found.seconds * (1 + 0.002 * extras), found.bytes


def _varied(waiting: Sequence[Estimate], taken: Sequence[Estimate], count: int) -> list[Estimate]:
    """The next best, with a handicap for meshes already taken so that near-copies do not fill the list."""
    meshes, left, found = Counter(each.choice[:3] for each in taken), list(waiting), list[Estimate]()
    while left and len(found) < count:
        found.append(min(left, key=lambda each: _plainest_first(each)[0] * (1 + 0.05 * meshes[each.choice[:3]])))
        meshes[found[-1].choice[:3]] += 1
        left.remove(found[-1])
    return sorted(found, key=_plainest_first)


def _no_layout(search: Search, counts: Sequence[int], open_keys: Collection[str]) -> ConfigError:
    keys = [key for key in (*_DEGREES, "micro_batch_size", "stage_layers") if key not in open_keys]
    kept = "".join(f", {search.given.overrides()[key]}" for key in keys)
    return ConfigError(
        f"No layout puts a model of depth {search.profiler.layers} and train.global_batch_size="
        f"{search.config.train.global_batch_size} on {counts[-1]} devices{kept}. dp x mp x pp must equal "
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
    """The quickest layout on the fewest doublings of the devices. More ranks add no memory to one machine."""
    if (capacity := rank_capacity(search.config, ranks)) is None or capacity.pooled:
        return None
    for doublings in range(1, 13):
        fitting = [each for each in search.estimates(ranks << doublings, open_keys) if search.fits(each, _HEADROOM)]
        if fitting:
            return min(fitting, key=_plainest_first)
    return None


def nearest_that_fits(module: nn.Module, config: Config) -> Estimate | None:
    """The fewest changed settings, and then the quickest. The same devices, if any layout on them fits."""
    search = Search(module, config, most_micro=config.parallel.micro_batch_size)
    given, every_key = search.given, set(Choice._fields)
    state = _STATE_BYTES * sum(weight.numel() for weight in module.parameters()) / given.ranks
    is_hopeless = not search.fits(Estimate(given, 0, state, 0, 0))
    for open_keys in () if is_hopeless else (every_key - {"mp"}, every_key):
        found = map(_with_default_cuts, search.estimates(given.ranks, open_keys, thorough=True))
        fitting = [each for each in found if search.fits(each, search.trusted_share) and each.choice != given]
        fitting.sort(key=lambda each: (len(each.choice.changes_from(given)), _plainest_first(each)))
        for _ in range(min(len(fitting), search.confirmable) if search.confirmable > 1 else 0):
            exact, plan = search.confirm(fitting.pop(0).choice)
            if plan is not None:
                return exact
        if safe := [each for each in fitting if search.fits(each, _HEADROOM)]:
            return safe[0]
    more = more_devices(search, given.ranks, every_key)
    return more and _with_default_cuts(more)


def _with_default_cuts(found: Estimate) -> Estimate:
    return found._replace(choice=found.choice._replace(stage_layers=None))
