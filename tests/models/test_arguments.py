"""Each of `model.args` has its effect or is refused."""

import pytest
from small_models import save_small_model

from meshwright.conf.compose import load_config
from meshwright.conf.errors import ConfigError
from meshwright.models.families import describe_model, family_of

PRETRAINED, RANDOM = "model.pretrained=model", "model=llama_tiny"


def built(*overrides):
    config = describe_model(load_config(overrides).model, None)
    family = family_of(config)
    return family.rebuild(family.settle(config, config.vocab_size or 256))


@pytest.fixture(autouse=True)
def saved(in_scratch_folder):
    save_small_model("llama", "model", rope_parameters={"rope_type": "default", "rope_theta": 5e5})


def frequencies(model, theta):
    """The model's, and the plain ones of that base."""
    got = model.model.rotary_emb.inv_freq.tolist()
    return got, [theta ** (-index / len(got)) for index in range(len(got))]


@pytest.mark.parametrize("model", [PRETRAINED, RANDOM])
def test_rope_theta_sets_the_frequencies(model):
    got, plain = frequencies(built(model, "model.args.rope_theta=100.0"), 100)
    assert got == pytest.approx(plain)


def test_rope_scaling_keeps_the_stored_theta():
    got, plain = frequencies(built(PRETRAINED, "model.args.rope_scaling={type:linear,factor:4.0}"), 5e5)
    assert got == pytest.approx([each / 4 for each in plain])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("hiden_size=32", "not a setting.*hidden_size"),
        ("rope_scaling={factor:2.0}", "needs a rope_type"),
        ("pretraining_tp=2", "never reads it"),
        ("dtype=bfloat16", "passes.amp.dtype"),
        ("router_aux_loss_coef=0.1", "loss.balance"),
    ],
)
def test_an_idle_setting_is_refused(setting, message):
    with pytest.raises(ConfigError, match=message):
        built(PRETRAINED, f"model.args.{setting}")


@pytest.mark.parametrize(
    ("preset", "billions"), [("llama3_8b", 8.03), ("llama3_70b", 70.55), ("qwen3_8b", 8.19), ("qwen3_30b_a3b", 30.53)]
)
def test_a_preset_has_the_published_size(preset, billions):
    assert round(built(f"model={preset}").num_parameters() / 1e9, 2) == billions
