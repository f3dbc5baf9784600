"""Shows the dashboard that whoever writes a file is alive."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_HEARTBEAT_S = 5


@contextlib.contextmanager
def kept_fresh(path: Path) -> Iterator[None]:
    """So a stale file that says `running` means that its writer died."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_HEARTBEAT_S):
            with contextlib.suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
