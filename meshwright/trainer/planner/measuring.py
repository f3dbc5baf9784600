"""Measures this machine, on ranks that the real launcher starts and connects, and caches the result."""

import contextlib
import hashlib
import itertools
import json
import platform
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import platformdirs
import torch
from pydantic import BaseModel

from meshwright.conf.schema import Config
from meshwright.models.family import structure
from meshwright.strategies.cost.machine import GPU_HOST, LinkRate, Machine, Rate
from meshwright.strategies.cost.prediction import PlanCosts
from meshwright.strategies.ir.mesh import WORLD
from meshwright.strategies.ir.stage_graph import Gpu
from meshwright.trainer.job.job import Job, compile_job, draft
from meshwright.trainer.launch.host import core_count, threads_per_rank, using_threads
from meshwright.trainer.planner.cpu_peak import core_peak
from meshwright.trainer.planner.probes import KernelTimer, fit_rates, time_messages
from meshwright.trainer.transport.protocol import Transport

_VERSION = 3  # of the probes and of what their rates mean
_ROUNDS, _ROUGH_ROUNDS = 11, 2
_CORRECTION = (0.75, 1.5)  # anything beyond is a disturbance
_SPIN_S = 0.15
_ASSUMED_WIRE = LinkRate(2e-4, 1e-9)
_settled: set[Path] = set()  # not measured again by this process, so that one search sees one machine


class Measurement(BaseModel):
    rates: dict[str, Rate]
    links: dict[str, LinkRate] = dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter", "send"), _ASSUMED_WIRE)
    core_peaks: dict[int, float] = {}  # a CPU's, by the operands' item size
    correction: float = 1.0  # a real step's time over what the rates alone predict
    # "rough": in a moment in this process, with assumed links. "busy": while other work took the cores.
    basis: Literal["measured", "busy", "rough"] = "measured"


def cache_folder() -> Path:
    return platformdirs.user_cache_path("meshwright") / "machine"


def local_machine(config: Config, ranks: int, may_launch: bool) -> tuple[Machine, str] | None:
    """The machine as one of this many ranks finds it, and the measurement's basis."""
    on_cpu, gpus = config.device == "cpu", torch.cuda.device_count()
    if not on_cpu and not gpus:
        return None
    measured = min(ranks, 2 if on_cpu or config.launcher == "threads" else gpus, 2)
    if (found := _measurement(config, measured, may_launch)) is None:
        return None
    crowding = max(1, ranks / (core_count() if on_cpu else gpus if config.launcher == "threads" else ranks))
    slower = crowding * (threads_per_rank(measured) / threads_per_rank(ranks) if on_cpu else 1)
    cores = threads_per_rank(ranks) / crowding
    crowding, slower = crowding * found.correction, slower * found.correction
    rates = {
        name: Rate(rate.call * crowding, *(each * slower for each in rate[1:])) for name, rate in found.rates.items()
    }
    links = {name: LinkRate(*(each * crowding for each in wire)) for name, wire in found.links.items()}
    if on_cpu:
        peaks = {size: peak * cores for size, peak in found.core_peaks.items()}
        return Machine(rates, links, peaks, overlaps=False), found.basis
    peaks = {4: 1 / max(rates["product"].flop, 1e-18), 2: 1 / max(rates["product16"].flop, 1e-18)}
    rates["call"] = Rate()  # it is the host's time, and not the GPU's
    return Machine(rates, links, peaks, host=GPU_HOST, capability=Gpu.capability_here() or 0), found.basis


