"""Work that a rank puts off, to do while it waits for another."""

from collections.abc import Callable
from functools import partial


class Backlog:
    """Calls with different names touch different memory, and those with one name keep their order.

    So no result depends on when they run. At most one call of each name is held.
    """

    def __init__(self) -> None:
        self._calls: dict[str, Callable[[], object]] = {}

    def add(self, name: str, call: Callable[..., object], *arguments: object) -> None:
        if name in self._calls:
            self._calls.pop(name)()
        self._calls[name] = partial(call, *arguments)

    def work(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._calls and not until():
            self._calls.pop(next(iter(self._calls)))()
