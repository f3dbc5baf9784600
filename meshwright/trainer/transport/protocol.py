"""All that a rank knows of other ranks, and all that differs between the launchers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from meshwright.trainer.transport.backlog import Backlog


class Pending:
    """A started call. It keeps its tensors alive, and may be waited for more than once."""

    def __init__(self, result: Any = None, waits: Sequence[Callable[[], object]] = (), keep: object = None) -> None:
        self._result, self._waits, self._keep = result, waits, keep

    def wait(self) -> Any:
        for wait in self._waits:
            wait()
        self._waits, self._keep = (), None
        return self._result

    def then(self, call: Callable[[], object]) -> "Pending":
        """The same work, with a call to make once it has been waited for."""
        return Pending(self._result, [self.wait, call])


class Transport(Protocol):
    """Groups are named as in `Mesh.members`. The members of a group make the same calls in the same order."""

    rank: int
    backlog: Backlog  # which it may work on while it waits

    def as_shard(self, flat: Tensor, group: str) -> Tensor:
        """What to hold weights in, in place of this zeroed buffer. Gathering it may give the members' own memory.

        So after a gather, it may be written only once every member has joined a later call.
        """

    def all_reduce(self, x: Tensor, group: str) -> Pending:
        """May overwrite `x`."""

    def all_gather(self, x: Tensor, group: str, ranks: int, into: Tensor | None = None) -> Pending:
        """Stacks the members' tensors on a new first dim, perhaps in a buffer of which `x` is this rank's part."""

    def reduce_scatter(self, x: Tensor, group: str, in_place: bool = False) -> Pending:
        """Member i gets the sum of the members' `x[i]`, if `in_place` in its own `x[i]`."""

    def all_to_all(self, x: Tensor, group: str, traffic: Tensor) -> Pending:
        """Member i sends its next `traffic[i, j]` rows to member j, which gets them in the senders' order."""

    def exchange(self, group: str, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> tuple[Pending, Pending]:
        """With the other member of a pair. Returns the pending sends, and the pending filling of `receives`."""
