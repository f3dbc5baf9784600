"""A setting of a pass or an engine that would have no effect is refused. A preset's pass may be skipped."""

from dataclasses import replace
from pathlib import Path

import pytest
from support import module_job
from torch import nn

from meshwright.conf.compose import load_config
from meshwright.conf.errors import ConfigError
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.passes.base import PassContext
from meshwright.strategies.passes.manager import PassManager
from meshwright.testing import small_job

DEEPSPEED = "engine=deepspeed launcher=processes"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("deepspeed.options.steps_per_print=1", "deepspeed.options.steps_per_print would have no"),
        (f"{DEEPSPEED} passes=fast passes.inductor.enabled=true", "passes.inductor would have no"),
        (f"{DEEPSPEED} passes.fuse_all_reduce.bucket_mib=1", "passes.fuse_all_reduce would have no"),
        ("passes.amp.initial_scale=8", "only fp16 scales the loss"),
        ("passes.sharding.stage=0 passes.sharding.group=1", "stage 0 splits nothing"),
        ("passes.exact.mp=1024", "^passes.exact.mp=1024 is more than .* Set passes.exact.mp to"),
        ("passes.exact.mp=1024 rules=auto", "^passes.exact.mp=1024, but .* lower passes.exact.mp"),
    ],
)
def test_it_is_refused_by_its_own_name(overrides, message):
    with pytest.raises(ConfigError, match=message):
        small_job(*overrides.split())


def test_recomputation_needs_layers():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(256, 256)

        def forward(self, tokens):
            return self.table(tokens)

    job = module_job(Flat())
    config = job.config.with_provenance(typed_passes=frozenset({"recompute"}))
    with pytest.raises(ConfigError, match="no numbered layers"):
        replace(job, config=config).recompiled(passes={"recompute": {}})


@pytest.mark.parametrize("mode", ["engine=deepspeed", "passes.exact.fused=false"])
def test_a_pass_in_the_users_experiment_is_no_presets(mode):
    def skipped(*overrides):
        config = load_config([mode, *overrides], config_dir="conf")
        return PassManager.from_config(PassContext(config, Mesh(), "cpu")).skipped

    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\npasses: {inductor: {enabled: true}}\n")
    assert "inductor" in skipped("passes=fast", "~passes.fuse_rotary")
    assert "inductor" in skipped("experiment=mine", "checkpoint.resume=earlier")
    with pytest.raises(ConfigError, match=r"passes\.inductor"):
        skipped("experiment=mine")
