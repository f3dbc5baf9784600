"""The example batch script, among stand-ins for Slurm's commands."""

import os
import signal
from pathlib import Path

import pytest
from random_kills import Launched
from support import REPOSITORY

from meshwright.conf.compose import load_config

COMMANDS = {
    # Stands for the whole step. On TERM the ranks take a moment to save, and end with status 1.
    "srun": """
        printf '%s\\n' "$@" > arguments
        echo "${XDG_CACHE_HOME:-unset} ${HF_HOME:-unset} $TORCH_ELASTIC_SHUTDOWN_TIMEOUT" > environment
        [[ $STATUS ]] && exit "$STATUS"
        trap 'sleep 0.2; echo saved >> log; exit 1' TERM
        echo $$ > step.part && mv step.part step
        while true; do sleep 0.02; done
    """,
    "scancel": 'echo "scancel $*" >> log; kill -TERM "$(cat step)"',
    "scontrol": 'if [[ $1 == show ]]; then printf "first\\nsecond\\n"; else echo "scontrol $*" >> log; fi',
}


@pytest.fixture
def sbatch(monkeypatch):
    Path("bin").mkdir()
    Path("log").touch()
    for name, source in COMMANDS.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{source}\n")
        Path("bin", name).chmod(0o755)
    for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "nodes"}
    path = f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"
    script = ["bash", str(REPOSITORY / "scripts/slurm.sbatch")]
    return lambda *overrides, status="": Launched([*script, *overrides], PATH=path, STATUS=str(status), **job)


def test_a_job_that_runs_out_of_time_saves_and_then_requeues_itself(sbatch):
    with sbatch() as job:
        assert job.until(Path("step").exists), job.output()
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish() == 1
    assert Path("log").read_text().splitlines() == ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"]


def test_a_cancelled_job_saves_and_is_not_requeued(sbatch):
    with sbatch() as job:
        assert job.until(Path("step").exists), job.output()
        os.killpg(job.process.pid, signal.SIGTERM)
        assert job.process.wait(60) == 1
        assert Path("log").read_text() == "saved\n"


@pytest.mark.parametrize(
    ("overrides", "status", "seq_len"),
    [(["model=gpt2"], 0, 1024), (["data.seq_len=128", "passes=fast"], 2, 128), (["experiment=llama_1b"], 1, 2048)],
)
def test_the_job_trains_with_real_settings_and_ends_as_its_step_does(sbatch, overrides, status, seq_len):
    with sbatch(*overrides, status=status) as job:
        assert (job.finish(), Path("log").read_text()) == (status, "")
    arguments = Path("arguments").read_text().splitlines()
    config = load_config(arguments[arguments.index("train") + 1 :])
    assert (config.data.seq_len, config.passes["amp"]["dtype"], config.run.dir) == (seq_len, "bf16", "runs/7")
    assert "--rdzv-endpoint=first:29400" in arguments
    assert Path("environment").read_text().split() == ["unset", "unset", "780"]
