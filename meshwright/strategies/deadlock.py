"""Proves that no rank can wait for ever under NCCL's rules: no tags, and any call may block until its peers join.

The ranks of a stage make the same calls in the same order, so groups within a stage cannot block. That leaves
one rank of each stage to play through.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from meshwright.strategies.ir.mesh import AXES, WORLD, spans_stages, stages_of
from meshwright.strategies.plan import Stage, Variant
from meshwright.strategies.schedule.order import DeadlockError, Exchange
from meshwright.strategies.schedule.tasks import Task


class Call(NamedTuple):
    """A call completes once it is the next call of every stage in it."""

    stages: tuple[int, ...]
    what: Hashable


def prove_free_of_deadlock(stages: Sequence[Stage]) -> None:
    for index, stage in enumerate(stages):
        if len({_outline(variant) for variant in stage.variants}) > 1:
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


def _outline(variant: Variant) -> Hashable:
    """The calls in order. Shapes need to agree only where the call spans a replica's ranks."""
    return tuple(
        tuple(
            call if call.group == WORLD or call.group in AXES.keys() - {"dp"} else (call.op, call.group)
            for call in program.collectives
        )
        for program in variant.programs.values()
    )
