"""Fetched tensors, from the ranks' messages to the user."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from meshwright.strategies.ir.mesh import Placements
from meshwright.strategies.plan import Plan
from meshwright.trainer.job.job import Job
from meshwright.trainer.runtime.events import Event, ShardsFetched
from meshwright.trainer.runtime.gather import assemble


@dataclass(frozen=True)
class LocalShard:
    rank: int
    micro_batch: int  # 0 for a parameter and its gradient
    placements: Placements
    tensor: Tensor


@dataclass(frozen=True)
class FetchedStep:
    plan: Plan
    step: int
    by_rank: Mapping[int, Mapping[tuple[str, int], Tensor]]

    def shards(self) -> dict[str, list[LocalShard]]:
        found: dict[str, list[LocalShard]] = {name: [] for name in self.plan.fetches}
        for rank, sent in sorted(self.by_rank.items()):
            for (name, micro_batch), tensor in sent.items():
                found[name].append(LocalShard(rank, micro_batch, self.plan.fetches[name].placements, tensor))
        return found

    def whole(self) -> dict[str, Tensor]:
        """Each tensor as one device would have it, for the whole global batch."""
        found = {}
        for name, shards in self.shards().items():
            fetch = self.plan.fetches[name]
            parts = [
                assemble(
                    {each.rank: each.tensor for each in shards if each.micro_batch == index},
                    fetch.shape,
                    fetch.placements,
                    self.plan.mesh,
                )
                for index in range(1 if fetch.over_micro_batches == "any" else self.plan.micro_batches)
            ]
            found[name] = torch.cat(parts) if fetch.over_micro_batches == "concatenate" else torch.stack(parts).sum(0)
        return found

    def save(self, run_folder: Path, local: bool) -> None:
        """The file's metadata gives each name's placements."""
        tensors = {} if local else self.whole()
        for name, shards in self.shards().items() if local else ():
            tensors |= {f"{name}/rank{each.rank}/micro{each.micro_batch}": each.tensor.contiguous() for each in shards}
        (run_folder / "fetched").mkdir(exist_ok=True)
        placements = {name: str(fetch.placements) for name, fetch in self.plan.fetches.items()}
        save_file(tensors, run_folder / "fetched" / f"step-{self.step}.safetensors", placements)


class FetchCollector:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._partial: dict[int, dict[int, Mapping[tuple[str, int], Tensor]]] = defaultdict(dict)

    def add(self, event: Event) -> FetchedStep | None:
        """Returns a step's tensors once every rank has sent its part."""
        if isinstance(event, ShardsFetched):
            self._partial[event.step][event.rank] = event.shards
            if len(self._partial[event.step]) == self._plan.mesh.size:
                return FetchedStep(self._plan, event.step, self._partial.pop(event.step))
        return None


@contextlib.contextmanager
def fetched_steps(job: Job) -> Iterator[Iterator[FetchedStep]]:
    """Runs the job for as long as its steps are read."""
    with job.launch() as events:
        yield filter(None, map(FetchCollector(job.plan).add, events))