def _measurement(config: Config, ranks: int, may_launch: bool) -> Measurement | None:
    """For a rank alone, or one of two. A CPU that may not launch ranks is measured roughly, and a GPU not at all."""
    processor = torch.cuda.get_device_name() if config.device == "cuda" else torch.backends.cpu.get_cpu_capability()
    setup = (ranks, config.launcher, config.run.shared_memory, config.run.tf32)
    identity = (_VERSION, platform.node(), processor, torch.__version__, core_count(), setup)
    path = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError):  # a missing or damaged file is measured again
        found = Measurement.model_validate_json(path.read_bytes())
        if not may_launch or found.basis == "measured" or path in _settled:
            return found
        if found.basis == "busy" and _is_busy():
            _settled.add(path)
            return found
    if may_launch:
        was_busy, found = _is_busy(), _on_ranks(config, ranks)
        found.basis = "busy" if was_busy or _is_busy() else "measured"
        _settled.add(path)
    elif config.device == "cpu":
        found = _in_this_process(threads_per_rank(ranks))
    else:
        return None
    if config.device == "cpu":
        found.core_peaks = {size: core_peak(size) for size in (2, 4)}
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(found.model_dump_json(), encoding="utf-8")
    return found


def _is_busy() -> bool:
    """Whether other work keeps a moment's hashing on every core from getting them."""
    cores, block = core_count(), bytes(2**20)

    def spin(until: float) -> float:
        started = time.thread_time()
        while time.perf_counter() < until:
            hashlib.sha256(block)
        return time.thread_time() - started

    with ThreadPoolExecutor(cores) as pool:
        return sum(pool.map(spin, [time.perf_counter() + _SPIN_S] * cores)) < 0.65 * cores * _SPIN_S


def _in_this_process(threads: int) -> Measurement:
    with using_threads(threads), torch.inference_mode():
        timer = KernelTimer(torch.device("cpu"))
        for _ in range(1 + _ROUGH_ROUNDS):
            timer.run_round()
        return Measurement(rates=fit_rates("cpu", timer.medians()), basis="rough")


def _on_ranks(config: Config, ranks: int) -> Measurement:
    """The probes run between the steps of a small job. On a CPU, its real step then corrects their common bias."""
    small = Config().replace(
        model={"n_layer": 2, "n_embd": 256},
        data={"seq_len": 128, "val_fraction": 0.0},
        train={"steps": 1 + _ROUNDS, "global_batch_size": 2 * ranks},
        parallel={"pp": ranks, "micro_batch_size": 1},
        run={"shared_memory": config.run.shared_memory, "tf32": config.run.tf32},
        launcher=config.launcher,
        device=config.device,
    )
    drafted = draft(small)
    job = Job(**vars(drafted), plan=compile_job(structure(drafted.model), drafted.config))
    with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
        result = Path(folder, "measurement")
        with job.launch(after_step=_Probe(result, ranks, _ROUNDS)) as events:
            list(events)
        timed = json.loads(result.read_bytes())
    found = Measurement(rates=fit_rates(config.device, timed.pop("kernels")), **timed)
    if config.device == "cpu":
        predicted = PlanCosts.of(job.plan).time(Machine(found.rates, found.links, {}, overlaps=False))
        found.correction = min(max(timed["step"] / predicted.seconds, _CORRECTION[0]), _CORRECTION[1])
    return found


@dataclass
class _Probe:
    """Ranks that are threads share one, so its records are by rank."""

    result: Path
    ranks: int
    rounds: int
    timers: dict[int, KernelTimer] = field(default_factory=dict)
    visits: dict[int, list[tuple[float, float]]] = field(default_factory=dict)  # when each began and ended

    def __call__(self, transport: Transport, device: torch.device) -> None:
        began, rank = time.perf_counter(), transport.rank
        if rank not in self.timers:
            self.timers[rank], self.visits[rank] = KernelTimer(device), []
        self.timers[rank].run_round()
        if self.ranks > 1:  # so that both start the next step together
            transport.all_reduce(torch.zeros(1, device=device), WORLD).wait()
        self.visits[rank].append((began, time.perf_counter()))
        if len(self.visits[rank]) > self.rounds:
            step = statistics.median(later[0] - earlier[1] for earlier, later in itertools.pairwise(self.visits[rank]))
            links = {"links": time_messages(transport, device, self.rounds)} if self.ranks > 1 else {}
            if rank == 0:
                timed = {"kernels": self.timers[rank].medians(), "step": step, **links}
                self.result.write_text(json.dumps(timed), encoding="utf-8")
