"""Settles a draft's layout, which makes it ready to launch. Everything that can be refused is refused by then."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from rich.console import Console
from torch import nn

from meshwright.conf.errors import CannotPackError, CompilerError, ConfigError, RunError
from meshwright.conf.schema import Config
from meshwright.conf.unnamed import following_settled
from meshwright.models.family import structure
from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.native import missing_compiler
from meshwright.strategies.passes.exact import summation_of
from meshwright.strategies.passes.inductor import Inductor
from meshwright.strategies.passes.manager import configured_passes
from meshwright.strategies.passes.offload import with_deepspeeds_offload
from meshwright.strategies.plan import Plan
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.job.checks import check_settings
from meshwright.trainer.job.devices import Offer, check_machine, device_for, offer_for
from meshwright.trainer.job.frozen import open_frozen
from meshwright.trainer.job.gpu_passes import with_gpu_passes
from meshwright.trainer.job.job import Draft, Job, draft, outline
from meshwright.trainer.job.objective import as_typed
from meshwright.trainer.job.own_loop import check_driver, for_a_script, loop_draft
from meshwright.trainer.job.phases import announce
from meshwright.trainer.job.stored import with_stored
from meshwright.trainer.planner.default_layout import default_layout
from meshwright.trainer.planner.fitting import does_not_fit, overflow
from meshwright.trainer.planner.hardware import check_cluster, check_host_memory
from meshwright.trainer.planner.micro_batches import least_wasteful_micro_batch
from meshwright.trainer.planner.ranking import Ranking
from meshwright.trainer.planner.savings import Savings
from meshwright.trainer.planner.search import choose


@dataclass(frozen=True)
class PlannedJob(Job):
    ranking: Ranking | None = None  # if the planner chose the layout


def prepare(
    given: Config,
    to_launch: bool = True,
    *,
    console: Console | None = None,
    start: Checkpoint | None = None,
    local_ranks: int | None = None,
) -> PlannedJob:
    """Without `to_launch`, it needs no weights or data, and may be for other devices than this machine has.

    `local_ranks` is this machine's share of a job on several.
    """

    def drafting(config: Config) -> Draft:
        if config.loss.name == "loop":
            return loop_draft(config, start, to_launch)
        return draft(config, console, start) if to_launch else outline(config, console)

    config = given if start is None else with_stored(given, start)
    if to_launch:
        check_driver(config, start)
    if config.loss.name == "loop":
        config = for_a_script(config)
    return planned(config, drafting, to_launch, local_ranks, console, must_train=True)


def planned(
    given: Config,
    drafting: Callable[[Config], Draft],
    to_launch: bool,
    local_ranks: int | None,
    console: Console | None = None,
    must_train: bool = False,
) -> PlannedJob:
    """A model or an engine that cannot keep packed records apart gets one a sample, unless a packing is named."""
    check_cluster(given)
    config = with_deepspeeds_offload(as_typed(given)).replace(device=device_for(given))
    offer = offer_for(config, to_launch, under_torchrun=local_ranks is not None)
    check_settings(config, offer)
    if to_launch:
        check_machine(config, local_ranks or config.parallel.devices or Mesh.of(config.parallel).size)
    config, of_passes = with_gpu_passes(config)
    config = summation_of(configured_passes(config.passes).values()).settle(config)

    def laid_out(config: Config) -> PlannedJob:
        drafted = drafting(config)
        drafted = replace(drafted, config=following_settled(drafted.config))
        if to_launch:
            drafted = replace(drafted, frozen=open_frozen(drafted.config, drafted.tokenizer, drafted.start))
        module = structure(drafted.model)
        if must_train and not any(weight.requires_grad for weight in module.parameters()):
            raise ConfigError("The model has no parameter that trains. Leave at least one unfrozen.")
        announce(console if to_launch else None, "Compiling the plan")
        with compiling():
            job = _compiled(module, drafted, offer, of_passes, must_fit=to_launch)
        if to_launch:
            check_host_memory(job.plan)
        return job

    try:
        job = laid_out(config)
    except CannotPackError:
        if config.data.packing is not None:
            raise
        job = laid_out(config.replace(data={"packing": "none"}))
    if to_launch:
        check_machine(job.config, local_ranks or job.plan.mesh.size)
    return job


def _compiled(module: nn.Module, drafted: Draft, offer: Offer | None, said: list[str], must_fit: bool) -> PlannedJob:
    """`said` is what has been chosen for the job so far."""
    config, ranking = drafted.config, None
    if offer is not None:
        config, plan, fits, of_layout = default_layout(module, drafted, offer)
        said = of_layout + said
    elif config.parallel.searched:
        config, plan, ranking = choose(module, config, least_wasteful_micro_batch(drafted))
        fits = True
    else:
        fitted = Savings(module, config, least_wasteful_micro_batch(drafted), may_add_passes=False).fitted()
        config, plan, fits = fitted.config, fitted.plan, not must_fit or fitted.fits
    if must_fit and not fits:
        raise ConfigError(does_not_fit(module, config, overflow(config, plan)))
    chosen = [f"Chose {'; '.join(said)}."] if said else []
    notices = (*chosen, *drafted.notices, *plan.notices, *_if_unfused(config, plan))
    return PlannedJob(**vars(replace(drafted, config=config, notices=notices)), plan=plan, ranking=ranking)


def _if_unfused(config: Config, plan: Plan) -> list[str]:
    may_fuse = ENGINES[plan.engine].takes_pass(Inductor) and plan.summation.takes_pass(Inductor)
    if plan.device != "cuda" or not may_fuse or Inductor.name in config.passes:
        return []
    remedy = "Add passes=fast to fuse them."
    if missing := missing_compiler(plan.device):
        remedy = f"passes.inductor would fuse them, but {missing.partition('. ')[0]}."
    return [f"This plan runs each small op as a GPU kernel of its own. {remedy}"]


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Graphs are millions of objects that stay alive, so looking for garbage often would take a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 10, 10)
    gc.freeze()  # what the imports have made
    try:
        yield
    except (ConfigError, RunError, OSError):
        raise
    except Exception as error:  # capture and the pass manager have put the user's own faults into words
        raise CompilerError.of("making the plan", error) from error
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
