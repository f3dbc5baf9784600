"""Measures what a user waits for: compiling a deep model, and the time until the chat example's first step.

python scripts/startup.py compile start --data CHATS
PYTHONPATH=ANOTHER_SOURCE_TREE python scripts/startup.py compile start --data CHATS

`compile` gives CPU seconds: of a repeated call, and of a process's first, which also imports. `start` gives seconds by
the clock, which need a quiet machine, and the CPU seconds of the launcher's main thread and of a rank.
"""

import argparse
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MARK = "MESHWRIGHT_FIRST_STEP"  # a file, which the ranks of a timed run make in place of their first step
LAYOUTS = {
    "default layout": "",
    "dp=2 mp=8 pp=4": "cluster=h100 parallel.dp=2 parallel.mp=8 parallel.pp=4 "
    "passes=fast passes.amp.dtype=bf16 passes.sharding.stage=1",
}
CHAT = "experiment=chat_lora parallel.dp=2"
SMALLEST_RUN = "model.n_layer=1 model.n_embd=32 data.seq_len=8 data.val_fraction=0 train.steps=1 wandb.mode=disabled"


def call_seconds(overrides: list[str]) -> float:
    import meshwright

    started = time.process_time()
    meshwright.compile_plan(*overrides)
    return time.process_time() - started


def first_call_seconds(overrides: list[str]) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        return fresh.apply(call_seconds, [overrides])


def print_compile_times(smallest: bool, repeats: int) -> None:
    model, depths = ("llama_tiny", (1, 2)) if smallest else ("llama3_70b", (8, 80))
    for name, layout in list(LAYOUTS.items())[: 1 if smallest else None]:
        jobs = [[f"model={model}", f"model.args.num_hidden_layers={depth}", *layout.split()] for depth in depths]
        call_seconds(jobs[0])  # for the imports
        for which, seconds in (("repeated call", call_seconds), ("first call", first_call_seconds)):
            short, deep = (statistics.median(seconds(job) for _ in range(repeats)) for job in jobs)
            figures = f"{depths[0]} layers {short:.2f} s, {depths[1]} layers {deep:.2f} s, ratio {deep / short:.1f}"
            print(f"compile, {name}, {which}: {figures}")


def start_seconds(overrides: list[str]) -> tuple[float, float]:
    """From the command's start until the first rank starts its first step, by the clock and in CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        mark = Path(folder, "mark")
        command = [sys.executable, __file__, "train", *overrides, f"run.dir={folder}/run"]
        started = time.time()
        ended = subprocess.run(command, env=os.environ | {MARK: str(mark)}, capture_output=True, text=True)
        if not mark.exists():
            sys.exit(f"The run did not reach its first step:\n{ended.stderr}")
        reached, cpu = map(float, mark.read_text().split()[:2])
        return reached - started, cpu


def print_start_time(data: str | None, repeats: int) -> None:
    """Without `data`, of a tiny job."""
    overrides = [*CHAT.split(), f"data.path={data}"] if data else SMALLEST_RUN.split()
    if data:
        start_seconds(overrides)  # warms the caches
    times, cpu = zip(*(start_seconds(overrides) for _ in range(repeats)), strict=True)
    print(
        f"first step after {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f}), "
        f"and {statistics.median(cpu):.1f} CPU seconds"
    )


def mark_and_end(*_) -> None:
    launcher = psutil.Process(multiprocessing.parent_process().pid).threads()[0]
    with Path(os.environ[MARK]).open("a") as file:
        print(time.time(), launcher.user_time + launcher.system_time + time.process_time(), file=file)
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="+", choices=("compile", "start"))
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--data", metavar="CHATS", help="the chats to tune on, for `start`")
    size.add_argument("--smallest", action="store_true", help="tiny models, to try the script")
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many")
    arguments = parser.parse_args()
    if "start" in arguments.figures and not (arguments.data or arguments.smallest):
        parser.error("start needs --data or --smallest")
    if "compile" in arguments.figures:
        print_compile_times(arguments.smallest, arguments.repeats)
    if "start" in arguments.figures:
        print_start_time(arguments.data, arguments.repeats)


if __name__ == "__mp_main__" and MARK in os.environ:  # a rank of a timed run, which imports its launcher's script
    from meshwright.trainer.engines.torch.executor import Executor

    Executor.train_step = mark_and_end
elif __name__ == "__main__" and MARK in os.environ:
    runpy.run_module("meshwright", run_name="__main__")
elif __name__ == "__main__":
    main()
