"""The adapters that `fuse_qkv` joins on a GPU, run here with a CPU's kernels."""

import pytest
from support import op_counts

import meshwright
from meshwright.strategies.passes import fuse_qkv
from meshwright.testing import assert_matches_reference, small_job

LLAMA = ("model=llama_tiny", "model.args.num_hidden_layers=2", "model.lora.rank=4", "passes.fuse_qkv.enabled=true")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "fused"),
    [
        ("parallel.mp=2 model.lora.alpha=12", 8),
        ("model.lora.targets=[q_proj,v_proj] model.lora.dropout=0.2 parallel.dp=2 passes.sharding.stage=3", 2),
        ("parallel.pp=2 parallel.schedule=zero_bubble passes.recompute.mode=selective passes.amp.dtype=bf16", 8),
    ],
)
def test_joined_adapters_match_the_plain_model(overrides, fused, monkeypatch):
    monkeypatch.setattr(fuse_qkv, "FUSES_ADAPTERS", {"cpu"})
    job = small_job(*LLAMA, "data.val_fraction=0.002", *overrides.split())
    (record,) = (each for each in job.plan.history if each.name == "fuse_qkv")
    assert record.changes["add_adapters"] == (0, fused)
    assert_matches_reference(job)


@pytest.mark.slow
def test_a_gpu_adds_adapters_in_place_and_copies_nothing_to_join_them():
    plans = [
        meshwright.compile_plan(*LLAMA, "cluster=h100", "passes.amp.dtype=bf16", f"passes.fuse_qkv.enabled={fused}")
        for fused in (False, True)
    ]
    apart, joined = (op_counts(plan, "lr", "forward") for plan in plans)
    assert (joined["add_adapter_"], joined["add_adapter"], joined["cat"] - apart["cat"]) == (8, 0, 0)
