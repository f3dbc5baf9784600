"""Writes a rank's share of a checkpoint while it trains on."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from meshwright.conf.errors import RunError
from meshwright.trainer.checkpoints.boxes import Box
from meshwright.trainer.checkpoints.shards import write_boxes
from meshwright.trainer.checkpoints.store import step_folder


def write_in_background(share: Iterable[Box], rank: int, staging: Path, step: int) -> Future[None]:
    """Returns once this rank's share is copied, so that training can go on."""
    boxes = [box._replace(values=box.values.to("cpu", _saved_type(box), copy=True)) for box in share]
    writer = ThreadPoolExecutor(1, "checkpoint")
    written = writer.submit(_write, staging, step, rank, boxes)
    writer.shutdown(wait=False)
    return written


def _saved_type(box: Box) -> torch.dtype:
    return torch.promote_types(box.values.dtype, torch.float32)


def _write(staging: Path, step: int, rank: int, boxes: list[Box]) -> None:
    failed = f"The checkpoint of step {step} was not saved"
    for box in boxes:
        if not box.values.isfinite().all():
            raise RunError(f"{failed}, as {box.name} is not finite. Try a lower optim.lr.")
    try:
        write_boxes(step_folder(staging, step), rank, boxes)
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):  # torch.save words a failed write as its own fault
            cause = cause.__context__
        raise RunError(f"{failed} in {staging.parent}: {cause or error}. Earlier checkpoints are whole.") from error
