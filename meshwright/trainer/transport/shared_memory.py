"""The transport between the CPU ranks of one machine. It spares gloo's sockets, its copies and its threads.

A group meets in rounds. In a round each member writes to a slot of its own, rings the others, and reads their slots
once all have rung. A call's last round is left open until it is waited for, or until the group's next call.
"""

import contextlib
import os
import select
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from meshwright.strategies.ir.mesh import Mesh
from meshwright.trainer.transport.backlog import Backlog
from meshwright.trainer.transport.heartbeat import Heartbeat
from meshwright.trainer.transport.protocol import Pending

_SLOT_BYTES = 2**20  # stays in cache between its writer and its readers
_ROWS_SLOT_BYTES = 2**23  # only a call's last round runs beside other work, so an all-to-all should take one
_ALIGNMENT = 64
_POLL_S = 0.002  # before sleeping, as waking a core takes longer than most waits


class _Board:
    """Rounds alternate between two sets of slots, so none is rewritten before everyone has read it."""

    def __init__(
        self,
        stem: Path,
        size: int,
        index: int,
        slot_bytes: int,
        timeout_s: float,
        heartbeat: Heartbeat,
        backlog: Backlog,
    ) -> None:
        self.size, self.index, self.slot_bytes = size, index, slot_bytes
        self.peers = [member for member in range(size) if member != index]
        self._timeout_s, self._heartbeat, self._backlog = timeout_s, heartbeat, backlog
        with stem.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, 2 * size * slot_bytes)  # a full disk fails here, not as a bus error
        memory = torch.from_file(str(stem), shared=True, size=2 * size * slot_bytes, dtype=torch.uint8)
        self._memory, self._typed = memory.view(2, size, slot_bytes), dict[torch.dtype, list[Sequence[Tensor]]]()
        self._bells = [_open_pipe(Path(f"{stem}-{member}")) for member in range(size)]
        self._bell = select.poll()
        self._bell.register(self._bells[index], select.POLLIN)
        self._side, self._rung, self._open = 0, [0, 0], Pending()

    def begin(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """Ends the round before. Returns each member's slot."""
        self._open.wait()
        self._side ^= 1
        if dtype not in self._typed:
            self._typed[dtype] = [side.unbind() for side in self._memory.view(dtype)]
        return self._typed[dtype][self._side]

    def ring(self, read: Callable[[], object]) -> Pending:
        for peer in self.peers:
            os.write(self._bells[peer], bytes([self._side]))  # the system call also orders the writes before it
        self._open = Pending(waits=[self._await_peers, read])
        return self._open

    def _await_peers(self) -> None:
        self._backlog.work(until=self._have_all_rung)
        self._heartbeat.wait(self._idle)
        self._rung[self._side] = 0

    def _idle(self) -> None:
        polling_until, slept_s = time.perf_counter() + _POLL_S, 0
        while not self._have_all_rung():
            if time.perf_counter() < polling_until:
                os.sched_yield()
            elif not self._bell.poll(1000) and (slept_s := slept_s + 1) > self._timeout_s:
                # The seconds are counted, so that a suspended job does not time out.
                raise TimeoutError(f"no answer within run.timeout={self._timeout_s:g}")

    def _have_all_rung(self) -> bool:
        if self._rung[self._side] < len(self.peers) and self._bell.poll(0):
            for side in os.read(self._bells[self.index], 2 * self.size):
                self._rung[side] += 1
        return self._rung[self._side] == len(self.peers)


class SharedMemoryTransport:
    """The ranks share `folder`. It lasts as long as its process."""

    def __init__(self, mesh: Mesh, rank: int, folder: Path, timeout_s: float, heartbeat: Heartbeat) -> None:
        self.rank, self.backlog, self._mesh, self._folder = rank, Backlog(), mesh, folder
        self._waiting = timeout_s, heartbeat, self.backlog
        self._boards: dict[tuple[str, str], _Board] = {}
        self._gathered: dict[tuple[int, torch.Size], Tensor] = {}  # by the address and shape of the own shard

    def as_shard(self, flat: Tensor, group: str) -> Tensor:
        """The members' shards lie end to end in one file in memory, which they all map."""
        members = self._mesh.members(group, self.rank)
        with os.fdopen(os.memfd_create("weights"), "wb") as own:
            owner, number = self.all_gather(torch.tensor([os.getpid(), own.fileno()]), group, len(members)).wait()[0]
            size = len(members) * len(flat)
            whole = torch.from_file(f"/proc/{owner}/fd/{number}", shared=True, size=size, dtype=flat.dtype)
            self.all_reduce(torch.zeros(1), group).wait()  # the first member's file stays open until all have it
        stacked = whole.view(len(members), -1)
        shard = stacked[members.index(self.rank)]
        self._gathered[shard.data_ptr(), shard.shape] = stacked
        return shard

    def all_reduce(self, x: Tensor, group: str) -> Pending:
        x, board = x.contiguous(), self._board("collective", group, _SLOT_BYTES)
        if board.size == 2:  # both members get the same bits, as a sum of two commutes
            flat = x.view(-1)
            return _returning(x, _share(board, flat, {board.peers[0]: flat}, Tensor.add_))
        parts = x.view(-1).tensor_split(board.size)
        _scatter_sums(board, parts, parts[board.index]).wait()
        others = {peer: parts[peer] for peer in board.peers}
        return _returning(x, _share(board, parts[board.index], others, Tensor.copy_))

    def all_gather(self, x: Tensor, group: str, ranks: int, into: Tensor | None = None) -> Pending:
        board, own = self._board("collective", group, _SLOT_BYTES), x.reshape(-1)
        if into is None and (gathered := self._gathered.get((x.data_ptr(), x.shape))) is not None:
            board.begin(x.dtype)  # an empty round, to learn that the peers' updates are done
            return _returning(gathered, board.ring(lambda: None))
        stacked = x.new_empty(ranks, *x.shape) if into is None else into.view(ranks, *x.shape)
        rows = dict(enumerate(stacked.view(ranks, -1)))
        if rows[board.index].data_ptr() == own.data_ptr():
            del rows[board.index]
        return _returning(stacked, _share(board, own, rows, Tensor.copy_))

    def reduce_scatter(self, x: Tensor, group: str, in_place: bool = False) -> Pending:
        x, board = x.contiguous(), self._board("collective", group, _SLOT_BYTES)
        total = x[board.index] if in_place else x.new_empty(x.shape[1:])
        return _returning(total, _scatter_sums(board, x.view(board.size, -1).unbind(), total.view(-1)))

    def all_to_all(self, x: Tensor, group: str, traffic: Tensor) -> Pending:
        board, sizes = self._board("rows", group, _ROWS_SLOT_BYTES), (traffic * x.shape[1]).tolist()
        result = x.new_empty(int(traffic[:, board.index].sum()), x.shape[1])
        leaving = x.reshape(-1).split(sizes[board.index])
        arriving = result.view(-1).split([row[board.index] for row in sizes])
        arriving[board.index].copy_(leaving[board.index])

        def read(span: slice, part_from: Callable[[int, int], Tensor]) -> None:
            for peer in board.peers:
                arriving[peer][span].copy_(part_from(peer, len(arriving[peer][span])))

        return _returning(result, _deal(board, leaving, max(map(max, sizes)), read))

    def exchange(self, group: str, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> tuple[Pending, Pending]:
        size = max(_ALIGNMENT, *(sum(_aligned(x.nbytes) for x in side) for side in (sends, receives)))  # alike on both
        board = self._board(f"exchange-{size}", group, size)
        slots = board.begin(torch.uint8)
        for place, x in zip(_places(slots[board.index], sends), sends, strict=True):
            place.copy_(x)
        arriving = list(zip(receives, _places(slots[board.peers[0]], receives), strict=True))
        return Pending(), board.ring(lambda: [x.copy_(place) for x, place in arriving])

    def _board(self, kind: str, group: str, slot_bytes: int) -> _Board:
        if (kind, group) not in self._boards:
            members = self._mesh.members(group, self.rank)
            stem, index = self._folder / f"{kind}-{group}-{members[0]}", members.index(self.rank)
            self._boards[kind, group] = _Board(stem, len(members), index, slot_bytes, *self._waiting)
        return self._boards[kind, group]


def _share(board: _Board, own: Tensor, results: dict[int, Tensor], take: Callable[[Tensor, Tensor], object]) -> Pending:
    """Shows `own` to the peers, and takes what each member shows into its entry of `results`, if it has one."""

    def read(slots: Sequence[Tensor], span: slice) -> None:
        for member, result in results.items():
            part = result[span]
            take(part, slots[member][: len(part)])

    pending, width = Pending(), board.slot_bytes // own.itemsize
    for start in range(0, max(len(own), *map(len, results.values())), width):
        slots, span = board.begin(own.dtype), slice(start, start + width)
        part = own[span]
        slots[board.index][: len(part)].copy_(part)
        pending = board.ring(partial(read, slots, span))
    return pending


def _scatter_sums(board: _Board, parts: Sequence[Tensor], total: Tensor) -> Pending:
    """Member i gets the sum of everyone's `parts[i]` in `total`, which may be that very part."""

    def read(span: slice, part_from: Callable[[int, int], Tensor]) -> None:
        so_far, result = parts[board.index][span], total[span]
        for peer in board.peers:
            so_far = torch.add(so_far, part_from(peer, len(result)), out=result)

    return _deal(board, parts, max(map(len, parts)), read)


def _deal(
    board: _Board, parts: Sequence[Tensor], longest: int, read: Callable[[slice, Callable[[int, int], Tensor]], None]
) -> Pending:
    """Shows `parts[i]` to member i, a span at a time. `read` can ask for so many elements of what a peer shows."""
    width = board.slot_bytes // parts[0].itemsize // len(board.peers)

    def place(slots: Sequence[Tensor], reader: int, writer: int, length: int) -> Tensor:
        return slots[writer].narrow(0, (reader - (reader > writer)) * width, length)

    pending = Pending()
    for start in range(0, longest, width):
        slots, span = board.begin(parts[0].dtype), slice(start, start + width)
        for peer in board.peers:
            part = parts[peer][span]
            place(slots, peer, board.index, len(part)).copy_(part)
        pending = board.ring(partial(read, span, partial(place, slots, board.index)))
    return pending


def _returning(result: Tensor, last_round: Pending) -> Pending:
    return Pending(result, [last_round.wait])


def _places(slot: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of a slot of bytes, shaped like these tensors and laid end to end."""
    places, start = [], 0
    for x in tensors:
        places.append(slot[start : start + x.nbytes].view(x.dtype).view(x.shape))
        start += _aligned(x.nbytes)
    return places


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _open_pipe(path: Path) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path)
    return os.open(path, os.O_RDWR)
