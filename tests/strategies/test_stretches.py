"""A stretch of alike layers is differentiated once, and gives the plan of differentiating every layer."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright
from meshwright.strategies.differentiate import joint, stretches
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import freeze, site, substituted
from meshwright.strategies.torch_private import aten
from meshwright.testing import assert_matches_reference, small_job

WIDTH = 8
LLAMA = "model=llama_tiny model.args.num_hidden_layers=10"
MIXTURE = (
    f"{LLAMA} model._target_=transformers.Qwen3MoeForCausalLM model.args.num_experts=4 "
    "model.args.num_experts_per_tok=2 model.args.moe_intermediate_size=8 loss.balance=0.01"
)


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.shift, self.scale = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.zeros(1, 1, WIDTH)), scale

    def forward(self, x):
        return x + self.linear(x).tanh() * self.scale + self.shift


class Stack(nn.Module):
    """`wiring` says what else reaches a block, or what else a block reaches."""

    def __init__(self, vocab_size, depth=10, scales=(0.5,), wiring="plain"):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, vocab_size)
        self.blocks = nn.ModuleList(map(Block, itertools.islice(itertools.cycle(scales), depth)))
        self.wiring = wiring
        if wiring == "tied":
            for block in self.blocks:
                block.linear.weight = self.blocks[0].linear.weight

    def forward(self, tokens):
        streams = [self.table(tokens)] * 2
        for block in self.blocks:
            x = block(streams[-1])
            beside = {"embedding": streams[0], "previous": streams[-1], "two_back": streams[-2]}.get(self.wiring)
            streams.append(x if beside is None else (x + beside) / 2)
        return self.head(streams[-1] + streams[7] if self.wiring == "tapped" else streams[-1])


def stack(**arguments):
    return " ".join([f"model._target_={__name__}.Stack", *(f"model.args.{k}={v}" for k, v in arguments.items())])


@contextlib.contextmanager
def lowered_layers():
    found, lower = set(), joint.lower

    def noting(builder, node):
        found.add(site(node).layer)
        return lower(builder, node)

    with mock.patch.object(joint, "lower", noting):
        yield found


def described(overrides):
    """Every node but for its name, which is numbered in the order of making."""
    plan = meshwright.compile_plan(*overrides.split(), "data.seq_len=8")
    nodes = [x for stage in plan.stages for program in stage.variants[0].nodes.values() for x in program]
    numbers = {node: f"#{index}" for index, node in enumerate(nodes)}
    return [(x.target, substituted(x, numbers.get), freeze(x), site(x), x.meta.get("placements")) for x in nodes]


def skipped_layers(overrides):
    with mock.patch.object(joint, "alike_periods", return_value=[]), lowered_layers() as every:
        expected = described(overrides)
    with lowered_layers() as some:
        assert described(overrides) == expected
    return sorted(every - some)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (stack(), range(3, 7)),
        (stack(depth=40), range(3, 37)),
        (stack(depth=5), []),
        (stack(depth=14, scales="[1,2]"), range(5, 9)),
        (stack(depth=12, scales="[1,1,1,1,1,1,1,1,2]"), range(3, 6)),
        (stack(depth=12) + " model.freeze=[blocks.3.linear.bias]", range(6, 9)),
        (stack(depth=12) + " fetch=[grad:blocks.9]", range(3, 7)),
        (stack(wiring="previous"), range(3, 6)),
        (stack(depth=16, wiring="tapped"), range(8, 13)),
        (stack(wiring="two_back"), []),
        (stack(wiring="embedding"), []),
        (stack(wiring="tied"), []),
    ],
    ids=lambda each: each.replace(f"model._target_={__name__}.Stack", "") if isinstance(each, str) else "",
)
def test_only_layers_that_repeat_their_neighbours_are_skipped(overrides, expected):
    assert skipped_layers(overrides) == list(expected)


def test_a_layer_with_a_rule_of_its_own_is_no_repeat():
    rules = "rules.mp=[{pattern:blocks.8.linear.weight,dim:0}]"
    assert skipped_layers(f"{stack(depth=12)} parallel.mp=2 {rules}") == [3, 4]


def test_layers_that_are_lowered_differently_are_all_walked():
    lower = joint.lower

    def by_depth(builder, node):
        result, pullback = lower(builder, node)
        if node.target is ops.linear:
            result = builder.call(aten.mul.Tensor, result, site(node).layer)
        return result, pullback

    with mock.patch.object(joint, "lower", by_depth):
        assert not skipped_layers(stack())


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [("abbbbbbc", (1, 1, 6)), ("abcbcbcbcbcb", (1, 2, 5)), ("aaaaabaaaaaaa", (6, 1, 7)), ("abcdefgh", (0, 1, 0))],
)
def test_the_repetition_that_skips_most_is_found(kinds, expected):
    assert stretches._longest_repetition(kinds) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{LLAMA} model.args.num_hidden_layers=16 parallel.mp=2 parallel.pp=2 passes=fast passes.amp.dtype=bf16",
        f"{LLAMA} parallel.cp=2 parallel.mp=2 data.packing=documents passes.sequence_parallel.enabled=true",
        f"{LLAMA} model.lora.rank=2 parallel.dp=2 passes.sharding.stage=3",
        f"{LLAMA} passes.exact.enabled=true passes.exact.mp=2",
        f"{MIXTURE} parallel.dp=2 parallel.ep=2",
    ],
)
def test_a_plan_is_that_of_differentiating_every_layer(overrides):
    assert skipped_layers(overrides)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [stack(wiring="previous"), f"{MIXTURE} parallel.dp=2 parallel.mp=2"])
def test_copied_layers_match_the_reference(overrides):
    with lowered_layers() as some:
        job = small_job(*overrides.split(), "train.steps=1")
    assert 5 not in some
    assert_matches_reference(job)
