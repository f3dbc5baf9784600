"""Predictions against what programs really allocate, and against known arithmetic and published times."""

import weakref
from collections import defaultdict

import pytest
import torch
from planner_figures import PUBLISHED, published_overrides
from support import layout

from meshwright.conf.compose import load_config
from meshwright.strategies import torch_private
from meshwright.strategies.cost.calls import Strided, cost_of_call
from meshwright.strategies.cost.machine import LinkRate, Machine, Rate
from meshwright.strategies.cost.prediction import PlanCosts
from meshwright.strategies.kernels.traits import tensors_in
from meshwright.strategies.torch_private import TorchDispatchMode
from meshwright.testing import small_job
from meshwright.trainer.engines import starting
from meshwright.trainer.planner import cpu_peak
from meshwright.trainer.planner.forecast import Forecast
from meshwright.trainer.planner.prepare import prepare
from meshwright.trainer.planner.probes import _fit

SHAPE = ("model.n_embd=64", "model.n_positions=32", "data.seq_len=32", "data.val_fraction=0", "train.steps=1")


class Allocations(TorchDispatchMode):
    live = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        known = {x.untyped_storage().data_ptr() for x in tensors_in([args, list((kwargs or {}).values())])}
        for storage in (x.untyped_storage() for x in tensors_in(result)):
            if storage.data_ptr() not in known:
                self.change(storage.nbytes())
                weakref.finalize(storage, self.change, -storage.nbytes())
        return result

    def change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("passes.recompute.mode=full", "model.dropout=0.1"),
        ("parallel.pp=2", "parallel.schedule=zero_bubble"),
        ("parallel.pp=2", "parallel.schedule=gpipe", "passes.amp.dtype=bf16"),
    ],
    ids=" ".join,
)
def test_peak_memory_is_what_each_rank_allocates(overrides, monkeypatch):
    job, peaks = small_job(*SHAPE, "parallel.micro_batch_size=3", *overrides), {}

    class Watched(starting.Executor):
        def __init__(self, *args):
            with (watcher := Allocations()):
                super().__init__(*args)
            self.watcher = watcher

        def train_step(self, *args):
            with self.watcher:
                result = super().train_step(*args)
            peaks[self.transport.rank] = self.watcher.peak
            return result

    monkeypatch.setattr(starting, "Executor", Watched)
    with job.launch() as events:
        list(events)
    assert PlanCosts.of(job.plan).peaks == pytest.approx([peaks[rank] for rank in sorted(peaks)], rel=0.1)


def test_state_and_traffic_follow_the_sharding_stage():
    job = small_job("parallel.dp=4", "parallel.micro_batch_size=1")
    whole = PlanCosts.of(job.plan).fullest(0)
    assert whole.memory.weights == pytest.approx(4 * job.plan.parameter_count, rel=0.01)
    assert whole.collective_bytes["all_reduce(dp)"] == whole.memory.gradients == whole.memory.optimizer / 2
    split = PlanCosts.of(job.recompiled(passes={"sharding": {"stage": 3}}).plan).fullest(0)
    assert split.memory[:3] == pytest.approx([size / 4 for size in whole.memory[:3]], rel=0.05)
    each_micro_batch = whole.memory.gradients + 4 * 32 * (256 + 16)  # the embeddings' bucket leaves at both ends
    assert split.collective_bytes["reduce_scatter(dp)"] == pytest.approx(3 * each_micro_batch, rel=0.01)
    assert split.flops == whole.flops


def test_equal_stages_on_free_wires_give_the_textbook_bubble():
    job = small_job("model.n_layer=4", "parallel.pp=2", "parallel.micro_batch_size=2", "parallel.stage_layers=[2,2]")
    rates = dict.fromkeys(("call", "stream", "normalise", "update", "product"), Rate())
    rates |= {"attention": Rate(1), "attention_backward": Rate(2)}
    free, slow = (dict.fromkeys(("all_reduce", "send"), LinkRate(latency, 0)) for latency in (0, 1))
    costs = PlanCosts.of(job.plan)
    time = costs.time(Machine(rates, free, {}))
    assert (time.seconds, time.bubble) == pytest.approx((6 * 7, 1 / 7))
    assert costs.time(Machine(rates, slow, {})).seconds > time.seconds + 2


