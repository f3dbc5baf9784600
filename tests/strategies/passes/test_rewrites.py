"""Each pass changes the graph as it claims, and leaves the training alone. `check_pass` asserts the second."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from program_calls import beside, calls, matching
from support import layout, op_counts

from meshwright.cli import run
from meshwright.conf.errors import ConfigError
from meshwright.strategies.ir.graph import site
from meshwright.strategies.kernels import gradients
from meshwright.strategies.operators.head import HEAD_ALIGNMENT
from meshwright.testing import assert_matches_reference, check_pass, small_job


def saved_bytes(plan, rank=0):
    return sum(tensor.bytes for tensor in plan.variant(rank).programs["forward", 0].saved)


@pytest.mark.slow
def test_sharding_1_scatters_gradients_and_gathers_weights_once_a_step():
    check = check_pass("sharding")
    assert check.record.changes["all_reduce(dp)"] == (6, 0)
    assert check.record.changes["reduce_scatter(dp)"] == check.record.changes["all_gather(dp)"] == (0, 6)
    assert op_counts(check.plan, "forward", "backward") == op_counts(check.without, "forward", "backward")
    assert check.plan.variant(0).buffers == check.without.variant(0).buffers


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_sharding_2_and_3_keep_no_whole_gradient(stage):
    plan = check_pass("sharding", f"passes.sharding.stage={stage}", "model.n_layer=4").plan
    variant = plan.variant(0)
    for index, bucket in enumerate(variant.buckets):
        assert len({each.name.split(".")[1] for each in bucket.parameters if each.name.startswith("h.")}) <= 1
        assert variant.buffers[f"gradients:{index}"].shape == (bucket.size // 2,)
        assert variant.buffers[f"weights:{index}"].shape == (bucket.size // (2 if stage == 3 else 1),)
    assert op_counts(plan, "backward")["reduce_scatter(dp)"] == len(variant.buckets)


@pytest.mark.slow
@pytest.mark.parametrize("others", [(), ("passes.amp.enabled=true", "passes.fuse_qkv.enabled=true")])
def test_sharding_3_gathers_each_layer_twice_and_saves_no_weight(others):
    plain = small_job(*layout(dp=2), *others).plan
    plan = small_job(*layout(dp=2), *others, "passes.sharding.stage=3").plan
    layers = 2 * (2 if others else 1)  # under amp, a layer's matrices travel in 16 bits and its norms in 32
    assert op_counts(plan, "forward")["all_gather(dp)"] == layers + 3  # both embeddings and the last norm
    assert op_counts(plan, "backward")["all_gather(dp)"] == layers + 2  # the head and the last norm
    assert plan.variant(0).programs["forward", 0].saved == plain.variant(0).programs["forward", 0].saved
    assert op_counts(plan, "lr")["cast"] == op_counts(plan, "lr")["cat"] == 0
    assert sum(plan.to_json()["parameters_per_rank"]) == plan.parameter_count


@pytest.mark.slow
def test_sequence_parallel_replaces_every_all_reduce_and_splits_the_norms():
    check = check_pass("sequence_parallel", *layout(mp=3), "model.dropout=0.2")
    assert check.record.changes["all_reduce(mp)"] == (5, 0)
    assert check.record.changes["reduce_scatter(mp)"] == check.record.changes["all_gather(mp)"] == (0, 5)
    counts = op_counts(check.plan, "forward", "backward")
    assert (counts["all_reduce(mp)"], counts["reduce_scatter(mp)"]) == (0, 10)
    for rank, positions in enumerate((3, 3, 2)):
        norm_statistics = [x for x in check.plan.variant(rank).programs["forward", 0].saved if x.shape[-1:] == (1,)]
        assert [x.shape for x in norm_statistics] == [(12, positions, 1)] * 10


@pytest.mark.slow
def test_recompute_is_exact_with_dropout():
    plans = {}
    for option in ("mode=full", "mode=selective", "layers=[1]"):
        shape = "model.n_layer=4", "parallel.stage_layers=[2,2]", *layout(1, 2, 2)
        check = check_pass("recompute", f"passes.recompute.{option}", "model.dropout=0.3", *shape)
        assert (check.verdict.worst("loss"), check.verdict.weight_difference) == (0, 0)
        plans[option] = check.plan
    full, selective, chosen = plans.values()
    assert saved_bytes(full) < saved_bytes(selective) < saved_bytes(check.without)
    assert saved_bytes(full) < saved_bytes(chosen) < saved_bytes(check.without)
    # The last product of a layer feeds only the next layer, whose input is saved.
    assert [op_counts(plan, "backward")["linear"] for plan in plans.values()] == [10, 0, 5]
    assert op_counts(selective, "backward")["all_reduce(mp)"] == op_counts(check.without, "backward")["all_reduce(mp)"]


def test_recompute_refuses_a_layer_that_does_not_exist():
    with pytest.raises(ConfigError, match=r"passes\.recompute\.layers has 2, but the model's layers are 0 to 1"):
        small_job("passes.recompute.layers=[0,2]")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_amp_computes_in_16_bits_and_keeps_32(name, dtype):
    scale = ["passes.amp.initial_scale=1024"] if name == "fp16" else []
    check = check_pass("amp", f"passes.amp.dtype={name}", "parallel.stage_layers=[1,1]", *scale)
    variant = check.plan.variant(0)
    assert {spec.dtype for key, spec in variant.buffers.items() if key.startswith(("weights", "gradients"))} == {
        torch.float32
    }
    assert {call.tensor.dtype for call in variant.programs["forward", 0].collectives[1:]} == {dtype}
    assert op_counts(check.plan, "lr")["cast"] == 12  # a layer's weights and biases, once a step
    assert saved_bytes(check.plan) < 0.75 * saved_bytes(check.without)
    assert 1e-6 < check.verdict.worst("grad_norm") < check.verdict.tolerance.grad_norm < 0.05


@pytest.mark.slow
def test_an_fp16_overflow_skips_the_step_on_every_rank_and_the_scale_adapts():
    scaling = ("passes.amp.dtype=fp16", f"passes.amp.initial_scale={2**22}", "passes.amp.growth_interval=2")
    job = small_job(*layout(2, 2, 2), *scaling, "train.steps=12", "passes.sharding.stage=1")
    rows = assert_matches_reference(job).rows  # the reference skips the same steps, so no rank can have updated
    skipped = [not math.isfinite(row["grad_norm"]) for row in rows]
    assert skipped[0] and skipped.count(False) >= 3
    scale, calm = 2**22, 0
    for row, skip in zip(rows, skipped, strict=True):
        assert row["loss_scale"] == scale
        scale, calm = (scale / 2, 0) if skip else (scale * 2, 0) if calm == 1 else (scale, calm + 1)
    assert any(later["loss_scale"] > earlier["loss_scale"] for earlier, later in itertools.pairwise(rows))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
def test_fuse_qkv_makes_three_products_one(bias):
    shape = "model.n_head=3", "model.n_embd=24", f"model.bias={bias}"
    check = check_pass("fuse_qkv", *shape, "parallel.stage_layers=[1,1]")
    assert (check.record.changes["linear"], check.record.changes["joined_linear"]) == ((12, 6), (0, 2))
    assert (op_counts(check.plan, "forward")["linear"], op_counts(check.plan, "backward")["matmul"]) == (4, 4)
    assert op_counts(check.plan, "backward")["add_weight_gradient_"] == 4
    assert op_counts(check.plan, "lr")["cat"] == 0  # they lie end to end already
    assert op_counts(check.plan, "lr", rank=1)["cat"] == bias  # but a shard of 8 biases is padded


def test_overlap_puts_weight_gradients_inside_the_all_reduces():
    check = check_pass("overlap_communication")
    assert (check.verdict.worst("loss"), check.verdict.weight_difference) == (0, 0)
    for plan, overlapped in ((check.without, False), (check.plan, True)):
        backward = calls(plan, "backward")
        start = matching(backward, "all_reduce(mp)", "h.0.ln_2")[0]
        assert bool(matching(beside(backward, start), "add_weight_gradient_", "h.0.mlp.up")) == overlapped
        assert sum(site(node).last_only for node in matching(backward, "all_reduce(dp)")) == 3 * overlapped
    assert op_counts(check.plan, "optimizer")["all_reduce(pp:0,1)"] == 1


def test_overlap_has_keys_and_their_gradients_travel_beside_the_mlps_backward():
    check = check_pass("overlap_communication", *layout(), "parallel.cp=2")
    assert (check.verdict.worst("loss"), check.verdict.weight_difference) == (0, 0)
    for plan, overlapped in ((check.without, False), (check.plan, True)):
        backward = calls(plan, "backward")
        for op, work in (("all_gather(cp)", "matmul"), ("reduce_scatter(cp)", "add_weight_gradient_")):
            of_keys, of_values = matching(backward, op, "h.1.")
            for start in (of_keys, of_values):
                assert bool(matching(beside(backward, start), work, "h.1.mlp.up")) == overlapped


def test_overlap_fetches_sharded_weights_one_layer_ahead():
    plan = check_pass("overlap_communication", *layout(dp=2), "passes.sharding.stage=3", "model.n_layer=3").plan
    forward = calls(plan, "forward")
    gathers, work = (
        [forward.index(matching(forward, op, f"h.{layer}.")[0]) for layer in range(3)]
        for op in ("all_gather(dp)", "linear")
    )
    assert gathers[1] < work[0] < gathers[2] < work[1]


def test_fuse_elementwise_add_act_is_one_kernel_each_way():
    check = check_pass("fuse_elementwise_add_act", *layout(mp=2))
    changes = check.record.changes
    assert (changes["gelu"], changes["gelu_backward"], changes["bias_gradient"]) == ((2, 0), (2, 0), (12, 10))
    assert [counts for op, counts in changes.items() if op.startswith("bias_gelu")] == [(0, 2), (0, 2)]
    assert [node.args[2] for node in matching(calls(check.plan, "forward"), "linear", "mlp.up")] == [None, None]


@pytest.mark.slow
def test_other_gelus_fuse_through_the_native_compiler():
    changes = check_pass("fuse_elementwise_add_act", *layout(), "passes.amp.enabled=true").record.changes
    assert [counts for op, counts in changes.items() if op.startswith("bias_gelu_")] == [(0, 2), (0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [0, 1, 3])
def test_update_tied_once_leaves_the_first_stage_no_moments(sharding):
    check = check_pass("update_tied_once", *layout(dp=2, pp=2), f"passes.sharding.stage={sharding}")
    assert check.record.changes["all_reduce(pp:0,1)"] == (2, 4)
    assert (check.verdict.weight_difference, check.verdict.diverged_copies) == (0, [])
    tied = [bucket for rank in (0, 2) for bucket in check.plan.variant(rank).buckets if "pp:0,1" in bucket.reductions]
    assert [bool(bucket.held(1, 0)) for bucket in tied] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("chunk_mib", "put_off"), [(128, True), (0.002, False)])
def test_zero_bubble_puts_off_the_heads_weight_gradient_only_if_its_logits_are_one_chunk(chunk_mib, put_off):
    chunking = f"passes.fuse_linear_cross_entropy.chunk_mib={chunk_mib}"
    job = small_job(*layout(pp=2), "parallel.schedule=zero_bubble", chunking)
    assert bool(matching(calls(job.plan, "weight", rank=1), "add_weight_gradient_", "lm_head")) == put_off
    assert_matches_reference(job)


def test_wide_linear_takes_only_the_head():
    check = check_pass("wide_linear", *layout(mp=2), "model.vocab_size=1601", "passes.wide_linear.min_outputs=800")
    assert check.record.changes == {"linear": (13, 12), "wide_linear": (0, 1)}


@pytest.mark.slow
def test_inductor_compiles_identical_layers_once_and_caches_them(monkeypatch):
    from meshwright.strategies import native, torch_private

    def regions(plan):
        return {region.__name__ for rank in range(2) for region in native.regions_of(plan.variant(rank).kernels)}

    settings = (*layout(mp=2), "passes=fast", "passes.sharding.stage=3", "model.n_layer=3", "model.bias=false")
    check = check_pass("inductor", *settings)
    assert check.record.changes["gelu"] == (3, 0)
    assert regions(small_job(*settings, "model.n_layer=6").plan) == regions(check.plan) > regions(check.without)
    monkeypatch.setattr(native, "_loaded", {})
    monkeypatch.setattr(torch_private, "compile_to_file", lambda *_: pytest.fail("compiled again"))
    assert_matches_reference(small_job(*settings))


@pytest.mark.slow
def test_only_native_passes_need_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run(["plan"]) == 0
    assert run(["plan", "passes.inductor.enabled=true"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "passes.inductor cannot run: it needs a C++ compiler" in line


def test_a_gpus_padded_16_bit_head_changes_no_result(monkeypatch):
    monkeypatch.setitem(HEAD_ALIGNMENT, "cpu", HEAD_ALIGNMENT["cuda"])
    job = small_job(*layout(dp=2, mp=2), "model.vocab_size=231", "passes.amp.enabled=true", "passes.sharding.stage=3")
    assert op_counts(job.plan, "backward")["padded_head"] == 1
    assert_matches_reference(job)


@pytest.mark.slow
@pytest.mark.parametrize("passes", ["passes.fuse_qkv.enabled=true", "passes.native_products.enabled=true"])
def test_a_scattered_gradient_is_zeroed_wherever_no_product_writes_it(passes, monkeypatch):
    job = small_job(*layout(dp=3), "train.global_batch_size=6", "passes.sharding.stage=2", passes)
    assert op_counts(job.plan, "backward")["zeros_outside"] >= 3
    empty = torch.empty
    monkeypatch.setattr(gradients, "torch", SimpleNamespace(**vars(torch)))
    monkeypatch.setattr(gradients.torch, "empty", lambda *size, **options: empty(*size, **options).fill_(torch.nan))
    assert_matches_reference(job)
