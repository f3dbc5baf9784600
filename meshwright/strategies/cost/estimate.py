"""Scales the costs of a short compiled copy of a model to any layout: quick enough to rank thousands of them."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from meshwright.strategies.cost.balance import balance
from meshwright.strategies.cost.choice import Choice
from meshwright.strategies.cost.machine import Machine
from meshwright.strategies.cost.memory import transfer_sizes
from meshwright.strategies.cost.prediction import PlanCosts
from meshwright.strategies.cost.timing import StepTime, program_seconds, spread_on
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.schedule.tasks import most_in_flight

PROFILED_LAYERS = 3
_BUCKET_BYTES = 25 * 2**20


class Part(NamedTuple):
    """Seconds and bytes of one rank. Each field is a number, or an array with one for each stage."""

    forward: np.ndarray
    backward: np.ndarray
    weight: np.ndarray
    prepare: np.ndarray  # once a step
    update: np.ndarray
    weights: np.ndarray
    copies: np.ndarray  # of weights, made once a step
    saved: np.ndarray  # from forward to backward
    deferred: np.ndarray  # from backward to the weight gradients
    scratch: np.ndarray


class Profile(NamedTuple):
    """`parts` has a row of Part's fields for what precedes the layers, for one layer, and for what follows."""

    parts: np.ndarray
    boundary: float  # the bytes that one micro-batch sends on
    tied: float  # the bytes of weights that both ends hold
    state_tensors: int  # the optimizer's, for each parameter


class Estimate(NamedTuple):
    """`communication` and `bubble` are shares of the step. `exact` if it comes from the whole compiled plan."""

    choice: Choice
    seconds: float
    bytes: float
    communication: float
    bubble: float
    exact: bool = False

    @classmethod
    def of(cls, choice: Choice, time: StepTime, needed: float, exact: bool = False) -> "Estimate":
        return cls(choice, time.seconds, needed, time.communication / time.seconds, time.bubble, exact)


def profile_of(costs: PlanCosts, machine: Machine, layers: int) -> Profile:
    plan, rows = costs.plan, []
    for stage, (rank, *_) in enumerate(costs.ranks):
        tasks = [rank.programs[role, stage] for role in ("forward", "backward", "weight")]
        once = [rank.programs[role, 0] for role in ("lr", "optimizer")]
        seconds = [program_seconds(each, machine, spread_on(machine, plan.mesh, 0)).alone for each in tasks + once]
        saved, deferred = tasks[0].kept, tasks[0].kept + tasks[1].kept
        scratch = max(tasks[0].peak - saved, tasks[1].peak, tasks[2].peak + deferred - saved)
        rows.append([*seconds, rank.weights, once[0].kept, saved, deferred, scratch])
    ends = np.array([rows[0], np.zeros(len(rows[0])), rows[-1] if len(rows) > 1 else np.zeros(len(rows[0]))], float)
    if len(rows) == PROFILED_LAYERS:
        ends[1] = np.array(rows[1]) / (layers - 2)
        ends[::2, :-1] = np.maximum(ends[::2, :-1] - ends[1, :-1], 0)
    tied = sum(each.largest_shard * each.dtype.itemsize for each in plan.parameters.values() if len(each.stages) > 1)
    return Profile(ends, transfer_sizes(plan, 0).get(("activation", 1), 0), tied, len(plan.optimizer_state))


def balanced_cuts(profile: Profile, layers: int, chunks: int) -> tuple[int, ...]:
    """Costs are in twentieths of a layer, so that most profiles share one answer."""
    first, layer, head = profile.parts[:, :3].sum(1)
    first, head = (round(20 * each / layer) if layer else 0 for each in (first, head))
    starts = balance((first + 20, *[20] * (layers - 1), head))(chunks)
    return tuple(end - start for start, end in itertools.pairwise([0, *starts, layers]))


