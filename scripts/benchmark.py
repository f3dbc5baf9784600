#!/usr/bin/env python3
"""Time Meshwright against a peer trainer, alternating the two, and print the median ratio.

    python scripts/benchmark.py mini torch-ddp parallel.dp=2

The peer comes from scripts/baseline.py, unless another script is named before the workload. That script is run as
`python PEER_SCRIPT WORKLOAD PEER [--compile] [--malloc] [--steps N]`, and prints a JSON line with `tokens_per_s`.
Each pair reads every peer with every set of flags, and the result is against the fastest.
It also reads the peer `gemm`, the limit: a step that did nothing but large matrix products.
The last arguments are Meshwright overrides. Run it with nothing else on the machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import meshwright

WARMUP_STEPS = 2
LIMIT = "gemm"
BASELINE = Path(__file__).with_name("baseline.py")
PEER_FLAGS = ("", "--malloc", "--compile", "--compile --malloc")


class Workload(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    seq_len: int
    batch: int
    micro_batch: int
    timed_steps: int


WORKLOADS = {
    "tiny": Workload(4, 128, 4, 256, 64, 16, 2, 30),
    "mini": Workload(6, 384, 6, 256, 256, 16, 2, 4),
    "124m": Workload(12, 768, 12, 50257, 256, 8, 1, 3),
}


def peer_speed(arguments: argparse.Namespace, rival: str) -> float:
    steps = ["--steps", str(arguments.steps)] if arguments.steps and rival != LIMIT else []
    command = [sys.executable, arguments.peer_script, arguments.workload, *rival.split(), *steps]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))["tokens_per_s"]


def our_run(work: Workload, overrides: list[str]) -> tuple[float, float]:
    """Tokens a second, and the largest rank's peak resident MiB."""
    steps = WARMUP_STEPS + work.timed_steps
    with tempfile.TemporaryDirectory() as folder:
        tokens = np.random.default_rng(0).integers(work.vocabulary, size=steps * work.batch * work.seq_len + 1)
        tokens.astype(np.uint16).tofile(f"{folder}/tokens.bin")
        settings = {
            "model.n_layer": work.layers,
            "model.n_embd": work.width,
            "model.n_head": work.heads,
            "model.vocab_size": work.vocabulary,
            "model.n_positions": work.seq_len,
            "data.path": f"{folder}/tokens.bin",
            "data.seq_len": work.seq_len,
            "data.val_fraction": 0,
            "train.steps": steps,
            "train.global_batch_size": work.batch,
            "parallel.micro_batch_size": work.micro_batch,
            "optim.lr": 1e-4,
            "device": "cpu",
            "wandb.mode": "disabled",
            "checkpoint.keep": 0,
            "run.dir": f"{folder}/run",
        }
        rows = meshwright.train(*(f"{key}={value}" for key, value in settings.items()), *overrides).metrics
    return statistics.median(row["tokens_per_s"] for row in rows[WARMUP_STEPS:]), rows[-1]["peak_memory_bytes"] / 2**20


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def parse_arguments() -> argparse.Namespace:
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--pairs", type=int, default=5)
    flags.add_argument("--peer-flags", action="append", help="as in --peer-flags='--compile --malloc'; repeatable")
    flags.add_argument("--steps", type=int, help="timed steps a reading, on both sides")
    parser = argparse.ArgumentParser(
        usage="%(prog)s [options] [peer_script] workload peers [overrides ...]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[flags],
    )
    parser.add_argument("peer_script", help="default: scripts/baseline.py")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("peers", help="one, or several with commas")
    parser.add_argument("overrides", nargs="*")
    _, words = flags.parse_known_args()  # argparse cannot leave out a first positional by itself
    default_script = [] if words and Path(words[0]).is_file() else [str(BASELINE)]
    return parser.parse_intermixed_args([*default_script, *sys.argv[1:]])


def main() -> None:
    arguments = parse_arguments()
    work = WORKLOADS[arguments.workload]
    work = work._replace(timed_steps=arguments.steps or work.timed_steps)
    rivals = [f"{peer} {flags}" for peer in arguments.peers.split(",") for flags in arguments.peer_flags or PEER_FLAGS]
    ratios, runs = {rival: [] for rival in [*rivals, LIMIT]}, []
    for pair in range(1, arguments.pairs + 1):
        theirs = {rival: peer_speed(arguments, rival) for rival in ratios}
        runs.append(our_run(work, arguments.overrides))
        for rival, speed in theirs.items():
            ratios[rival].append(runs[-1][0] / speed)
            print(f"pair {pair}: {runs[-1][0]:,.0f} against {speed:,.0f} tokens/s ({rival})", flush=True)
    speeds, peaks = zip(*runs, strict=True)
    best = min(rivals, key=lambda rival: statistics.median(ratios[rival]))
    print(
        f"{arguments.workload} {' '.join(arguments.overrides)} against {best}: "
        f"median {summary(ratios[best])}, {summary(ratios[LIMIT])} of the limit, "
        f"{statistics.median(speeds):,.0f} tokens/s, peak {max(peaks):,.0f} MiB"
    )


if __name__ == "__main__":
    main()
