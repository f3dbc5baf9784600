"""Exact mode. scripts/exact_runs.py does the same at length."""

import functools
import json
import math
from pathlib import Path

import pytest
import torch
from chatting import save_chat_model, write_chats
from support import SMALL_RUN, layout

import meshwright
from meshwright import cli
from meshwright.conf.compose import load_config
from meshwright.strategies.kernels import exact
from meshwright.strategies.kernels.cpu import product
from meshwright.strategies.kernels.cpu.units import native_add_in_units_
from meshwright.strategies.native import regions_of
from meshwright.testing import assert_matches_reference, small_job
from meshwright.trainer.checkpoints.boxes import Box
from meshwright.trainer.comparison.judge import run_plan
from meshwright.trainer.engines.torch.digest import MODULUS, digest_share
from meshwright.trainer.planner.prepare import prepare

EXACT = ("passes.exact.enabled=true", "model.dropout=0.1", "model.vocab_size=259", "data.seq_len=9", "train.steps=2")


def bits(job):
    return [[row.get(key) for key in ("loss", "grad_norm", "val_loss", "digest")] for row in run_plan(job).rows]


@functools.cache
def on_one_device(*overrides):
    return bits(small_job(*EXACT, "train.global_batch_size=6", *overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("maths", "how"),
    [
        ("passes=fast", "parallel.dp=2 parallel.mp=2 parallel.pp=2 passes.recompute.mode=selective"),
        ("passes=fast passes.amp.dtype=bf16", "parallel.dp=3 passes.sharding.stage=3 passes.recompute.mode=full"),
        ("passes=fast passes.exact.mp=1", "parallel.pp=3 parallel.schedule=zero_bubble"),
        ("", "parallel.mp=2 passes=fast passes.exact.fused=false"),
        ("", "parallel.dp=3 passes.sharding.stage=3 launcher=processes passes=none"),
        ("", "parallel.mp=4 parallel.pp=2 parallel.schedule=zero_bubble passes.sequence_parallel.enabled=true"),
        ("passes.amp.dtype=bf16", "parallel.dp=2 parallel.mp=2 passes.sharding.stage=1 passes.recompute.mode=full"),
        ("passes.amp.dtype=bf16", "parallel.pp=2 parallel.schedule=interleaved"),
        ("optim.name=muon loss.z=0.01", "parallel.dp=3 parallel.mp=2 passes.sharding.stage=2"),
        ("optim.name=sgd optim.momentum=0.9 model.n_head=6 model.n_embd=24 passes.exact.mp=6", "parallel.mp=2"),
    ],
)
def test_every_layout_has_the_bits_of_one_device(maths, how):
    assert bits(small_job(*EXACT, "train.global_batch_size=6", *maths.split(), *how.split())) == on_one_device(
        *maths.split()
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "more"), [("qwen3", "model.lora.rank=2 model.lora.dropout=0.1"), ("phi3", "")])
def test_documents_lora_and_fused_weights_keep_the_bits_and_match_the_reference(family, more):
    save_chat_model(family)
    words = f"model.pretrained=model {write_chats(30)} data.seq_len=29 train.steps=2 train.global_batch_size=2 {more}"
    config = load_config([*words.split(), "passes.exact.enabled=true", "launcher=threads", *layout(2, 2, 2)])
    assert assert_matches_reference(prepare(config)).identical


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("mixtral", "parallel.dp=2 parallel.mp=2 parallel.ep=4 loss.balance=0.1 passes.recompute.mode=full"),
        ("deepseek_v3", "parallel.dp=2 parallel.ep=2 parallel.pp=2 passes.amp.dtype=bf16 optim.routing_bias_rate=0.1"),
        ("gpt_oss", "parallel.cp=2 passes.exact.cp=2 parallel.ep=2 passes.sharding.stage=3"),
        ("llama", "parallel.cp=2 passes.exact.cp=4 parallel.pp=2 model.lora.rank=2 model.lora.dropout=0.1"),
        ("qwen3_5_text", "parallel.cp=2 passes.exact.cp=2 parallel.mp=2"),
        ("mixtral", "passes=fast parallel.dp=2 parallel.ep=2 passes.amp.dtype=bf16 passes.recompute.mode=selective"),
        ("phi3", "passes=fast parallel.cp=2 passes.exact.cp=2 parallel.mp=2 parallel.pp=2 passes.recompute.mode=full"),
    ],
)
def test_experts_recurrences_and_a_split_sequence_keep_the_bits(family, words):
    save_chat_model(family)
    job = f"model.pretrained=model {write_chats(30)} data.seq_len=40 train.steps=2 train.global_batch_size=2 {words}"
    assert assert_matches_reference(
        prepare(load_config([*job.split(), "passes.exact.mp=2", "launcher=threads"]))
    ).identical


