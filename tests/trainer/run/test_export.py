"""`transformers` judges the exports, since a round trip through our own code would hide a mirrored mistake."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from support import SMALL_RUN, layout, random_transformers_gpt2, token_file, token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright
from meshwright.cli import run
from meshwright.trainer.checkpoints.model import SavedModel

TEXT = "Größe , 日本語 and  the quick brown fox.\n\t" * 20


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_imported_weights_come_back_from_each_zero_stage(stage):
    theirs = random_transformers_gpt2(n_layer=1, n_positions=8, vocab_size=101)
    theirs.save_pretrained("theirs")
    settings = ("model.pretrained=theirs", token_file(range(101)), "optim.lr=0", f"passes.sharding.stage={stage}")
    folder = meshwright.train(*SMALL_RUN, *settings, *layout(dp=2, mp=2), "train.steps=1").folder
    exported, tokens = load(meshwright.export(folder, "exported")), torch.arange(5, 101).view(-1, 8)
    assert exported.transformer.wte.weight.shape == (101, 24)
    assert torch.equal(exported(tokens).logits, theirs(tokens).logits)


@pytest.mark.parametrize("tokenizer", ["bytes", "chars", "bpe"])
def test_transformers_gives_our_tokens_logits_and_text(tokenizer, capsys):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator([TEXT], vocab_size=270, special_tokens=["<|endoftext|>"], show_progress=False)
    Path("bpe").mkdir()
    library.save("bpe/tokenizer.json")
    data = ("data.path=text.txt", f"data.tokenizer={tokenizer}")
    ids, settings = token_ids(*data), (*SMALL_RUN, *data, "model.bias=false", "optim.lr=0.01", "data.seq_len=24")
    meshwright.train(*settings, "run.dir=run")
    shutil.rmtree("bpe")  # the checkpoint holds the tokenizer
    meshwright.train(*settings, "run.dir=run", "checkpoint.resume=auto", "train.steps=20")
    assert run(["export", "run", "exported"]) == 0
    model, theirs = load("exported"), AutoTokenizer.from_pretrained("exported")
    assert (theirs(TEXT).input_ids, theirs.decode(ids)) == (ids, TEXT)
    assert (len(theirs), theirs.eos_token_id) == (model.config.vocab_size, model.config.eos_token_id)
    tokens = torch.tensor([ids[:16]])
    torch.testing.assert_close(model(tokens).logits, SavedModel.find("run", None, print).module()(tokens))
    expected = theirs.decode(model.generate(**theirs("the q", return_tensors="pt"), max_new_tokens=8)[0])
    capsys.readouterr()
    assert run(["generate", "run/checkpoints/step-000020", "--prompt=the q", "--tokens=8", "--temperature=0"]) == 0
    assert capsys.readouterr().out == expected + "\n"
    assert meshwright.generate("run", "the q", tokens=8, top_k=1) == expected
    first, same, other = (meshwright.generate("run", tokens=40, seed=seed) for seed in (1, 1, 2))
    assert first == same != other


def test_refusals_and_a_run_on_token_ids(capsys):
    meshwright.train(*SMALL_RUN, token_file(range(256)), "run.dir=ids")
    meshwright.train(*SMALL_RUN, "data.tokenizer=chars", "run.dir=chars")
    for line, message in {
        "export ids chars": "not an empty folder",
        "export nowhere new": "nowhere does not exist",
        "generate ids": "Name one with --tokenizer",
        "generate chars --tokenizer=bytes": "has 256 tokens",
        "generate chars --prompt=語": "'語', which the tokenizer does not know",
        "generate chars --temperature=-1": "temperature=-1 is not valid",
    }.items():
        assert run(line.split()) == 2
        assert message in capsys.readouterr().err
    assert meshwright.generate("ids", "ab", tokens=1, tokenizer="bytes").startswith("ab")
    assert sorted(path.name for path in meshwright.export("ids", "new").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
