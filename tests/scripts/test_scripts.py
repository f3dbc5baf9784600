"""Every Python script in scripts/ runs at its smallest size. No timing that it prints is judged."""

import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from chatting import save_chat_model
from support import REPOSITORY, SMALL_RUN

import meshwright

SCRIPTS = REPOSITORY / "scripts"
TINY_GPT2 = "model.n_layer=2 model.n_embd=32 data.seq_len=8 data.val_fraction=0"
OPENED = "1 runs of 2 steps" if shutil.which("chromium") else "Chromium is not on PATH"
RATIO = r"\d+\.\d\d \(\d+\.\d\d to \d+\.\d\d\)"


class Smallest(NamedTuple):
    arguments: str
    printed: str  # a pattern, in which a dot also takes a line's end
    own_process: bool = False  # it changes its process for good
    statuses: tuple[int, ...] = (0,)


SMALLEST = {
    "benchmark": Smallest(
        "gpt2-pp gpt2-fsdp llama-tp lora-ddp --workload smallest --pairs 1 --steps 1 --passes default --compile none",
        rf"^Measured at commit .*\|---\|\n(\| `[\w-]+` \| [^|]+ \| [^|]+ \| {RATIO} \| \d+ / \d+ \|\n){{4}}$",
        own_process=True,
    ),
    "census": Smallest("llama --jobs 1 parallel.pp=1", r"llama +small +match.*llama +full +planned", own_process=True),
    "compare_mixes": Smallest("3", "1 of 1 match"),
    "counted_rows": Smallest(
        "model.args.num_hidden_layers=1 model.args.hidden_size=36 model.args.vocab_size=256 train.steps=2",
        r"counted rows: .* times as fast",
    ),
    "exact_costs": Smallest(
        "measured planned --workload smallest --pairs 1 launcher=threads train.steps=2 --layers 1",
        rf"enabled=true: {RATIO} of the speed.*mp=2: \d+\.\d\d s a step",
    ),
    "exact_runs": Smallest(
        f"train.steps=1 launcher=threads {TINY_GPT2} --models gpt2_tiny --layouts 2", r"pp=2 +\w+ +IDENTICAL"
    ),
    "five_axes": Smallest("--seeds 0 1", "0 matches"),
    "gpu_checks": Smallest(
        "gpt2_124m --rehearse --set passes=default", r"ok .* speed: gpt2_124m: .* against .*1 of 1 checks passed"
    ),
    "hand_layouts": Smallest("--smallest", r"recompute=full .* GiB, fits\nauto: .* GiB, fits"),
    "peak_memory": Smallest("--layers 1 --width 32 --dp 2", r"sharding stage 3: \d.*full: \d"),
    "planner_figures": Smallest(
        "scale memory time auto published held_out traffic length --smallest",
        rf"a step of .* MiB .* ms .*auto's step is {RATIO}.*22B full .* 7.5B.* once a step.* 8,192 tokens: +\d",
    ),
    "qlora_costs": Smallest("--preset llama_tiny data.seq_len=8 train.steps=2", r"takes \d\.\d\d of the memory"),
    "random_kills": Smallest(  # these two are also the suite's kills during saves
        "--kills 2 parallel.dp=1", "killed a rank .*: identical.*killed the launcher .*: identical.*All 2 runs finished"
    ),
    "startup": Smallest("compile start --smallest --repeats 1", r"2 layers .* ratio \d.*first step after \d"),
    "tokenise_scaling": Smallest("--size 1000", r"ratios: time \d"),
    # A model with random weights learns nothing, which the script reports by its status.
    "tuning_checks": Smallest(
        "teach train.steps=1 launcher=threads --model model --tokens 1",
        r"\d+ of 14 are right",
        statuses=(0, 1),
    ),
    "watching_costs": Smallest(
        "--trained 2 --runs 1 --steps 2", rf"processes: median .*threads: median .*{OPENED}.*a poll", own_process=True
    ),
}


def imports_of(script):
    nodes = list(ast.walk(ast.parse((SCRIPTS / f"{script}.py").read_text())))
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return names | {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}


def test_every_script_has_a_smallest_run_or_is_imported_by_one():
    texts = {path.stem: path.read_text() for path in SCRIPTS.glob("*.py")}
    assert {name for name, text in texts.items() if "__main__" in text} == set(SMALLEST)
    reached, waiting = set(), set(SMALLEST)
    while waiting:
        reached |= waiting
        waiting = {name for script in waiting for name in imports_of(script) if name in texts} - reached
    assert reached == set(texts)


@pytest.fixture(scope="module")
def fork_server(tmp_path_factory):
    """It keeps the environment that it starts in, which must not be a script's."""
    meshwright.train(*SMALL_RUN, "launcher=processes", "train.steps=1", f"run.dir={tmp_path_factory.mktemp('run')}")


def run_here(script, arguments):
    with mock.patch.object(sys, "argv", [script, *arguments]):
        try:
            return importlib.import_module(script).main() or 0
        except SystemExit as ending:
            return ending.code or 0


@pytest.mark.slow
@pytest.mark.parametrize("script", SMALLEST)
def test_a_script_runs_at_its_smallest(script, fork_server, capfd):
    smallest = SMALLEST[script]
    if "--model model" in smallest.arguments:
        save_chat_model()
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1" if script == "gpu_checks" else "0"):  # a minute's work
        if smallest.own_process:
            command = [sys.executable, SCRIPTS / f"{script}.py", *smallest.arguments.split()]
            status = subprocess.run(command, timeout=900).returncode
        else:
            status = run_here(script, smallest.arguments.split())
    printed, errors = capfd.readouterr()
    assert status in smallest.statuses, printed + errors
    assert re.search(smallest.printed, printed, re.DOTALL), printed


@pytest.mark.slow
def test_the_gpu_checks_train_without_the_libraries_for_reports(monkeypatch):
    from gpu_check_list import resume

    for name in ("plotly", "matplotlib", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "bit-identical" in resume("launcher=threads model.n_layer=1 model.n_embd=32 data.seq_len=8")


@pytest.mark.slow
def test_the_llama_speed_check_rehearses():
    from gpu_speed import speed

    with torch.compiler.set_stance("force_eager"):
        report = speed("llama_1b", rehearse=True, overrides=["passes=default", "launcher=threads"])
    assert re.fullmatch(r"[\d,]+ tokens/s .* against [\d,]+ tokens/s .* with a target of 1.1", report)


@pytest.mark.parametrize("found", [(5.02, 2.0), (5.0, 2.01), (float("nan"), 2.0)])
def test_a_peer_whose_loss_or_gradient_differs_is_not_timed(found):
    from benchmark import check_same_work

    ours = [(5.5, 1.0), (5.0, 2.0)]
    check_same_work("DDP", [(5.5, 1.0), (5.00001, 2.00001)], ours)
    with pytest.raises(RuntimeError, match="DDP does other work: at step 2"):
        check_same_work("DDP", [ours[0], found], ours)
