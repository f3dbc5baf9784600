"""Tells the dashboard how a run is doing, and leaves its report."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from meshwright.conf.schema import Config
from meshwright.trainer.report.dashboard.page import write_report
from meshwright.trainer.report.tracking import Tracker
from meshwright.trainer.run.folder import RunFolder

_HEARTBEAT_S = 5


@dataclass
class Status:
    """Set `state` to say how the run ended, if not as `finished`."""

    tracker: Tracker
    state: str = "finished"


@contextlib.contextmanager
def reporting(config: Config, folder: RunFolder, command: str) -> Iterator[Status]:
    """While this is open, status.json is kept fresh, so a stale one means that the run died."""
    status, ended = Status(Tracker(config, folder.path, command)), threading.Event()
    error = None

    def beat() -> None:
        while not ended.wait(_HEARTBEAT_S):
            with contextlib.suppress(OSError):
                (folder.path / "status.json").touch()

    about = {"format": 1, "command": command, "steps": config.train.steps}
    folder.write_json("status.json", about | {"state": "running"})
    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield status
    except BaseException as caught:
        status.state, error = "interrupted" if isinstance(caught, KeyboardInterrupt) else "failed", str(caught) or None
        raise
    finally:
        ended.set()
        with contextlib.suppress(OSError):  # a full disk must not hide the run's own error
            folder.write_json("status.json", about | {"state": status.state, "error": error})
            write_report(folder.path)
        status.tracker.finish(failed=status.state in ("failed", "mismatch", "undecided"))
