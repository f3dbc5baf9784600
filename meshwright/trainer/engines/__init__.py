"""What a rank's loop needs of an engine."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch

from meshwright.strategies.plan import Plan, Stage
from meshwright.trainer.data.dataset import Batch
from meshwright.trainer.runtime.executor import Fetched
from meshwright.trainer.runtime.transport import Transport


class Engine(Protocol):
    """Each task of `stage.order` is one call of an entry of `programs`, which is how a step is timed."""

    plan: Plan
    stage: Stage
    device: torch.device
    transport: Transport
    programs: dict[tuple[str, int], Any]

    @property
    def state(self) -> Any:
        """The weights and the optimizer's state. It has `local_weights(transport)` and `inspected_share(row)`."""

    def use_transport(self, transport: Transport) -> None: ...

    def train_step(self, step: int, batch: Batch) -> tuple[dict[str, float], Fetched]: ...

    def evaluate(self, step: int, batches: Iterable[Batch]) -> float | None: ...
