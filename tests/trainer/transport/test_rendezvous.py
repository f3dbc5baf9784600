"""The threads transport turns what would hang under NCCL into an error."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import layout

from meshwright.conf.errors import RunError
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.schedule.order import DeadlockError, Exchange
from meshwright.testing import small_job
from meshwright.trainer.comparison.judge import run_plan
from meshwright.trainer.transport.threads import Rendezvous, ThreadTransport


def errors_of(mesh, *programs):
    rendezvous = Rendezvous(mesh.size, at_once=mesh.size)

    def run(rank):
        try:
            with rendezvous.taking_part():
                programs[rank](ThreadTransport(rendezvous, mesh, rank))
        except DeadlockError as error:
            rendezvous.abort()
            return str(error)

    with ThreadPoolExecutor(mesh.size) as pool:
        futures = [pool.submit(run, rank) for rank in range(mesh.size)]
    return " ".join(future.result() or "" for future in futures if future.exception() is None)


def test_two_sends_that_come_before_their_receives_block():
    def program(transport):
        transport.exchange("pp:0,1", [torch.ones(1)], [])
        transport.exchange("pp:0,1", [], [torch.empty(1)])

    assert "in group pp:0,1" in errors_of(Mesh(pp=2), program, program)


def test_collectives_in_opposite_orders_block():
    def in_order(*groups):
        return lambda transport: [transport.all_reduce(torch.ones(1), group) for group in groups]

    assert "wait in" in errors_of(Mesh(dp=2), in_order("dp", "world"), in_order("world", "dp"))
    assert errors_of(Mesh(dp=2), in_order("dp", "world"), in_order("dp", "world")).strip() == ""


def test_a_rank_that_never_comes_is_noticed():
    assert "wait in dp" in errors_of(
        Mesh(dp=2), lambda transport: transport.all_reduce(torch.ones(1), "dp"), lambda _: None
    )


def test_a_plan_with_a_dropped_transfer_fails_and_does_not_hang():
    job = small_job(*layout(pp=2))
    first, last = job.plan.stages
    order = list(first.order)
    order.remove(next(step for step in order if isinstance(step, Exchange)))
    plan = dataclasses.replace(job.plan, stages=(dataclasses.replace(first, order=tuple(order)), last))
    with pytest.raises(RunError, match="DeadlockError"):
        run_plan(dataclasses.replace(job, plan=plan))