def test_a_group_that_spans_nodes_pays_for_the_network():
    machine = Machine.described(load_config(["cluster=a100", "cluster.bandwidth_efficiency=1"]).cluster)
    inside, across = (
        machine.collective_seconds("all_reduce", 1e11, machine.spread(members))
        for members in (range(8), range(0, 64, 8))
    )
    assert (inside, across) == pytest.approx((2 * 7 / 8 * 100 / (300 * 0.89), 2 * 7 / 8 * 100 / 25), rel=1e-3)
    # Whole nodes bring eight ports each, and the rings use both kinds of wire at once.
    both = machine.collective_seconds("all_gather", 1e11, machine.spread(range(16)))
    assert both == pytest.approx(15 / 16 * 100 / (8 * 25), rel=1e-3)


def test_a_new_kernel_costs_what_it_calls_or_else_its_bytes():
    def composite(x):
        return (x @ x).relu()

    def opaque(x):
        return torch.empty_like(x)

    square = (Strided((8, 8), (8, 1), torch.float32),)
    cost = cost_of_call(composite, square)
    assert ([work.flops for work in cost.work], cost.allocated, cost.peak) == ([1024, 0], (256,), 512)
    assert [work.bytes for work in cost_of_call(opaque, square).work] == [512]


def test_native_regions_keep_the_arithmetic_and_save_traffic():
    job = small_job(*layout(mp=2), "model.n_layer=1", "model.dropout=0.1")
    plain, fused = (PlanCosts.of(plan) for plan in (job.plan, job.recompiled(passes={"inductor": {}}).plan))
    only_bytes = dict.fromkeys(("call", "product", "attention", "attention_backward", "update"), Rate())
    only_bytes |= dict.fromkeys(("stream", "normalise"), Rate(byte=1))
    machine = Machine(only_bytes, dict.fromkeys(("all_reduce", "all_gather"), LinkRate(0, 0)), {})
    assert fused.fullest(0).flops == plain.fullest(0).flops
    assert fused.time(machine).seconds < plain.time(machine).seconds


@pytest.mark.parametrize(("amp", "peak"), [({}, 1e9), ({"amp": {"dtype": "bf16"}}, 2e9)], ids=["fp32", "bf16"])
def test_native_products_run_at_the_processors_peak_whatever_torchs_rate(amp, peak, monkeypatch):
    monkeypatch.setattr(torch_private, "cpu_has_matrix_units", lambda: False)
    job = small_job("model.n_layer=1")
    plain, native = (PlanCosts.of(job.recompiled(passes=amp | more).plan) for more in ({}, {"native_products": {}}))
    rates = defaultdict(Rate, product=Rate(flop=4 / peak), product16=Rate(flop=4 / peak))
    machine = Machine(rates, {}, {4: 1e9, 2: 2e9})
    assert native.time(machine).seconds == pytest.approx(plain.time(machine).seconds / 4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_cores_peak_is_that_of_its_fastest_product_in_the_runs_type(monkeypatch):
    def seconds(square):
        return 2 * square.size(0) ** 3 * square.dtype.itemsize / (8e11 if square.is_mkldnn else 4e11)

    monkeypatch.setattr(cpu_peak, "_product_seconds", seconds)
    narrow = 4e11 if torch_private.cpu_has_bf16_products() else 2e11
    assert [cpu_peak.core_peak(size) for size in (4, 2)] == pytest.approx([2e11, narrow])


def test_rates_are_fitted_and_never_negative():
    assert _fit([((1, size), 2 + 3 * size) for size in (1, 10, 100)]) == pytest.approx([2, 3])
    assert _fit([((1, size), 3 * size - 1) for size in (1, 10, 100)])[0] == 0


@pytest.mark.slow
def test_a_published_a100_step_time_that_nothing_was_fitted_to():
    """scripts/planner_figures.py has every row."""
    config = load_config([*published_overrides("175B", "selective").split(), "cluster.fused_attention=false"])
    job = prepare(config, to_launch=False)
    unfused = Forecast.of(job.config, job.plan)
    assert unfused.time.seconds == pytest.approx(PUBLISHED["175B"][-1], rel=0.05)
    fused = Forecast.of(job.config.replace(cluster={"fused_attention": True}), job.plan)
    assert fused.time.seconds < unfused.time.seconds and max(fused.costs.peaks) < max(unfused.costs.peaks)
