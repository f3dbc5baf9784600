"""Scores the validation sets."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from meshwright.trainer.data.batch import Batch, Batches
from meshwright.trainer.engines.protocol import Engine
from meshwright.trainer.runtime.events import Evaluated


def validate(engine: Engine, data: Batches, step: int) -> Evaluated:
    """`val_loss` is the mean over all counted targets. If there are several sets, each has its own too."""
    losses, counts, plan = {}, Counter[str](), engine.plan

    def counting(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            counts[batch.of_set] += batch.target_count
            yield batch

    everything = data.validation_batches(plan.micro_batch_size * plan.mesh.dp)
    for name, batches in itertools.groupby(everything, lambda batch: batch.of_set):
        if (loss := engine.evaluate(step, counting(batches))) is not None:
            losses[name] = loss
    mean = {"val_loss": sum(loss * (counts[name] / counts.total()) for name, loss in losses.items())} if losses else {}
    return Evaluated(mean | {f"val_loss/{name}": loss for name, loss in losses.items() if name}, counts.total())
