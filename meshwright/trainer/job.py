"""Turns a config into a job that is ready to launch. Everything that can be refused is refused here."""

import contextlib
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn

from meshwright.conf.errors import CompilerError, ConfigError, RunError
from meshwright.conf.schema import Config
from meshwright.models.source import ModelSource
from meshwright.strategies.compiler import compile_model
from meshwright.strategies.plan import Plan
from meshwright.trainer.checkpoints.agreement import check_agreement
from meshwright.trainer.checkpoints.manifest import Checkpoint, DataIdentity
from meshwright.trainer.data.corpus import load_corpus
from meshwright.trainer.data.dataset import Batches, Dataset
from meshwright.trainer.data.tokenizers import Tokenizer
from meshwright.trainer.model_setup import depth_and_width, open_model, settle_kind
from meshwright.trainer.notices import notices
from meshwright.trainer.planner.fitting import does_not_fit, overflow
from meshwright.trainer.planner.hardware import check_cluster
from meshwright.trainer.planner.search import Ranking, choose

MAX_LOCAL_RANKS = 64
_ACTIVATION_BUDGET = {"cpu": 2**30, "cuda": 8 * 2**30}  # bytes a rank, when choosing a micro-batch size


@dataclass(frozen=True)
class Job:
    """`config` has every automatic value settled."""

    config: Config
    model: ModelSource
    data: Batches
    plan: Plan
    tokenizer: Tokenizer | None = None
    data_identity: DataIdentity | None = None
    start: Checkpoint | None = None  # replaces the model's initial weights
    staging: Path | None = None  # where ranks write checkpoints; without it they neither save nor stop early
    ranking: Ranking | None = None  # if the planner chose the layout
    notices: tuple[str, ...] = ()
    inspected: bool = False  # ranks send their gradients and state after every step, and a NaN is not an error

    @property
    def first_step(self) -> int:
        return 1 if self.start is None else self.start.step + 1

    def recompiled(self, **changes: Any) -> "Job":
        """The same model and data, under other settings of the compiler."""
        config = self.config.replace(**changes)
        return replace(self, config=config, plan=compile_model(self.model.skeleton(), config))


def prepare(
    config: Config,
    to_launch: bool = True,
    *,
    console: Console | None = None,
    start: Checkpoint | None = None,
    local_ranks: int | None = None,
) -> Job:
    """Without `to_launch`, the plan may be for more ranks, or other devices, than this machine has.

    `console` shows the progress of tokenising. `local_ranks` is this machine's share of a job on several.
    """
    given, parallel, searching = config, config.parallel, bool(config.parallel.searched)
    _check_batch(config)
    _check_profile(config)
    _check_devices(config)
    check_cluster(config)
    config = config.replace(device=_device(config, local_ranks or parallel.devices or parallel.ranks))
    if to_launch:
        _check_machine(config, local_ranks or parallel.devices or parallel.ranks)
    config = settle_kind(config, start)
    corpus = load_corpus(config, console, _saved_tokenizer(config, start))
    config, model = open_model(config, corpus, fresh=start is None)
    dataset = Dataset.split(corpus, config)
    identity = DataIdentity(
        digest=corpus.training.digest, tokens=len(corpus.training), samples=dataset.training.samples
    )
    if start is not None:
        check_agreement(start, config, identity)
    module, ranking = model.skeleton(), None
    with compiling():
        if searching:
            config, plan, ranking = choose(module, config)
        else:
            config, plan = _compile_to_fit(module, config)
        if to_launch and not searching and (needed := overflow(config, plan)):
            raise ConfigError(does_not_fit(module, config, needed))
    if to_launch:
        _check_machine(config, local_ranks or plan.mesh.size)
    said = tuple(notices(given, config, plan))
    return Job(config, model, dataset, plan, corpus.tokenizer, identity, start, ranking=ranking, notices=said)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Graphs are millions of objects that stay alive, so looking for garbage often would take a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 10, 10)
    try:
        yield
    except (ConfigError, RunError, OSError):
        raise
    except Exception as error:  # capture and the pass manager have put the user's own faults into words
        raise CompilerError.of("making the plan", error) from error
    finally:
        gc.set_threshold(*thresholds)


def _compile_to_fit(module: nn.Module, config: Config) -> tuple[Config, Plan]:
    """An unset micro-batch size falls to 1 if its first guess does not fit."""
    given = config.parallel.micro_batch_size
    size = given or _micro_batch_size(module, config)
    config = config.replace(parallel={"micro_batch_size": size})
    plan = compile_model(module, config)
    if given is None and size > 1 and overflow(config, plan):
        config = config.replace(parallel={"micro_batch_size": 1})
        plan = compile_model(module, config)
    return config, plan