class ScaledCosts:
    """Each stage's costs under a choice that has its cuts. `overlapped` if dp's collectives run beside other work."""

    def __init__(self, choice: Choice, profile: Profile, batch: int, overlapped: bool) -> None:
        self.choice, self.profile, self.overlapped = choice, profile, overlapped
        self.sharding, self.micro_batches = (
            choice.sharding * (choice.dp > 1),
            batch // (choice.dp * choice.micro_batch_size),
        )
        self.stage, self.layers = np.arange(choice.pp), np.array(choice.stage_layers).reshape(-1, choice.pp).sum(0)
        self.holds = np.stack([self.stage == 0, self.layers, self.stage == choice.pp - 1], 1)  # of each part
        self.part = Part(*(self.holds @ profile.parts).T)
        self.weights = self.part.weights - profile.tied * (choice.pp == 1)

    def time(self, machine: Machine) -> StepTime:
        """The slowest stage runs every micro-batch, after the others have filled the pipeline."""
        choice, part, count = self.choice, self.part, self.micro_batches
        work = part.forward + part.backward + part.weight + part.prepare * (0, 0, 1, 2)[self.sharding]
        once, each = self._waiting(machine, work)
        task, filling = work + each, 1 / choice.chunks if count >= choice.pp else 1
        if choice.schedule == "zero_bubble":
            filling = max(0.0, 1 - min(1, count / choice.pp) * 2 * part.weight.sum() / task.sum())
        update = part.prepare + part.update / (choice.dp if self.sharding else 1)
        seconds = count * task.max() + (task.sum() - task.max()) * filling + (update + once).max()
        return StepTime(float(seconds), (count * work + update).mean(), (count * each + once).mean())

    def _waiting(self, machine: Machine, work: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The seconds in collectives and transfers: once a step, and for each micro-batch."""
        choice, sharding = self.choice, self.sharding
        dp_spread, stage_spread = _spreads(choice[:3], machine.devices_per_node)
        calls = np.maximum(self.weights / _BUCKET_BYTES, self.layers + 1 if sharding > 1 else 1)
        reduce, gather, scatter = (
            calls * machine.collective_seconds(op, self.weights / calls, dp_spread)
            for op in ("all_reduce", "all_gather", "reduce_scatter")
        )
        once = (reduce, scatter + gather, gather, 0 * gather)[sharding]
        each = (0 * gather, 0 * gather, scatter, scatter + 2 * gather)[sharding]
        if self.overlapped and machine.overlaps:
            once = np.maximum(once - self.part.backward / choice.chunks, once / 2 * (sharding > 0))
            each = np.maximum(each - work, 0)
        if choice.pp == 1:
            return once, each
        sends = choice.chunks * (1 if not machine.overlaps else 1.5 if choice.chunks > 1 else 2)  # as simulations show
        tied = machine.collective_seconds(
            "all_reduce", self.profile.tied / (choice.dp if sharding else 1), stage_spread
        )
        return once + tied, each + sends * machine.send_seconds(self.profile.boundary, stage_spread)

    def peaks(self) -> list[float]:
        choice, part, sharding = self.choice, self.part, self.sharding
        in_flight = most_in_flight(choice.schedule, choice.pp, self.micro_batches, choice.chunks)
        activations = np.minimum(self.micro_batches * choice.chunks, in_flight) * part.saved / choice.chunks
        if choice.schedule == "zero_bubble":
            put_off = np.minimum(self.micro_batches, self.stage + 1) * part.deferred
            activations += put_off - np.minimum(part.saved, part.deferred)
        sizes = {1: self.profile.state_tensors, 2: 1, 3: 1}  # by the sharding stage that splits them
        state = self.weights * sum(size / choice.dp if sharding >= stage else size for stage, size in sizes.items())
        largest = Part(*((self.holds > 0)[:, :, None] * self.profile.parts).max(1).T)
        scratch = largest.scratch + largest.weights * (0, 0, 0.5, 1)[sharding] * (1 + self.overlapped)
        transfers = 3 * self.profile.boundary * (choice.pp > 1)
        return (state + part.copies * (sharding < 3) + activations + scratch + transfers).tolist()


@functools.lru_cache(maxsize=1024)
def _spreads(degrees: tuple[int, ...], devices_per_node: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of a dp group, and of the first and the last stage."""
    mesh, nodes = Mesh(*degrees), Machine({}, {}, {}, devices_per_node=devices_per_node)
    return nodes.spread(mesh.members("dp", 0)), nodes.spread([0, mesh.size - 1])
