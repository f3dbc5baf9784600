"""Plays each stage's order of tasks and transfers on a machine."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple

from meshwright.strategies.cost.machine import Machine
from meshwright.strategies.cost.memory import transfer_sizes
from meshwright.strategies.cost.programs import ProgramCost, RankCost, Run, Start
from meshwright.strategies.ir.mesh import Mesh, spans_stages
from meshwright.strategies.plan import Plan
from meshwright.strategies.schedule.order import Exchange, Transfer
from meshwright.strategies.schedule.tasks import Task

Spread = Callable[[str], tuple[int, int]]  # of a named group over the nodes


class Seconds(NamedTuple):
    compute: float
    communication: float  # what the rank waits for
    joint: float = 0  # collectives with other stages, which start once all of those have arrived
    tail: float = 0  # collectives that the last micro-batch leaves running

    @property
    def alone(self) -> float:
        return self.compute + self.communication


class StepTime(NamedTuple):
    """The step, and the mean rank's part of it that is computing or waiting in collectives."""

    seconds: float
    compute: float
    communication: float

    @property
    def bubble(self) -> float:
        return max(0.0, 1 - (self.compute + self.communication) / self.seconds)


def spread_on(machine: Machine, mesh: Mesh, stage: int) -> Spread:
    """The worse of the groups of the stage's first and last rank."""
    ends = [stage * mesh.size // mesh.pp, (stage + 1) * mesh.size // mesh.pp - 1]
    return functools.cache(lambda group: max(machine.spread(mesh.members(group, rank)) for rank in ends))


def program_seconds(program: ProgramCost, machine: Machine, spread: Spread) -> Seconds:
    """Where the machine overlaps them, collectives queue for their wires: a node's own, or the network."""
    now = compute = joint = late = late_end = 0.0
    ends, wire_free = dict[str, float](), [0.0, 0.0]
    for step in program.steps:
        if isinstance(step, Run):
            seconds = 0 if step.last_only else sum(map(machine.compute_seconds, step.work))
            now, compute = now + seconds, compute + seconds
        elif isinstance(step, Start):
            seconds = machine.collective_seconds(step.op, step.bytes, spread(step.group))
            if step.last_only:
                late, late_end = late + seconds, max(now, late_end) + seconds
            elif spans_stages(step.group):
                joint += seconds
            elif machine.overlaps:
                wire = spread(step.group)[0] > 1
                ends[step.name] = wire_free[wire] = max(now, wire_free[wire]) + seconds
            else:
                now += seconds
        else:
            now = max(now, ends.get(step.name, 0))
    return Seconds(compute, now - compute, joint, max(0, late_end - now) if machine.overlaps else late)


def step_time(plan: Plan, costs: Sequence[Sequence[RankCost]], machine: Machine) -> StepTime:
    """`costs` has each stage's distinct ranks. They meet in collectives, so the slowest sets each task's time."""
    spreads = [spread_on(machine, plan.mesh, index) for index in range(plan.mesh.pp)]
    seconds = [
        {
            key: max((program_seconds(rank.programs[key], machine, spread) for rank in ranks), key=lambda s: s.alone)
            for key in ranks[0].programs
        }
        for ranks, spread in zip(costs, spreads, strict=True)
    ]
    player = _Player(plan, machine)
    player.play([player.stage(index, seconds[index], spreads[index]) for index in range(plan.mesh.pp)])
    # The gradient norm joins every stage, so the updates end together.
    updates = [each["optimizer", 0] for each in seconds]
    tails = [sum(program.tail for program in each.values()) for each in seconds]
    joint = max(update.joint for update in updates)
    ends = [end + tail + update.alone for end, tail, update in zip(player.ends, tails, updates, strict=True)]
    compute = player.compute + sum(update.compute for update in updates)
    communication = player.communication + sum(tails) + sum(update.communication for update in updates)
    return StepTime(max(ends) + joint, compute / plan.mesh.pp, communication / plan.mesh.pp + joint)


class _Player:
    """A transfer starts once both of its stages have posted it. Only the task that needs it waits."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine, self.sizes = plan, machine, transfer_sizes(plan, 0)
        self.posted: dict[Transfer, list[float]] = defaultdict(list)
        self.ends = [0.0] * plan.mesh.pp
        self.compute = self.communication = 0.0

    def play(self, stages: Sequence[Generator[None, None, None]]) -> None:
        """A stage yields while it waits for a peer. The order is proved free of deadlock, so all of them end."""
        waiting = deque(stages)
        while waiting:
            stage = waiting.popleft()
            if next(stage, "ended") is None:
                waiting.append(stage)

    def stage(
        self, index: int, seconds: Mapping[tuple[str, int], Seconds], spread: Spread
    ) -> Generator[None, None, None]:
        now = 0.0
        arriving: dict[Task, tuple[Transfer, float]] = {}
        for step in self.plan.stages[index].order:
            if isinstance(step, Exchange):
                for transfer in (*step.sends, *step.receives):
                    size = self.sizes[transfer.direction, transfer.target.chunk]
                    duration = self.machine.send_seconds(size, spread(step.group))
                    if not self.machine.overlaps:  # each side's core does half of the copying
                        now, self.communication, duration = now + duration / 2, self.communication + duration / 2, 0
                    self.posted[transfer].append(now)
                    if transfer in step.receives:
                        arriving[transfer.target] = transfer, duration
            elif step.role != "optimizer":
                if step in arriving:
                    transfer, duration = arriving.pop(step)
                    while len(self.posted[transfer]) < 2:
                        yield
                    now = max(now, max(self.posted.pop(transfer)) + duration)
                task = seconds[step.role, step.chunk if step.per_micro_batch else 0]
                now += task.alone
                self.compute += task.compute
                self.communication += task.communication
        self.ends[index] = now