@pytest.mark.slow
def test_a_mixture_resumes_on_another_cp_and_ep_with_no_trace():
    save_chat_model("qwen2_moe")
    words = f"""model.pretrained=model {write_chats(30)} data.seq_len=40 train.global_batch_size=2 launcher=threads
        passes.exact.mp=1 passes.exact.cp=2 optim.schedule=constant optim.warmup_steps=0 checkpoint.resume=auto
        data.val_fraction=0 wandb.mode=disabled"""
    whole = meshwright.train(*words.split(), "train.steps=2", "run.dir=whole")
    for step, how in enumerate(("parallel.cp=2 parallel.ep=2", "parallel.dp=2 parallel.cp=2 parallel.ep=4"), 1):
        moved = meshwright.train(*words.split(), *how.split(), f"train.steps={step}", "run.dir=moved")
    assert [row["digest"] for row in moved.metrics] == [row["digest"] for row in whole.metrics]


@pytest.mark.slow
def test_a_run_that_moves_twice_exports_the_same_bytes_and_compare_says_so(capsys):
    shared = (*SMALL_RUN, *EXACT, "optim.schedule=constant", "checkpoint.resume=auto")
    meshwright.train(*shared, "train.steps=3", "run.dir=whole")
    for step, how in enumerate(((*layout(dp=2), "passes.sharding.stage=3"), layout(mp=2), layout(pp=2)), 1):
        meshwright.train(*shared, *how, f"train.steps={step}", "run.dir=moved")
    files = (meshwright.export(run, f"{run}-model") / "model.safetensors" for run in ("whole", "moved"))
    assert len({file.read_bytes() for file in files}) == 1
    assert (cli.run(["compare", "whole", "moved"]), "IDENTICAL" in capsys.readouterr().out) == (0, True)
    path = Path("moved/metrics.jsonl")
    path.write_text(path.read_text().replace('"digest": ', '"digest": 1'))
    assert (cli.run(["compare", "whole", "moved"]), "IDENTICAL" in capsys.readouterr().out) == (1, False)


def test_an_overflow_or_a_nan_is_kept():
    units = exact.in_units([torch.tensor([0.75, 63.9, 64, -64, math.nan, 1e30])], 0, terms=16)
    found = exact.from_units(units.double(), torch.float32)
    torch.testing.assert_close(
        found, torch.tensor([0.75, 63.9, math.inf, -math.inf, math.nan, math.inf]), equal_nan=True
    )
    assert not exact.square_sums([found], exact.square_levels(6), found).isfinite().any()


def add_as_a_gpu_does(total, pieces, dim, terms):
    total.add_(torch.compile(exact.in_units, dynamic=False)(pieces, dim, terms))


