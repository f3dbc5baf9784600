"""The transport on torch.distributed: gloo on CPUs, NCCL on GPUs."""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.strategies.ir.mesh import WORLD
from meshwright.strategies.plan import Plan
from meshwright.trainer.transport.backlog import Backlog
from meshwright.trainer.transport.device_waits import group_timeout
from meshwright.trainer.transport.heartbeat import Heartbeat
from meshwright.trainer.transport.protocol import Pending

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def loopback_only() -> dict[str, str]:
    """The environment that keeps the sockets of gloo and NCCL on this machine."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


class DistributedTransport:
    def __init__(
        self, plan: Plan, rank: int, device: torch.device, store: dist.Store, timeout_s: float, heartbeat: Heartbeat
    ) -> None:
        self.rank, self.mesh, self._heartbeat, self.backlog = rank, plan.mesh, heartbeat, Backlog()
        timeout = group_timeout(timeout_s, heartbeat.device_waits)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
            # torch also aborts a process whose watchdog is blocked in CUDA, by default after eight minutes.
            os.environ.setdefault("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", str(int(max(timeout.total_seconds(), 480))))
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            timeout=timeout,
            world_size=self.mesh.size,
            rank=rank,
            store=store,
            device_id=device if on_gpu else None,
        )
        self.groups: dict[str, Any] = {WORLD: dist.group.WORLD}
        for name in plan.groups():
            if name != WORLD:  # every rank takes part in making every group, in one order
                for members in sorted({self.mesh.members(name, other) for other in range(self.mesh.size)}):
                    group = dist.new_group(list(members), timeout)
                    if rank in members:
                        self.groups[name] = group

    def close(self) -> None:
        dist.barrier()  # a rank that left early would reset its peers' connections
        dist.destroy_process_group()

    def as_shard(self, flat: Tensor, group: str) -> Tensor:
        return flat

    def all_reduce(self, x: Tensor, group: str) -> Pending:
        x = x.contiguous()
        return Pending(x, self._start(dist.all_reduce, group, x))

    def all_gather(self, x: Tensor, group: str, ranks: int, into: Tensor | None = None) -> Pending:
        x, stacked = x.contiguous(), x.new_empty(ranks, *x.shape) if into is None else into.view(ranks, *x.shape)
        return Pending(stacked, self._start(_all_gather, group, stacked.view(-1), x.view(-1)), x)

    def reduce_scatter(self, x: Tensor, group: str, in_place: bool = False) -> Pending:
        x = x.contiguous()
        shard = x[dist.get_rank(self.groups[group])] if in_place else x.new_empty(x.shape[1:])
        return Pending(shard, self._start(_reduce_scatter, group, shard.view(-1), x.view(-1)), x)

    def all_to_all(self, x: Tensor, group: str, traffic: Tensor) -> Pending:
        x, index = x.contiguous(), dist.get_rank(self.groups[group])
        arriving, leaving = traffic[:, index].tolist(), traffic[index].tolist()
        result = x.new_empty(sum(arriving), *x.shape[1:])
        send = partial(dist.all_to_all_single, output_split_sizes=arriving, input_split_sizes=leaving)
        return Pending(result, self._start(send, group, result, x), x)

    def exchange(self, group: str, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> tuple[Pending, Pending]:
        (peer,) = set(self.mesh.members(group, self.rank)) - {self.rank}
        calls = [dist.P2POp(dist.irecv, x, peer, self.groups[group]) for x in receives]
        calls += [dist.P2POp(dist.isend, x, peer, self.groups[group]) for x in sends]
        waits = self._waits(*self._heartbeat.wait(dist.batch_isend_irecv, calls)) if calls else []
        if len(waits) != len(calls):  # NCCL runs the batch as one piece of work
            together = Pending(waits=waits, keep=sends)
            return together, together
        return Pending(waits=waits[len(receives) :], keep=sends), Pending(waits=waits[: len(receives)])

    def _start(self, collective: Callable[..., Any], group: str, *tensors: Tensor) -> list[Callable[[], object]]:
        """Under NCCL a start can wait too: the first use of each algorithm connects the group's members."""
        start = partial(collective, *tensors, group=self.groups[group], async_op=True)
        return self._waits(start() if self._heartbeat.device_waits is None else self._heartbeat.wait(start))

    def _waits(self, *works: Any) -> list[Callable[[], object]]:
        return [partial(self._heartbeat.wait, work.wait) for work in works]
