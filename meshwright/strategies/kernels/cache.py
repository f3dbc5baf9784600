"""Native kernels on disk, each built once for all ranks and runs."""

import hashlib
import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def compiler() -> str:
    return os.environ.get("CXX", "g++")


def has_compiler() -> bool:
    return shutil.which(compiler()) is not None


def cached_build(identity: object, build: Callable[[Path], None]) -> Path:
    """The file that `build` writes, which appears whole or not at all. Equal identities share it."""
    name = hashlib.sha256(repr((identity, platform.machine())).encode()).hexdigest()[:32]
    path = platformdirs.user_cache_path("meshwright") / "kernels" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            build(unfinished := path.with_suffix(".part"))
            unfinished.replace(path)
    return path
