"""The settings of torch that decide how a rank's kernels round. They belong to the whole process."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.utils.deterministic

from meshwright.conf.schema import RunConfig

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_REPEATABLE_WORKSPACES = (":4096:8", ":16:8")  # the two under which cuBLAS promises the same bits


def describe_numerics(run: RunConfig) -> str:
    """The ranks of a job must agree on this."""
    return f"run.tf32={run.tf32} run.deterministic={run.deterministic}".lower()


@contextlib.contextmanager
def numerics(run: RunConfig) -> Iterator[None]:
    """Enter before any product runs on a GPU, as torch reads cuBLAS's setting once. Leaving restores the caller's."""
    with contextlib.ExitStack() as restore:

        def assign(owner: object, name: str, value: bool) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        assign(torch.backends.cuda.matmul, "allow_tf32", run.tf32)
        if run.deterministic:
            if (workspace := os.environ.get(_WORKSPACE)) not in _REPEATABLE_WORKSPACES:
                restore.callback(_set_workspace, workspace)
                _set_workspace(_REPEATABLE_WORKSPACES[0])
            restore.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
            assign(torch.utils.deterministic, "fill_uninitialized_memory", False)  # a kernel for every allocation
            assign(torch.backends.cudnn, "benchmark", False)  # it picks convolutions by timing them
        yield


def _set_workspace(value: str | None) -> None:
    if value is None:
        os.environ.pop(_WORKSPACE, None)
    else:
        os.environ[_WORKSPACE] = value
