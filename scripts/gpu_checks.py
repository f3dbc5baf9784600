#!/usr/bin/env python3
"""Runs the GPU checks on one GPU. The checkout need not be installed.

    python scripts/gpu_checks.py                 # as many as fit in nine minutes
    python scripts/gpu_checks.py --resume        # those that have no result yet
    python scripts/gpu_checks.py llama: resume:  # those whose names contain one of these words
    python scripts/gpu_checks.py --rehearse      # on a CPU and with tiny models, to try the script itself

The exit status is 0 if all passed, 1 if one failed, and 3 if time ran out first.
"""

import argparse
import importlib.metadata
import json
import os
import sys
import time
from pathlib import Path

CHECKOUT = str(Path(__file__).resolve().parents[1])
sys.path.insert(0, CHECKOUT)

import torch  # noqa: E402
from gpu_check_list import all_checks  # noqa: E402
from isolated_checks import run_checks  # noqa: E402

from meshwright.trainer.launch.host import core_count  # noqa: E402


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="run only the checks whose names contain one of these")
    add("--rehearse", action="store_true", help="run on a CPU")
    add("--list", action="store_true", help="print the checks' names, and run none")
    add("--results", type=Path, default=Path("gpu_checks.jsonl"), metavar="FILE", help="default: %(default)s")
    add("--resume", action="store_true", help="keep the results in that file, and skip those checks")
    add("--minutes", type=float, help="stop after this long (default: 9, and no limit for a rehearsal)")
    add("--jobs", type=int, default=min(6, core_count() // 2), help="how many untimed checks run at once")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an override for the jobs of speed:")
    return parser


def environment(rehearse: bool) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    return {"device": "cpu" if rehearse else torch.cuda.get_device_name(), **versions}


def earlier_results(path: Path, device: str) -> dict[str, bool]:
    """Whether each check passed on this device. A rehearsal's results do not count for a GPU."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {row["check"]: row["passed"] for row in rows if row["device"] == device}


def main() -> int:
    started, commands = time.monotonic(), parser()
    arguments = commands.parse_args()
    checks = all_checks(arguments.rehearse, arguments.set)
    for word in arguments.words:
        if not any(word in check.name for check in checks):
            commands.error(f"no check has '{word}' in its name. --list prints the names.")
    checks = [check for check in checks if any(word in check.name for word in arguments.words or [""])]
    if arguments.list:
        print(*(check.name for check in checks), sep="\n")
        return 0
    if not arguments.rehearse and not torch.cuda.is_available():
        commands.error("torch finds no GPU here. Install a CUDA build of torch, or add --rehearse.")
    try:
        about = environment(arguments.rehearse)
        passed = earlier_results(arguments.results, about["device"]) if arguments.resume else {}
        file = arguments.results.open("a" if arguments.resume else "w")
    except importlib.metadata.PackageNotFoundError as error:
        commands.error(f"the checks need {error.name}. Run: pip install {error.name}")
    except (OSError, ValueError, KeyError) as error:
        commands.error(f"--results {arguments.results} cannot be used: {error!r}")
    print(", ".join(f"{name} {value}" for name, value in about.items()), flush=True)
    # A fork server does not inherit sys.path.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [CHECKOUT, os.environ.get("PYTHONPATH")]))
    minutes = arguments.minutes or (float("inf") if arguments.rehearse else 9)
    remaining = [check for check in checks if check.name not in passed]
    with file:
        for result in run_checks(remaining, max(1, arguments.jobs), deadline=started + 60 * minutes):
            passed[result.check] = result.passed
            print(json.dumps(result._asdict() | about), file=file, flush=True)
            outcome = "ok" if result.passed else "FAILED"
            print(f"{outcome:6} {result.seconds:4.0f} s  {result.check}: {result.report}", flush=True)
    outcomes = [passed.get(check.name) for check in checks]
    print(f"{outcomes.count(True)} of {len(checks)} checks passed in {time.monotonic() - started:.0f} s.")
    for check, outcome in zip(checks, outcomes, strict=True):
        if not outcome:
            print(f"{'Not run' if outcome is None else 'Failed'}: {check.name}")
    print(f"The results are in {arguments.results}.{' Go on with --resume.' if None in outcomes else ''}")
    return 1 if False in outcomes else 3 if None in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
