"""Refuses a model whose eager meaning no fixed graph can keep, and names its line."""

import contextlib
import functools
import linecache
import logging
import sys
from collections.abc import Iterator
from types import FrameType

from torch import fx

from meshwright.conf.errors import CompilerError, ConfigError
from meshwright.conf.faults import is_users, place, user_fault

ON_VALUES = "what it does depends on a tensor's values. Use torch.where or a mask in place of a branch or a selection"
_REFUSAL = "The model cannot be captured"
_is_users = functools.cache(is_users)


class NotCapturedError(Exception):
    """Raised beneath the model's own frames, which give the line. Its text is the cause."""


@contextlib.contextmanager
def refusing_failures() -> Iterator[None]:
    """Torch also logs a failed op, which would bury the message."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    except (ConfigError, CompilerError):
        raise
    except Exception as error:  # the model's code may raise anything
        cause = str(error) if isinstance(error, NotCapturedError) else None
        raise ConfigError(f"{_REFUSAL}: {user_fault(error, cause)}") from error
    finally:
        logging.disable(before)


def users_line(outermost: FrameType) -> tuple[str, int] | None:
    """The innermost running line outside torch and Meshwright, among the calls that `outermost` made."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        if _is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def where(node: fx.Node | None) -> str:
    """The start of a sentence about the line that made a node, if that is known."""
    line = None if node is None else node.meta.get("line")
    return f"at {place(line[0], line[1], linecache.getline(*line))}, " if line else ""


def refusal(node: fx.Node | None, cause: str) -> ConfigError:
    return ConfigError(f"{_REFUSAL}: {where(node)}{cause}.")
