import json
from pathlib import Path

import pytest
import torch
from support import layout, random_transformers_gpt2

from meshwright.conf.compose import load_config
from meshwright.conf.errors import ConfigError
from meshwright.trainer.comparison.judge import run_plan
from meshwright.trainer.planner.prepare import prepare

SETTINGS = [
    "model.pretrained=saved",
    "data.tokenizer=bytes",
    "train.steps=1",
    "data.val_fraction=0",
    "launcher=threads",
]


@pytest.fixture
def theirs():
    return random_transformers_gpt2(n_layer=2, n_positions=16, vocab_size=257)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_imported_weights_give_their_loss(theirs, shard_size):
    theirs.save_pretrained("saved", max_shard_size=shard_size)
    job = prepare(load_config([*SETTINGS, *layout(mp=2, pp=2)]))
    tokens, targets = job.data.training_batch(1).values()
    expected = torch.nn.functional.cross_entropy(theirs(tokens).logits.flatten(0, 1), targets.flatten())
    assert run_plan(job).rows[0]["loss"] == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation_function": "relu"}, "activation_function=relu"),
        ({"model_type": "llama"}, "model_type=llama"),
        ({"n_layer": 3}, r"calls for h\.2\.ln_1\.weight"),
        ({"n_positions": 32}, r"wpe\.weight of shape \(32, 24\), but the weights have \(16, 24\)"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(theirs, change, message):
    theirs.save_pretrained("saved")
    path = Path("saved/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        prepare(load_config(SETTINGS))
