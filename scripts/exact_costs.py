"""What exact mode costs beside `passes=fast`: measured on two CPU ranks, and planned for eight H100s.

python scripts/exact_costs.py measured planned [overrides]   # with nothing else on the machine
"""

import argparse
import statistics
import tempfile

from gpu_speed import random_tokens
from workloads import WORKLOADS, summary

import meshwright
from meshwright.conf.compose import load_config
from meshwright.trainer.planner.forecast import Forecast
from meshwright.trainer.planner.prepare import prepare

ON_CPUS = """passes=fast device=cpu parallel.dp=2 model.dropout=0 train.steps=6 checkpoint.keep=0 wandb.mode=disabled"""
ON_GPUS = """model=llama_1b cluster=h100 passes=fast passes.amp.dtype=bf16 parallel.dp=8 passes.sharding.stage=1
    train.global_batch_size=512 data.seq_len=2048 parallel.micro_batch_size=1"""
MODES = ("passes.exact.mp=1", "passes.exact.mp=2", "passes.exact.enabled=true")


def print_measured(workload: str, pairs: int, overrides: list[str]) -> None:
    work = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as folder:
        job = [*ON_CPUS.split(), *work.gpt2().split(), *random_tokens(folder), *overrides]

        def speed(mode: str) -> float:
            rows = meshwright.train(*job, mode, f"run.dir={tempfile.mkdtemp(dir=folder)}").metrics
            return statistics.median(row["tokens_per_s"] for row in rows[1:])

        modes = f"parallel.micro_batch_size={work.micro_batch}", MODES[-1], MODES[0]
        turns = [{mode: speed(mode) for mode in modes[:: -1 if turn % 2 else 1]} for turn in range(pairs)]
    for mode in modes[1:]:
        print(f"{mode}: {summary([each[mode] / each[modes[0]] for each in turns])} of the speed")


def print_planned(overrides: list[str]) -> None:
    for mode in ("passes.exact.enabled=false", *MODES):
        job = prepare(load_config([*ON_GPUS.split(), mode, *overrides]), to_launch=False)
        found = Forecast.of(job.config, job.plan).to_json()
        print(f"{mode}: {found['step_seconds']:.2f} s a step, {found['peak_bytes'] / 2**30:.0f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="+", help="measured, planned, and overrides")
    parser.add_argument("--workload", choices=WORKLOADS, default="mini")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--layers", type=int, default=22, help="of the planned model")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    if "measured" in options.words:
        print_measured(options.workload, options.pairs, overrides)
    if "planned" in options.words:
        print_planned([f"model.args.num_hidden_layers={options.layers}", *overrides])


if __name__ == "__main__":
    main()
