"""Joins DeepSpeed to the process group that the launcher made."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from meshwright.trainer.transport.device_waits import group_timeout
from meshwright.trainer.transport.heartbeat import Heartbeat

_CALLS = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "reduce", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all_single", "broadcast", "barrier", "send", "recv", "new_group"),
)


def connect(device: torch.device, timeout_s: float, heartbeat: Heartbeat) -> None:
    """DeepSpeed's groups get the run's timeout, and a rank that waits in one of its calls is not taken for stuck."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["LOCAL_RANK"] = os.environ.get("LOCAL_RANK", "0") if device.index is None else str(device.index)
    # Only inference uses this op, but on a CPU DeepSpeed would compile it now, behind a lock that a kill leaves stale.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    backend = deepspeed.comm.comm.cdb
    backend.new_group = lambda ranks: dist.new_group(list(ranks), group_timeout(timeout_s, heartbeat.device_waits))
    for name in _CALLS:
        setattr(backend, name, partial(_waiting, heartbeat, getattr(backend, name)))


def partition_at_once(
    weights: Iterable[nn.Parameter], ds_config: Mapping[str, Any], mpu: Any
) -> Iterator[nn.Parameter]:
    """For ZeRO-3: each weight is split before the next is made, so that no rank ever holds the whole model."""
    first: Any = None
    for weight in weights:
        if first is None:
            first, group = weight, mpu and mpu.get_data_parallel_group()
            options = {"config_dict_or_path": dict(ds_config), "dtype": weight.dtype, "mpu": mpu}
            deepspeed.zero.Init(nn.ParameterList([weight]), group, **options)
        else:
            first.convert_to_zero_parameters([weight])
        yield weight


def _waiting(heartbeat: Heartbeat, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = heartbeat.wait(partial(call, *args, **kwargs))
    return _Started(result, heartbeat) if isinstance(result, dist.Work) else result


class _Started:
    def __init__(self, work: Any, heartbeat: Heartbeat) -> None:
        self._work, self._heartbeat = work, heartbeat

    def wait(self) -> Any:
        return self._heartbeat.wait(self._work.wait)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
