"""How a launcher knows that a rank is alive."""

from collections.abc import Callable
from typing import Any, TypeVar

from meshwright.trainer.transport.device_waits import DeviceWaits

ResultT = TypeVar("ResultT")


class Heartbeat:
    """Tells a stuck rank from the ranks that only wait for it."""

    def __init__(self) -> None:
        self.waiting = False  # stays set if the wait fails
        self.device_waits: DeviceWaits | None = None  # under NCCL, where the device waits in place of the host
        self._tasks = self._tasks_seen = 0

    def count_task(self) -> None:
        self._tasks += 1

    def wait(self, call: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Makes a call that depends on other ranks."""
        self._set_waiting(True)
        result = call(*arguments)
        self._set_waiting(False)
        return result

    def beats(self) -> bool:
        """Whether the rank is starting up, is waiting, or has run a task since this was last asked."""
        seen, self._tasks_seen = self._tasks_seen, self._tasks
        waiting = self.waiting if self.device_waits is None else self.device_waits.poll()
        return waiting or self._tasks_seen == 0 or self._tasks_seen != seen

    def _set_waiting(self, waiting: bool) -> None:
        self.waiting = False  # a fault of its own GPU, which marking may raise, is no other rank's
        if self.device_waits is not None:
            self.device_waits.mark(waiting)
        self.waiting = waiting
