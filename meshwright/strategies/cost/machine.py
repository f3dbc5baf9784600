"""How long kernels and messages take on some hardware."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ClusterConfig
from meshwright.strategies.kernels.traits import Work

CACHE_BYTES = 4 * 2**20  # a kernel that touches more may run at another rate
# docs/planner.md gives the source of each of these.
_GPU_KERNEL_S = 4e-6  # for any kernel to fill the GPU and to drain
_FUSED_ATTENTION_SHARE = 0.68  # of a matrix product's rate
_OLDER_ATTENTION_ON_HOPPER = 1.6  # how much longer a kernel takes that was written for Ampere
_TILE_ROWS = 128  # of a product. An expert's last tile is half empty on average.
_LINK_PAYLOAD = 0.89  # what NVLink's own headers leave, of the share that any wire reaches
_PCIE = 25e9, 50e9  # bytes a second one way between host and GPU, on 16 lanes of generation 4 and of 5
_CORES_FOR_LINKS, _CORES_FOR_NETWORK = 0.2, 0.04  # the share of a GPU that NCCL's channels take while they run


class Rate(NamedTuple):
    """Seconds for a call, a FLOP, a byte, and a byte beyond the cache. A kernel's time is their sum."""

    call: float = 0
    flop: float = 0
    byte: float = 0
    uncached_byte: float = 0

    def seconds(self, work: Work) -> float:
        return sum(rate * amount for rate, amount in zip(self, amounts(work), strict=True))


def amounts(work: Work) -> tuple[float, ...]:
    return 1, work.flops, work.bytes, max(0, work.bytes - CACHE_BYTES)


class LinkRate(NamedTuple):
    latency: float
    seconds_per_byte: float


class Host(NamedTuple):
    """Seconds that a GPU's host takes for a call that starts no kernel, to start one, and to start a collective."""

    call: float = 0
    kernel: float = 0
    collective: float = 0


GPU_HOST = Host(3e-6, 10e-6, 100e-6)


@dataclass(frozen=True)
class Machine:
    """A rank's rates by kind of work, and its wires by call: `all_reduce`, `all_gather`, `reduce_scatter`, `send`."""

    rates: Mapping[str, Rate]
    links: Mapping[str, LinkRate]  # within a node
    peak_flops: Mapping[int, float]  # by the operands' item size
    network: LinkRate = field(default=LinkRate(0, 0))
    devices_per_node: int = 2**31
    overlaps: bool = True  # a CPU moves data with the cores that compute
    host: Host = field(default=Host())
    capability: float = 0  # a GPU's

    @classmethod
    def described(cls, cluster: ClusterConfig) -> "Machine":
        if missing := [key for key, given in cluster if given is None]:
            raise ConfigError(
                f"cluster.name={cluster.name} has no cluster.{missing[0]}. Give it, or start from cluster=a100."
            )
        given = dict(cluster)
        peaks = {2: given["tflops_16bit"] * 1e12, 4: given["tflops_fp32"] * 1e12}
        flop = {size: 1 / (peak * given["compute_efficiency"]) for size, peak in peaks.items()}
        byte, link_byte, network_byte = (
            1 / (given[f"{path}_gb_per_s"] * 1e9 * given["bandwidth_efficiency"])
            for path in ("memory", "link", "network")
        )
        rates = {"call": Rate(), **dict.fromkeys(("stream", "normalise", "update"), Rate(_GPU_KERNEL_S, 0, byte))}
        for suffix, size in (("", 4), ("16", 2)):
            rates[f"product{suffix}"] = Rate(_GPU_KERNEL_S, flop[size], byte)
            fused = Rate(_GPU_KERNEL_S, flop[size] / _FUSED_ATTENTION_SHARE, byte)
            rates |= dict.fromkeys((f"attention{suffix}", f"attention_backward{suffix}"), fused)
        link = LinkRate(given["link_latency_us"] * 1e-6, link_byte / _LINK_PAYLOAD)
        links = dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter", "send"), link)
        network = LinkRate(given["network_latency_us"] * 1e-6, network_byte)
        return cls(rates, links, peaks, network, given["devices_per_node"], True, GPU_HOST, cluster.compute_capability)

    def compute_seconds(self, work: Work) -> float:
        if work.kind == "wait":
            return 0
        if work.kind == "copy":
            return work.bytes / _PCIE[self.capability >= 9]
        rate = self.rates[rate_name(work)]
        if work.at_peak:
            rate = Rate(rate.call, 1 / self.peak_flops[work.itemsize], self.rates["stream"].byte)
        seconds = rate.seconds(work) + rate.call * (self._kernels(work) - 1)
        if work.rows and self.capability:
            seconds += rate.flop * work.flops * work.experts * _TILE_ROWS / 2 / work.rows
        is_older = work.scores and work.itemsize == 2 and self.capability >= 9 and not work.for_hopper
        return seconds * _OLDER_ATTENTION_ON_HOPPER if is_older else seconds

    def host_seconds(self, work: Work) -> float:
        return self.host.call if work.kind in ("call", "wait") else self.host.kernel * self._kernels(work)

    def host_waits_for(self, work: Work) -> bool:
        """Whether the host reads from the device first, as it does to give each expert a product of its own."""
        return work.kind == "wait" or self._kernels(work) > 1

    def _kernels(self, work: Work) -> int:
        if not work.experts or not self.capability:
            return 1
        return 1 if work.itemsize == 2 and int(self.capability) in (9, 10) else work.experts

    def cores_taken(self, spread: tuple[int, int]) -> float:
        """The share of the device that other work loses while a collective runs beside it."""
        if not self.capability:
            return 0
        return _CORES_FOR_LINKS if spread[1] > 1 else _CORES_FOR_NETWORK

    def spread(self, members: Sequence[int]) -> tuple[int, int]:
        """How many nodes these ranks lie on, and how many of them share a node."""
        nodes = Counter(rank // self.devices_per_node for rank in members)
        return len(nodes), round(len(members) / len(nodes))

    def collective_seconds(self, op: str, size: Any, spread: tuple[int, int]) -> Any:
        """Rings through the nodes, each member with its own network port. The slower kind of wire sets their pace."""
        nodes, local = spread
        link = self.links["reduce_scatter" if op == "all_to_all" else op]
        if op == "all_to_all":  # each part goes straight to its rank, on both kinds of wire at once
            inside = size * (local - 1) / (local * nodes) * link.seconds_per_byte + link.latency
            return max(
                inside, (size * (1 - 1 / nodes) * self.network.seconds_per_byte + self.network.latency) * (nodes > 1)
            )
        hops = local - 1 if self.overlaps else math.log2(local)
        latency = hops * link.latency + math.log2(nodes) * self.network.latency
        inside = link.seconds_per_byte if local > 1 else 0
        between = self.network.seconds_per_byte / local if nodes > 1 else 0
        seconds = latency + size * (1 - 1 / (local * nodes)) * max(inside, between)
        return seconds * (2 if op == "all_reduce" else 1)

    def send_seconds(self, size: float, spread: tuple[int, int]) -> float:
        wire = self.links["send"] if spread[0] == 1 else self.network
        return wire.latency + size * wire.seconds_per_byte


def rate_name(work: Work) -> str:
    """Arithmetic in 16 bits has rates of its own."""
    return f"{work.kind}16" if work.flops and work.itemsize == 2 else work.kind
