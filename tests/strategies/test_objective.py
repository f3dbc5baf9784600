"""The objective is a list of named sums, which a pass can add to."""

import pytest
import torch
from support import layout

from meshwright.passes import Builder, PassBase, placements
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.mesh import Partial, Placements
from meshwright.testing import small_job
from meshwright.trainer.comparison.judge import run_plan
from meshwright.trainer.comparison.reference import Reference

WEIGHT = 0.3


class PenaliseActivations(PassBase):
    def apply(self, target, context):
        builder = Builder(target.graph)
        for gelu in target.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default):
            summed = Placements(**dict.fromkeys(placements(gelu).shards(), Partial()))
            with builder.after(gelu):
                builder.call(ops.add_to_objective, gelu, "activity", WEIGHT, "tokens", placed=summed)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 2)])
def test_a_second_sum_is_logged_and_trained(mesh):
    job = small_job(*layout(*mesh), "train.steps=1", f"passes.penalty._target_={__name__}.PenaliseActivations")
    model, batch, activations = Reference(job).model, job.data.training_batch(1), []
    for block in model.h:
        block.mlp.act.register_forward_hook(lambda _module, _inputs, output: activations.append(output))
    loss = torch.nn.functional.cross_entropy(model(batch.tokens).flatten(0, 1), batch.targets.flatten())
    activity = sum(each.sum() for each in activations) / batch.tokens.numel()
    (loss + WEIGHT * activity).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    (row,) = run_plan(job).rows
    assert [row["loss"], row["activity"], row["grad_norm"]] == pytest.approx(
        [loss.item(), activity.item(), norm.item()], rel=1e-5
    )
