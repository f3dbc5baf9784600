"""DPO and SimPO: against the plain models, across layouts, and through a resume."""

import math
import random

import pytest
import torch
from chatting import write_records
from support import assert_identical_runs, layout

import meshwright
from meshwright.conf.compose import load_config
from meshwright.strategies.cost.prediction import PlanCosts
from meshwright.testing import assert_matches_reference
from meshwright.trainer.comparison.judge import run_plan
from meshwright.trainer.engines.torch import executor
from meshwright.trainer.planner.prepare import prepare


def prepared(*words):
    return prepare(load_config(words))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "passes"),
    [
        ("parallel.dp=2 parallel.mp=2 parallel.pp=2 passes.fuse_linear_cross_entropy.chunk_mib=0.004", 1),
        ("parallel.cp=2 parallel.dp=2 passes.sharding.stage=3 model.lora.rank=2 model.lora.dropout=0.2", 1),
        ("parallel.pp=2 data.packing=none parallel.micro_batch_size=1 model.lora.rank=2 model.lora.dropout=0.2", 2),
        ("loss.name=simpo parallel.mp=2 passes.sequence_parallel.enabled=true", 1),
        ("loss.reference=OTHER parallel.pp=2 parallel.schedule=interleaved", 1),
    ],
)
def test_a_layout_matches_the_plain_models(job, pairs, models, monkeypatch, words, passes):
    first_passes, weigh_all = [], executor.JudgedBatch.weigh_all
    monkeypatch.setattr(executor.JudgedBatch, "weigh_all", lambda *given: first_passes.append(1) or weigh_all(*given))
    words = words.replace("OTHER", str(models("qwen3", num_hidden_layers=3)))
    verdict = assert_matches_reference(prepared(*job, pairs, *words.split()))
    assert 1 + bool(first_passes) == passes
    for prefix in ("", "val_"):
        row = {name.removeprefix(prefix): x for name, x in verdict.rows[-1].items() if name.startswith(prefix)}
        assert row["margin"] == pytest.approx(row["chosen_reward"] - row["rejected_reward"])
        assert row["accuracy"] * (4 if prefix else 5) in range(6)


@pytest.mark.slow
def test_exact_dpo_starts_at_ln_2_in_bf16_and_has_the_same_bits_on_three_layouts(job, pairs):
    exact = (*job, pairs, "passes.exact.enabled=true", "passes.exact.mp=2", "passes.amp.dtype=bf16")
    layouts = (layout(), layout(2, 2, 2), ("parallel.dp=3", "passes.sharding.stage=3"))
    alone, *others = (
        [{name: x for name, x in row.items() if name != "tokens_per_s"} for row in run_plan(prepared(*exact, *x)).rows]
        for x in layouts
    )
    assert others == [alone, alone]
    assert (alone[0]["loss"], alone[0]["margin"]) == (pytest.approx(math.log(2), abs=1e-15), 0)
    assert alone[1]["margin"] != 0


@pytest.mark.slow
@pytest.mark.parametrize("answers", [("chosen", "rejected"), ("completion",)], ids=["pairs", "completions"])
def test_exact_validation_does_not_depend_on_how_a_layout_batches_weighted_records(job, answers):
    draw = random.Random(1)
    texts = ({key: "".join(draw.choices("abcdef", k=5)) for key in ("prompt", *answers)} for _ in range(60))
    data = write_records([text | {"weight": 10 ** draw.uniform(-9, 0)} for text in texts], "weighted.jsonl")
    words = (*job, data, "data.val_fraction=0.8", "data.packing=none", "passes.exact.enabled=true", "passes.exact.mp=1")
    alone, *others = (
        {name: x for name, x in run_plan(prepared(*words, f"parallel.dp={dp}")).rows[-1].items() if "val_" in name}
        for dp in (1, 3, 5)
    )
    assert "val_loss" in alone
    assert others == [alone, alone]


@pytest.mark.slow
def test_a_resume_and_an_eval_keep_the_first_reference(job, pairs):
    words = (
        *job,
        pairs,
        "model.freeze=['*.mlp.*']",
        "optim.schedule=constant",
        "optim.warmup_steps=0",
        "train.eval_every=2",
    )
    whole = meshwright.train(*words, "train.steps=4", "run.dir=whole")
    meshwright.train(*words, "run.dir=cut")
    meshwright.train("run.dir=cut", "checkpoint.resume=auto", "train.steps=4")
    assert_identical_runs("cut", "whole")
    score, last = meshwright.evaluate("run.dir=cut", "parallel.dp=2", "launcher=threads"), whole.metrics[-1]
    assert (score.loss, score.metrics["margin"]) == pytest.approx((last["val_loss"], last["val_margin"]), abs=1e-5)
    assert abs(last["val_margin"]) > 1e-3 and score.perplexity is None
    with pytest.raises(meshwright.ConfigError, match=r"loss\.name is simpo and was dpo"):
        meshwright.train(
            "run.dir=cut", "checkpoint.resume=auto", "train.steps=5", "loss.name=simpo", "loss.reference=null"
        )


def test_an_adapter_needs_no_second_copy_of_its_base(job, pairs):
    ready = prepared(*job, pairs, "model.lora.rank=2")
    with torch.inference_mode():
        state = executor.Executor(ready.assignment().engine, type("Alone", (), {"rank": 0}), torch.device("cpu")).state
    twin = state.as_it_began()
    copied = sum(
        x.numel() for name, x in twin.buffers.items() if x is not state.buffers[name] and name not in state.sums()
    )
    trained = sum(bucket.size for bucket in state.buckets if bucket.parameters[0].trainable)
    assert 0 < copied == trained < ready.plan.parameter_count / 10
    without = meshwright.compile_plan(*job, pairs, "model.lora.rank=2", "loss.name=simpo")
    held = [PlanCosts.of(plan).fullest(0).memory.weights for plan in (ready.plan, without)]
    assert held[0] - held[1] == 4 * trained


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("engine=deepspeed launcher=processes", r"engine=deepspeed cannot run loss\.name=dpo"),
        ("loss.gamma=1", r"loss\.gamma would have no effect on loss\.name=dpo\. It is for loss\.name=simpo"),
        ("loss.z=0.1", r"loss\.z would have no effect on loss\.name=dpo"),
        ("loss.name=simpo loss.reference=start", r"loss\.reference would have no effect"),
        ("loss.reference=./nowhere", r"loss\.reference=\./nowhere"),
        ("loss.name=dpo loss._target_=math.sqrt", "are two losses"),
        ("loss._target_=math.sqrt", r"cannot be called as function\(logprobs, reference, record"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(job, pairs, words, message):
    with pytest.raises(meshwright.ConfigError, match=message):
        prepared(*job, pairs, *words.split())
