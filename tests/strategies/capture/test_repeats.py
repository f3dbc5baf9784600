"""A layer is copied only if running it would make the same nodes."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import meshwright
from meshwright.conf.errors import ConfigError
from meshwright.models.building import build_skeleton
from meshwright.strategies.capture import capture, guards
from meshwright.strategies.capture.repeats import Repeats
from meshwright.strategies.capture.tracing import TraceSetting, trace
from meshwright.strategies.ir.graph import freeze

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "use_cache": False}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}


def built(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | settings)
    return build_skeleton(lambda: transformers.AutoModelForCausalLM.from_config(config), seed=0)[0]


@contextlib.contextmanager
def copies():
    """Gives the numbers of the layers that are copied inside."""
    found, copy = set(), Repeats._copy

    def noting(self, stand_in, repeat):
        found.add(int(repeat.path.rpartition(".")[2]))
        return copy(self, stand_in, repeat)

    with mock.patch.object(Repeats, "_copy", noting):
        yield found


def the_long_way():
    return mock.patch.object(guards, "LIBRARIES", set())


def all_of(model):
    traced = trace(model, 2, 8, TraceSetting()).unfold()
    writer = traced.recorder.writer
    nodes = [(x.format_node(), x.meta | {"val": freeze(x)}, x in writer.trained) for x in writer.graph.nodes]
    return nodes, str(traced.outputs), str(traced.logits), str(traced.losses), list(traced.recorder.layers)


def copied_layers(model):
    with the_long_way(), copies() as none:
        expected = all_of(model)
    with copies() as found:
        assert all_of(model) == expected
    assert not none
    return found


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {"attention_dropout": 0.1}, {1, 2, 3}),
        ("llama", {"use_cache": True}, set()),
        ("gemma3_text", WINDOWS, {2, 3}),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, {2, 3}),
        ("gpt2", {}, {1, 2, 3}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, set()),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}, set()),
        ("smollm3", {"no_rope_layers": [1, 1, 0, 1]}, {1, 3}),
        ("diffllama", {}, set()),
    ],
    ids=str,
)
def test_a_familys_trace_is_that_of_running_every_layer(kind, settings, expected):
    assert copied_layers(built(kind, **settings)) == expected


def tie(layers):
    layers[2].mlp.up_proj.weight = layers[1].mlp.up_proj.weight


def share(layers):
    layers[2].mlp = layers[1].mlp


CHANGES = {
    "frozen": lambda layers: layers[2].mlp.up_proj.requires_grad_(False),
    "scaled": lambda layers: setattr(layers[2].self_attn, "scaling", 0.5),
    "with dropout": lambda layers: setattr(layers[2].self_attn, "attention_dropout", 0.5),
    "another activation": lambda layers: setattr(layers[2].mlp, "act_fn", nn.ReLU()),
    "hooked": lambda layers: layers[2].mlp.register_forward_hook(lambda _, __, y: 2 * y),
    "with a buffer": lambda layers: layers[2].register_buffer("scale", torch.ones(1)),
    "tied": tie,
    "shared": share,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_differs_is_run(change):
    model = built("llama")
    CHANGES[change](model.model.layers)
    assert copied_layers(model) == ({3} if change == "shared" else {1, 3})


def test_what_the_garbage_collector_calls_is_not_the_layers_code():
    model, thresholds = built("llama"), gc.get_threshold()
    gc.callbacks.append(lambda *_: None)
    gc.set_threshold(100, 10**6)
    try:
        assert copied_layers(model) == {1, 2, 3}
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_layers_that_call_a_module_that_they_share_are_run():
    model = built("llama")
    for layer in model.model.layers:
        layer.mlp.act_fn = model.model.layers[0].mlp.act_fn
    assert not copied_layers(model)


def test_a_layer_that_runs_code_of_the_users_is_never_copied():
    model, rotate, calls = built("llama"), modeling_llama.apply_rotary_pos_emb, itertools.count()

    def all_but_the_last(q, k, *rest):
        return (q, k) if next(calls) % 4 == 3 else rotate(q, k, *rest)

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", all_but_the_last):
        assert not copied_layers(model)


def test_the_traces_that_only_check_a_model_copy_no_layer():
    with mock.patch.object(Repeats, "_copy", autospec=True, side_effect=Repeats._copy) as copy:
        capture(built("llama"), 2, 8, parts=2, validates=True)
    assert copy.call_count == 3


class Chain(nn.Module):
    """Its layers are torch's own, so all but the first are repeats."""

    def __init__(self, layer, between=lambda model, x: x):
        super().__init__()
        self.table, self.between = nn.Embedding(8, 8), between
        self.layers = nn.ModuleList(layer() for _ in range(4))

    def forward(self, tokens):
        x = self.table(tokens)
        for index, layer in enumerate(self.layers):
            x = layer(self.between(self, x) if index == 2 else x)
        return x


def test_samples_that_are_mixed_between_two_repeats_are_refused():
    with pytest.raises(ConfigError, match="flip mixes the samples"):
        capture(Chain(lambda: nn.Linear(8, 8), lambda model, x: x.flip(0)), 2, 8, parts=2)


@pytest.mark.parametrize(
    "model",
    [
        Chain(lambda: nn.Linear(8, 8), lambda model, x: x if model.training else 2 * x),
        Chain(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))),
        Chain(lambda: nn.Linear(8, 8)),
    ],
    ids=["another eval path", "dropout", "the logits are a repeat's"],
)
def test_a_checked_graph_is_that_of_running_every_layer(model):
    def graph():
        nodes = capture(model, 2, 8, ["layers.3"], parts=2, validates=True).graph.nodes
        return [(x.format_node(), x.meta.get("site"), x.meta.get("samples")) for x in nodes]

    with copies() as found:
        short = graph()
    with the_long_way():
        assert graph() == short
    assert found == {1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "model.n_layer=4 model.dropout=0.1 parallel.mp=2 parallel.pp=2 passes=fast passes.recompute.layers=[2]",
        "model=llama_tiny model.lora.rank=2 model.lora.dropout=0.1 parallel.dp=2 passes.amp.dtype=bf16",
        "model=llama_tiny model.freeze=[model.layers.1.*] parallel.cp=2 fetch=[model.layers.3.mlp]",
    ],
)
def test_a_plan_is_that_of_running_every_layer(overrides):
    def digest():
        return meshwright.compile_plan(*overrides.split(), "data.seq_len=8").digest()

    with copies() as found:
        short = digest()
    with the_long_way():
        assert digest() == short
    assert 3 in found
