"""The task graph. Schedules differ only in its lanes' capacities, and in whether weight gradients get a lane."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.strategies.ir.mesh import Shard


class Task(NamedTuple):
    """One run of a program. Chunk c lives on stage c modulo the number of stages."""

    role: str  # lr, forward, backward, weight, optimizer or evaluate
    chunk: int
    micro_batch: int = 0

    @property
    def per_micro_batch(self) -> bool:
        return self.role not in ("lr", "optimizer")

    def __str__(self) -> str:
        return f"{self.role}_{self.chunk}({self.micro_batch})" if self.per_micro_batch else self.role


class Edge(NamedTuple):
    """Within a stage, the producer role may run at most `capacity` tasks ahead of the consumer role."""

    producer: str
    consumer: str
    capacity: int


@dataclass(frozen=True)
class TaskGraph:
    """For each stage: a lane of tasks for each role, highest priority first, and the edges between the lanes."""

    lanes: Sequence[dict[str, list[Task]]]
    edges: Sequence[Sequence[Edge]]
    chunks: int  # over all stages

    def source(self, task: Task) -> Task | None:
        """The task on another stage whose result this one receives."""
        step = {"forward": -1, "evaluate": -1, "backward": 1}.get(task.role)
        return task._replace(chunk=task.chunk + step) if step and 0 <= task.chunk + step < self.chunks else None


def training_graph(schedule: str, stages: int, micro_batches: int, chunks_per_stage: int = 1) -> TaskGraph:
    rounds = _rounds(micro_batches, stages if chunks_per_stage > 1 else micro_batches)
    lanes, edges, capacities = [], [], most_in_flight(schedule, stages, micro_batches, chunks_per_stage)
    for stage in range(stages):
        chunks = range(stage, stages * chunks_per_stage, stages)
        lane = {"lr": [Task("lr", stage)]}
        for role in ("forward", "backward", "weight")[: 2 + (schedule == "zero_bubble")]:
            ordered = chunks if role == "forward" else chunks[::-1]
            lane[role] = [Task(role, chunk, micro) for group in rounds for chunk in ordered for micro in group]
        lanes.append(lane | {"optimizer": [Task("optimizer", stage)]})
        edges.append([Edge("forward", "backward", capacities[stage])])
        if schedule == "zero_bubble":  # later stages put weight gradients off, up to the first stage's memory
            edges[-1] += [Edge("forward", "weight", stages), Edge("backward", "weight", stage + 1)]
    return TaskGraph(lanes, edges, stages * chunks_per_stage)


def most_in_flight(schedule: str, stages: int, micro_batches: int, chunks_per_stage: int) -> list[int]:
    """For each stage, how many forward tasks may be ahead of their backward."""
    if schedule == "gpipe":
        return [micro_batches] * stages
    to_loss = range(stages, 0, -1)  # one micro-batch for each stage between here and the loss
    if chunks_per_stage == 1:
        return list(to_loss)
    first_round = -(-micro_batches // max(1, micro_batches // stages))  # passes through the earlier chunks first
    return [2 * count - 1 + (chunks_per_stage - 1) * first_round for count in to_loss]


def evaluation_graph(stages: int, chunks_per_stage: int = 1) -> TaskGraph:
    chunks = stages * chunks_per_stage
    lanes = [
        {"evaluate": [Task("evaluate", chunk) for chunk in range(stage, chunks, stages)]} for stage in range(stages)
    ]
    return TaskGraph(lanes, [[]] * stages, chunks)


def _rounds(micro_batches: int, least: int) -> list[range]:
    """The micro-batches in as many rounds of at least `least` as they fill, longest first."""
    bounds = itertools.accumulate(Shard.balanced(0, micro_batches, max(1, micro_batches // least)).sizes, initial=0)
    return [range(*pair) for pair in itertools.pairwise(bounds)]
