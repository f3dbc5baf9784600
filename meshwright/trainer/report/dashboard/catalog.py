"""Reads run folders for display. They may be half written or vanish at any moment, so nothing here raises."""

import contextlib
import functools
import json
import math
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Json = dict[str, Any]

MOST_POINTS = 2000  # of one curve
STALE_AFTER_S = 60  # a live run touches its status far more often
_TAIL_BYTES = 1 << 13
_FILES = ("metrics.jsonl", "status.json", "plan.json", "comparison.json", "job.json", "config.yaml", "timeline.json")
_NOT_RUNS = {"checkpoints", "wandb", "fetched", "node_modules", "__pycache__"}
_CURVES = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_s", "peak_memory_bytes", "loss_difference")


class Catalog:
    """A run's id is its path under the root. Links that lead out of the root are not followed."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def runs(self) -> dict[str, "Run"]:
        found = {}
        for folder, children, files in os.walk(self.root):
            children[:] = sorted(name for name in children if name not in _NOT_RUNS and not name.startswith("."))
            if not set(files).isdisjoint(_FILES[:5]):
                run = Run(self.root, Path(folder))
                found[run.id] = run
        return found

    def listing(self) -> Json:
        return {"title": self.root.name, "runs": [run.summary() for run in self.runs().values()]}


class Run:
    def __init__(self, root: Path, folder: Path) -> None:
        self.root, self.folder, self.id = root, folder, folder.relative_to(root).as_posix()

    def summary(self) -> Json:
        """Reads only the end of the metrics, so its cost does not grow with the run."""
        status, plan, job = map(self._document, ("status.json", "plan.json", "job.json"))
        stamps = [self._stamp(name) for name in _FILES]
        rows = list(self._rows(tail=True))
        speeds = [row["tokens_per_s"] for row in rows[-20:] if row.get("tokens_per_s") is not None]
        last = {key: value for row in rows for key, value in row.items()}
        return {
            "id": self.id,
            "name": self.root.name if self.id == "." else self.id,
            "version": repr(stamps),
            "command": status.get("command") or job.get("command") or ("train" if rows else "plan"),
            "status": self._state(status, job, bool(rows)),
            "error": job.get("error") or status.get("error"),
            "varied": job.get("varied"),
            "mesh": plan.get("mesh"),
            "steps": status.get("steps"),
            "modified": max(stamp[0] for stamp in stamps) / 1e9,
            "tokens_per_s": statistics.median(speeds) if speeds else None,
            **{key: last.get(key) for key in ("step", "loss", "val_loss", "peak_memory_bytes", "mfu")},
        }

    def detail(self) -> Json:
        rows = list(self._rows())
        return {
            **self.summary(),
            "curves": {key: _curve(rows, key) for key in _CURVES},
            "config": dict(_flatten(self._document("config.yaml"))),
            **{name: self._document(f"{name}.json") or None for name in ("plan", "timeline", "comparison")},
        }

    def _state(self, status: Json, job: Json, has_rows: bool) -> str:
        if status.get("state") == "running":
            alive = time.time() - self._stamp("status.json")[0] / 1e9 < STALE_AFTER_S
            return "running" if alive and job.get("state", "running") == "running" else job.get("state", "died")
        return status.get("state") or job.get("state") or ("finished" if has_rows else "planned")

    def _path(self, name: str) -> Path:
        path = (self.folder / name).resolve()
        if not (path.is_relative_to(self.root) and path.is_file()):
            raise FileNotFoundError(path)
        return path

    def _stamp(self, name: str) -> tuple[int, int]:
        try:
            found = (self.folder / name).lstat()
        except OSError:
            return 0, 0
        return found.st_mtime_ns, found.st_size

    def _document(self, name: str) -> Json:
        try:
            return _parse(self._path(name), self._stamp(name))
        except (OSError, ValueError, RuntimeError, yaml.YAMLError):
            return {}

    def _rows(self, tail: bool = False) -> Iterator[Json]:
        try:
            with self._path("metrics.jsonl").open("rb") as file:
                file.seek(max(0, self._stamp("metrics.jsonl")[1] - _TAIL_BYTES) if tail else 0)
                lines = file.readlines()
        except (OSError, RuntimeError):
            return
        for line in lines:
            with contextlib.suppress(ValueError, AttributeError):  # the first of a tail, or one still being written
                row = {key: _number(value) for key, value in json.loads(line).items()}
                if row.get("step") is not None:
                    yield row


@functools.lru_cache(maxsize=4096)
def _parse(path: Path, stamp: tuple[int, int]) -> Json:
    content: Any = path.read_bytes()
    if path.suffix == ".yaml":
        content = json.dumps(yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), default=str)
    parsed = json.loads(content, parse_constant=lambda _: None)
    return parsed if isinstance(parsed, dict) else {}


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _flatten(config: Json, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)


def _curve(rows: list[Json], key: str) -> Json:
    """A long curve keeps the lowest and highest point of each stretch, so that no spike is lost."""
    points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
    if len(points) > MOST_POINTS:
        size = math.ceil(2 * len(points) / (MOST_POINTS - 2))
        stretches = [points[start : start + size] for start in range(0, len(points), size)]
        extremes = (pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max))
        points = sorted({points[0], *extremes, points[-1]})
    return {"x": [step for step, _ in points], "y": [value for _, value in points]}
