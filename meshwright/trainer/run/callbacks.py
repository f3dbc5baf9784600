"""The user's objects that hear how a run goes. They live in the launcher, so they never slow a rank."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from meshwright.conf.errors import ConfigError, RunError
from meshwright.conf.targets import import_target
from meshwright.trainer.runtime.events import Row

_HOOKS = ("on_step", "on_validation", "on_save")


class Callbacks:
    """One that returns True stops the run. So does one that fails, and the run is saved before that is raised."""

    def __init__(self, settings: Mapping[str, Mapping[str, Any]]) -> None:
        self._objects = {name: _build(f"callbacks.{name}", dict(own)) for name, own in settings.items()}
        self.stop: Callable[[], None] = lambda: None  # asks the ranks to
        self.stopped_by: str | None = None
        self.failure: RunError | None = None

    def hear_row(self, row: Row) -> None:
        self._call("on_step", dict(row))
        if "val_loss" in row:
            self._call("on_validation", dict(row))

    def hear_save(self, step: int, path: Path) -> None:
        self._call("on_save", step, path)

    def _call(self, hook: str, *arguments: object) -> None:
        for name, callback in self._objects.items():
            try:
                stops = hasattr(callback, hook) and getattr(callback, hook)(*arguments) is True
            except Exception as error:
                stops = True
                self.failure = self.failure or RunError(f"callbacks.{name} failed in {hook}: {error!r}.")
            if stops:
                self.stopped_by = self.stopped_by or f"callbacks.{name}"
                self.stop()


def _build(key: str, arguments: dict[str, Any]) -> object:
    if "_target_" not in arguments:
        raise ConfigError(f"{key} has no _target_. Add {key}._target_=MODULE.CLASS.")
    make = import_target(key, arguments.pop("_target_"))
    try:
        callback = make(**arguments)
    except Exception as error:
        raise ConfigError(f"{key} cannot be built: {error!r}.") from error
    if not any(hasattr(callback, hook) for hook in _HOOKS):
        raise ConfigError(f"{key} would hear nothing. Give it one of the methods {', '.join(_HOOKS)}.")
    return callback
