"""Whether a plan fits its devices, and what to say if it does not."""

from torch import nn

from meshwright.conf.schema import Config
from meshwright.strategies.cost.choice import Choice
from meshwright.strategies.cost.prediction import PlanCosts
from meshwright.strategies.plan import Plan
from meshwright.trainer.planner.hardware import rank_capacity, timing
from meshwright.trainer.planner.search import nearest_that_fits
from meshwright.trainer.planner.units import size_text


def overflow(config: Config, plan: Plan) -> float:
    """The bytes that a rank needs, if they are more than it has, and else 0."""
    capacity = rank_capacity(config, plan.mesh.size)
    if capacity is None or (config.cluster.fused_attention and _generous_bound(plan) < capacity.bytes):
        return 0
    needed = capacity.needed(PlanCosts.of(plan, config.cluster.fused_attention).peaks)
    return needed if needed > capacity.bytes else 0


def _generous_bound(plan: Plan) -> int:
    """Spares most small jobs the walk through their programs: it frees nothing, and allows for temporaries."""
    bound = 0
    for stage in plan.stages:
        values = (node.meta["val"] for nodes in getattr(stage.variants[0], "nodes", {}).values() for node in nodes)
        bound = max(bound, sum(getattr(value, "nbytes", 0) for value in values))
    return 4 * bound * max(plan.timeline.most_held(index) for index in range(plan.mesh.pp))


def does_not_fit(module: nn.Module, config: Config, needed: float) -> str:
    given = Choice.of(config)
    capacity = rank_capacity(config, given.ranks)
    assert capacity is not None
    owner = "its share of this machine is" if capacity.pooled else "a device has"
    text = f"This layout does not fit: a rank needs {size_text(needed)}, and {owner} {size_text(capacity.bytes)}."
    if timing(config, given.ranks, may_launch=True) is None:
        return f"{text} Add cluster=a100 or cluster=h100 to see the nearest one that does."
    if (nearest := nearest_that_fits(module, config)) is None:
        return f"{text} No other layout fits either. Use a smaller model or shorter sequences, or cluster= for GPUs."
    changes = nearest.choice.changes_from(given)
    changes += [f"parallel.devices={nearest.choice.ranks}"] * (
        config.parallel.devices not in (None, nearest.choice.ranks)
    )
    devices = f" on {nearest.choice.ranks:,} devices" * (nearest.choice.ranks != given.ranks)
    return f"{text} The nearest that does needs {size_text(nearest.bytes)}{devices}: {' '.join(changes)}"
