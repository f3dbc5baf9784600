"""Reads a step's batch while the step before it runs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from meshwright.trainer.data.batch import Batch, Batches


def read_ahead(data: Batches, steps: range) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "batches") as reader:
        reads = (reader.submit(data.training_batch, step) for step in steps)
        current = next(reads, None)
        while current is not None:
            following = next(reads, None)
            yield current.result()
            current = following
