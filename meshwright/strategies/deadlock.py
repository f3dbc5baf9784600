"""Proves that no rank can wait for ever under NCCL's rules: no tags, and any call may block until its peers join.

The ranks of a stage make the same calls in the same order, so groups within a stage cannot block. That leaves
one rank of each stage to play through.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from meshwright.strategies.ir.mesh import WORLD, Mesh, spans_stages, stages_of
from meshwright.strategies.plan import Stage, Variant
from meshwright.strategies.schedule.order import DeadlockError, Exchange
from meshwright.strategies.schedule.tasks import Task


class Call(NamedTuple):
    """A call completes once it is the next call of every stage in it."""

    stages: tuple[int, ...]
    what: Hashable


def prove_free_of_deadlock(stages: Sequence[Stage], mesh: Mesh) -> None:
    for index, stage in enumerate(stages):
        if not _calls_agree(stage.variants, mesh):
            raise DeadlockError(f"the ranks of stage {index} make different collective calls")
    columns = {tuple(id(stage.variants[index]) for stage in stages): index for index in range(len(stages[0].variants))}
    for column in columns.values():
        variants = [stage.variants[column] for stage in stages]
        for orders in ([stage.order for stage in stages], [stage.evaluation_order for stage in stages]):
            play([list(calls(index, order, len(stages), variants[index])) for index, order in enumerate(orders)])


def calls(index: int, order: Sequence[Task | Exchange], stages: int, variant: Variant | None = None) -> Iterator[Call]:
    """A stage's calls that involve other stages. Without a variant, only its transfers."""
    for step in order:
        if isinstance(step, Exchange):
            rising, falling = (step.sends, step.receives) if index < step.peer else (step.receives, step.sends)
            yield Call(stages_of(step.group), (rising, falling))
        elif variant is not None:
            for call in variant.program(step).collectives:
                if spans_stages(call.group):
                    yield Call(tuple(range(stages)) if call.group == WORLD else stages_of(call.group), call)


def play(programs: Sequence[Sequence[Call]]) -> None:
    queues = [deque(program) for program in programs]
    unchecked = list(range(len(queues)))
    while unchecked:
        queue = queues[unchecked.pop()]
        if queue and all(queues[stage] and queues[stage][0] == queue[0] for stage in queue[0].stages):
            for stage in queue[0].stages:
                queues[stage].popleft()
                unchecked.append(stage)
    if any(queues):
        waiting = (f"stage {index} waits in {queue[0].what}" for index, queue in enumerate(queues) if queue)
        raise DeadlockError("; ".join(waiting))


def _calls_agree(variants: Sequence[Variant], mesh: Mesh) -> bool:
    """The ranks of a replica make the same calls in the same order, and those that meet in one give it one shape.

    The rows of an all-to-all depend on the data, and are announced first.
    """
    made = [[call for program in variant.programs.values() for call in program.collectives] for variant in variants]
    if len({tuple((call.op, call.group) for call in calls) for calls in made}) > 1:
        return False
    for group in {call.group for call in made[0] if call.group == WORLD or not spans_stages(call.group)}:
        shaped = {
            id(variant): [call for call in calls if call.group == group and call.op != "all_to_all"]
            for variant, calls in zip(variants, made, strict=True)
        }
        for rank, variant in enumerate(variants):
            first = variants[mesh.index_in_replica(mesh.members(group, rank)[0])]
            if first is not variant and shaped[id(first)] != shaped[id(variant)]:
                return False
    return True