@pytest.mark.parametrize("add", [native_add_in_units_, pytest.param(add_as_a_gpu_does, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dim", "dtype"), [(0, torch.float32), (1, torch.bfloat16)])
def test_a_fused_sum_has_the_portable_ones_bits(add, dim, dtype):
    ties = torch.arange(-9, 9) * 2.0 ** -(exact.GRADIENT_BITS + 1)
    drawn = torch.randn(998, generator=torch.manual_seed(0)) * torch.logspace(-16, 3, 998)
    term = torch.cat([ties, drawn, torch.tensor([64, -64, math.nan, math.inf])]).view(20, 51).to(dtype)
    totals = torch.ones(2, 20, 51, dtype=torch.float64)
    for each, total in zip((exact.add_in_units_, add), totals, strict=True):
        each(total, term.tensor_split([3, 3], dim), dim, 16)
    torch.testing.assert_close(*totals, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("dim", "rows"), [(0, 9), (1, 801)])
def test_a_product_that_adds_its_own_units_has_the_bits_of_the_two_kernels(instructions, dtype, dim, rows):
    torch.manual_seed(0)
    split, whole = [torch.randn(rows, width, dtype=dtype) / 99 for width in (70, 131)], torch.randn(rows, 77) / 99
    sides = (split, [whole.to(dtype)] * 2)[:: -1 if dim else 1]
    units = product.weight_gradient_in_units(*sides, dim, 16).double()
    product.add_weight_gradient_in_units_(total := torch.ones_like(units), *sides, dim, 16)
    assert torch.equal(total, units + 1)


def test_the_norm_and_the_digest_do_not_depend_on_the_cut_and_see_one_bit():
    x = torch.randn(40, 50, generator=torch.manual_seed(0)) * torch.logspace(-9, 1, 50)
    levels = exact.square_levels(2**37)
    whole = exact.square_sums([x.flatten()], levels, x)
    assert torch.equal(whole, sum(exact.square_sums([row], levels, x) for row in x.t()))
    assert exact.squared_norm(whole, levels).item() == pytest.approx(x.double().square().sum().item(), rel=1e-14)
    digest = digest_share([Box.whole("x", x)], x.device)
    parts = (digest_share([Box("x", (40, 50), (0, at), x[:, at : at + 25])], x.device) for at in (0, 25))
    assert sum(parts) % MODULUS == digest
    x[3, 4] = x[3, 4].nextafter(torch.tensor(9.0))
    assert digest_share([Box.whole("x", x)], x.device) != digest


@pytest.mark.slow
@pytest.mark.parametrize("again", [(), ("passes=fast", "passes.exact.enabled=true")])
def test_a_run_from_before_the_fused_kernels_goes_on_without_them(again):
    shared = (*SMALL_RUN, *EXACT[1:], "optim.schedule=constant", "checkpoint.resume=auto")
    plain = meshwright.train(*shared, EXACT[0], "run.dir=plain")
    meshwright.train(*shared, "passes=fast", "passes.exact.fused=false", "train.steps=1", "run.dir=old")
    stored = Path("old/config.yaml")
    assert "    fused: false\n" in stored.read_text()
    stored.write_text(stored.read_text().replace("    fused: false\n", "    enabled: true\n"))
    resumed = meshwright.train(*shared, *again, "run.dir=old")
    assert [row["digest"] for row in resumed.metrics] == [row["digest"] for row in plain.metrics]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "later"), [("fast", None), ("fast", "default"), ("default", "fast")])
def test_a_run_keeps_its_kernels_under_any_preset_and_is_replayed(first, later):
    shared = (*SMALL_RUN, *EXACT[1:], "optim.schedule=constant", "checkpoint.resume=auto", "run.dir=run")
    meshwright.train(*shared, EXACT[0], f"passes={first}", "train.steps=1")
    meshwright.train(*shared, *layout(pp=2), *((EXACT[0], f"passes={later}") if later else ()))
    assert ("native_products" in json.loads(Path("run/plan.json").read_text())["passes"]) == (first == "fast")
    assert meshwright.replay("run", *layout(mp=2)).first_difference is None


def test_every_layout_of_a_gpu_job_compiles_the_same_regions():
    def regions(words):
        job = "model=llama_tiny cluster=h100 passes=fast passes.amp.dtype=bf16 passes.exact.mp=2 data.seq_len=16"
        plan = meshwright.compile_plan(*job.split(), "model.args.num_hidden_layers=2", *words.split())
        found = {each for stage in plan.stages for each in regions_of(stage.variants[0].kernels)}
        return {
            each for each in found if not each.kernels.keys() & {"add_pairs", "add_rest", "in_units"}
        }  # these have no choices

    alone = regions("parallel=single")
    assert {"rms_norm", "gated_backward", "local_softmax"} < {name for each in alone for name in each.kernels}
    assert regions("parallel.mp=2 parallel.pp=2 passes.recompute.mode=full") == alone
    assert regions("parallel.dp=2 passes.sharding.stage=3 passes.recompute.mode=selective") == alone


def test_a_gpu_job_is_told_what_its_default_blocks_cost():
    job = *EXACT, "cluster=h100", "parallel=single", "model.n_layer=1"
    assert any("passes.exact.mp=1 is several times" in each for each in meshwright.compile_plan(*job).notices)
    assert not meshwright.compile_plan(*job, "passes.exact.mp=4").notices


def test_a_gpu_plan_has_one_attention_for_each_block():
    on_gpus = "cluster=h100", "passes.amp.dtype=bf16", "parallel.mp=2"
    plan = meshwright.compile_plan(*EXACT, *on_gpus, "passes=fast", "model.n_layer=2", "model.dropout=0")
    assert not plan.skipped_passes and "add_in_units_" not in plan.variant(0).programs["backward", 0].ops
    (note,) = next(record.notes for record in plan.history if record.name == "exact")
    assert "the 4 blocks" in note
    forward = plan.variant(0).programs["forward", 0].ops
    assert {op: count for op, count in forward.items() if op.endswith("_attention")} == {"flash_attention": 4}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.cp=2", "does not divide passes.exact.cp=1"),
        ("passes.exact.cp=2", "does not divide data.seq_len=9"),
        ("passes.wide_linear.enabled=true", "conflicts with passes.wide_linear"),
        ("passes.fuse_qkv.enabled=true passes.exact.fused=false", "fused=false leaves out its kernels"),
        ("passes.amp.dtype=fp16", "use bf16"),
        ("parallel.mp=3", "does not divide passes.exact.mp=4"),
        ("engine=deepspeed launcher=processes", "cannot run passes.exact"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(meshwright.ConfigError, match=message):
        small_job(*EXACT, *overrides.split())