def _saved_tokenizer(config: Config, start: Checkpoint | None) -> Tokenizer | None:
    """A resumed run does not need the folder or the hub that its tokenizer came from."""
    if start is None or (config.data.tokenizer or config.model.pretrained) in (None, "bytes", "chars"):
        return None
    saved = start.manifest.settings["data.tokenizer"], start.manifest.model.pretrained
    return start.tokenizer() if saved == (config.data.tokenizer, config.model.pretrained) else None


def _check_devices(config: Config) -> None:
    parallel = config.parallel
    is_open = parallel.searched & {"dp", "mp", "pp"}
    if parallel.devices is not None and (
        parallel.devices % parallel.ranks if is_open else parallel.devices != parallel.ranks
    ):
        raise ConfigError(
            f"parallel.devices={parallel.devices} is not {'a multiple of ' if is_open else ''}dp x mp x pp = "
            f"{parallel.ranks}. Change one of them{'' if is_open else ', or add parallel=auto'}."
        )


def _check_batch(config: Config) -> None:
    batch, dp, micro = config.train.global_batch_size, config.parallel.dp, config.parallel.micro_batch_size
    if batch % (unit := dp * (micro or 1)):
        parts = f"parallel.dp={dp}" + (f" x parallel.micro_batch_size={micro}" if micro else "")
        raise ConfigError(
            f"train.global_batch_size={batch} does not divide by {parts}. "
            f"Use a multiple of {unit}, such as {-(-batch // unit) * unit}."
        )


def _check_profile(config: Config) -> None:
    if (steps := config.profile.steps) is not None and not steps[0] <= steps[1] <= config.train.steps:
        raise ConfigError(
            f"profile.steps={list(steps)} is not a range within train.steps={config.train.steps}. "
            "Give the first and the last step to trace."
        )


def _check_machine(config: Config, ranks: int) -> None:
    parallel = config.parallel
    layout = (
        f"parallel.dp={parallel.dp} x parallel.mp={parallel.mp} x parallel.pp={parallel.pp} puts {ranks} ranks here"
    )
    if parallel.searched:
        layout = f"parallel.devices={ranks} puts {ranks} ranks here"
    if not config.cluster.is_local and not torch.cuda.device_count():
        raise ConfigError(
            f"cluster={config.cluster.name} describes GPUs, but torch finds none here. `meshwright plan` needs none."
        )
    if ranks > MAX_LOCAL_RANKS:
        raise ConfigError(f"{layout}, and one machine runs at most {MAX_LOCAL_RANKS}. Lower a degree, or use torchrun.")
    gpus = torch.cuda.device_count()
    if config.device == "cuda" and not gpus:
        raise ConfigError("device=cuda, but torch finds no GPU here. Set device=cpu, or install a CUDA build of torch.")
    if config.device == "cuda" and config.launcher == "processes" and ranks > gpus:
        raise ConfigError(
            f"{layout}, but device=cuda has {gpus} GPUs. Lower a degree, or share them with launcher=threads."
        )


def _device(config: Config, local_ranks: int) -> str:
    if config.device != "auto":
        return config.device
    if not config.cluster.is_local:
        return "cuda"
    needed = 1 if config.launcher == "threads" else local_ranks
    return "cuda" if torch.cuda.device_count() >= needed else "cpu"


def _micro_batch_size(module: nn.Module, config: Config) -> int:
    """The largest whose activations fit the budget, and that leaves a pipeline two micro-batches a stage."""
    model, parallel = config.model, config.parallel
    assert config.data.seq_len is not None and model.vocab_size is not None
    per_rank = config.train.global_batch_size // parallel.dp
    # A layer saves about 16 widths a token, 4 of them whole on every mp rank. The first stage holds pp micro-batches
    # of 1/pp of the layers, so pp cancels.
    floats = math.prod(depth_and_width(module)) * (4 + 12 / parallel.mp) + model.vocab_size / parallel.mp
    most = _ACTIVATION_BUDGET[config.device] / (4 * floats * config.data.seq_len)
    if parallel.pp > 1:
        most = min(most, per_rank / (2 * parallel.pp))
    return max(size for size in range(1, max(1, min(per_rank, int(most))) + 1) if per_rank % size == 0)
