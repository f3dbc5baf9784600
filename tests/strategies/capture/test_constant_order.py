"""Ranks that compile for themselves get one plan, though each goes through a set of names in its own order."""

import os
import subprocess
import sys

import pytest
import torch
from small_models import small_config
from torch import nn

import meshwright
from meshwright.testing import assert_matches_reference, small_job

WIDTH = 4


class WithTables(nn.Module):
    def __init__(self, vocab_size, kinds):
        super().__init__()
        self.table, self.head, self.kinds = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, vocab_size), kinds
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("rates", torch.linspace(0.1, 1, WIDTH))

    def table_for(self, kind, positions):
        if kind == "a":
            return (positions * self.rates).sin()
        return positions.cos() * torch.tensor([1.0, 2.0, 3.0, 4.0 if kind == "b" else -4.0])

    def forward(self, tokens):
        x, positions = self.table(tokens), torch.arange(tokens.shape[1])[:, None].float()
        tables = {kind: self.table_for(kind, positions) for kind in self.kinds}
        for kind, layer in zip("abc", self.layers, strict=True):
            x = layer(x) * tables[kind]
        return self.head(x)


def with_tables(kinds):
    return f"model._target_={__name__}.WithTables", f"model.args.kinds={kinds}", "parallel.pp=2", "data.seq_len=8"


def test_the_order_in_which_tables_are_made_does_not_change_the_plan():
    plans = [meshwright.compile_plan(*with_tables(kinds)) for kinds in ("abc", "cba", "bca")]
    assert len({plan.digest() for plan in plans}) == 1
    assert len({repr(plan.constants) for plan in plans}) == 1


def test_each_layer_still_gets_its_own_table():
    assert_matches_reference(small_job(*with_tables("cba"), "train.steps=1"))


@pytest.mark.slow
def test_a_family_with_two_kinds_of_attention_has_one_plan_under_any_hash_seed():
    small_config("gemma3_text", every_kind_of_layer=True).save_pretrained("model")
    script = (
        "import meshwright; print(*{'sliding_attention', 'full_attention'}, "
        "meshwright.compile_plan('model.pretrained=model', 'data.tokenizer=bytes', 'data.seq_len=12').digest())"
    )

    def output(code, seed):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()

    seeds = {output("print(*{'sliding_attention', 'full_attention'})", seed)[0]: seed for seed in range(1, 9)}
    first, second = (output(script, seed) for seed in seeds.values())
    assert first[:2] != second[:2]
    assert first[2] == second[2]
