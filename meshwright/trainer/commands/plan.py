"""`meshwright plan`."""

from rich.console import Console

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.models.family import structure
from meshwright.trainer.planner.fitting import does_not_fit
from meshwright.trainer.planner.forecast import Forecast
from meshwright.trainer.planner.prepare import compiling, prepare
from meshwright.trainer.report.console import print_heading
from meshwright.trainer.report.dashboard.page import write_report
from meshwright.trainer.report.engine import print_engine
from meshwright.trainer.report.plan_tables import print_plan
from meshwright.trainer.report.predictions import print_prediction, print_search, print_verdict
from meshwright.trainer.run.folder import RunFolder


def plan(config: Config, console: Console) -> None:
    job, rank = prepare(config, to_launch=False, console=console), config.plan.rank
    mesh = job.plan.mesh
    if rank is not None and rank >= mesh.size:
        raise ConfigError(f"plan.rank={rank} is not on the mesh {mesh}. Choose a rank from 0 to {mesh.size - 1}.")
    folder = RunFolder.create(config, "plan")
    forecast = Forecast.of(job.config, job.plan, may_launch=rank is None)
    remedy = None
    if forecast.capacity is not None and not forecast.fits and rank is None:
        with compiling():
            remedy = does_not_fit(structure(job.model), job.config, forecast.capacity.needed(forecast.costs.peaks))
    folder.describe(job, forecast, remedy)
    write_report(folder.path)
    if rank is not None:
        order = (f"#   {step}" for step in job.plan.stages[mesh.coordinate(rank).pp].order)
        console.out("\n".join([f"# Rank {rank} ({mesh.coordinate(rank)}) runs each step in this order:", *order]))
        console.out(f"\n{job.plan.source(rank)}")
        return
    print_heading(console, job)
    print_verdict(console, saved := folder.plan())
    print_search(console, saved)
    print_plan(console, job.plan, saved)
    print_prediction(console, saved)
    print_engine(console, saved)
    console.print(f"Saved as {folder.path / 'plan.json'}. Add plan.rank=0 to see that rank's program.", soft_wrap=True)
    console.print(f"Report: {folder.path / 'report.html'}", soft_wrap=True)
