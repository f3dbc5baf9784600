"""One process that drives every rank, a thread each. Ranks share the devices when there are too few."""

import functools
import itertools
import queue
import threading
from collections.abc import Generator
from typing import Any

import torch

from meshwright.strategies.native import regions_of
from meshwright.trainer.launch.asking import Mailbox, opened
from meshwright.trainer.launch.failures import BEAT_S, Failure, Watchdog
from meshwright.trainer.launch.host import core_count, keep_freed_memory, threads_per_rank, using_threads
from meshwright.trainer.launch.numerics import numerics
from meshwright.trainer.runtime.assignment import Assignment, LauncherLink
from meshwright.trainer.runtime.events import Asked, Event
from meshwright.trainer.runtime.loop import run_rank
from meshwright.trainer.transport.threads import AbortedError, Rendezvous, ThreadTransport


def run_threads(work: Assignment, stop: threading.Event) -> Generator[Event, None, None]:
    """The ranks' settings of torch are the whole process's, until the run ends."""
    ranks = work.plan.mesh.size
    with numerics(work.run), using_threads(threads_per_rank(ranks)), work.plan.summation.on_rank():
        plans = filter(None, (work.plan, work.plan.frozen))
        for plan, rank in itertools.product(plans, range(ranks)):  # here, as tracing is not thread-safe
            for region in regions_of(plan.variant(rank).kernels):
                region.load(_device(work, rank), torch.get_num_threads())
        keep_freed_memory()
        yield from _run_ranks(work, stop)


def _run_ranks(work: Assignment, stop: threading.Event) -> Generator[Event, None, None]:
    mesh = work.plan.mesh
    rendezvous = Rendezvous(mesh.size, at_once=mesh.size if work.plan.device == "cuda" else core_count())
    stopping = threading.Event()
    messages: queue.SimpleQueue[Event | Failure | int] = queue.SimpleQueue()  # a number is a rank that has finished
    unread_slots = threading.Semaphore(4 * mesh.size)  # ranks must not run far ahead of a reader of fetched tensors

    def emit(event: Event) -> None:
        while not (stopping.is_set() or unread_slots.acquire(timeout=0.1)):
            pass
        if stopping.is_set():
            raise AbortedError
        messages.put(event)

    def ask(mailbox: Mailbox, question: Any) -> Any:
        with rendezvous.standing_aside():
            return mailbox.ask(question)

    mailboxes = [Mailbox(rank, emit) for rank in range(mesh.size)]
    links = [LauncherLink(emit, stop, functools.partial(ask, mailbox)) for mailbox in mailboxes]

    def rank_main(rank: int) -> None:
        try:
            if (device := _device(work, rank)).type == "cuda":
                torch.cuda.set_device(device)
            with rendezvous.taking_part():
                run_rank(work, ThreadTransport(rendezvous, mesh, rank, links[rank].heartbeat), device, links[rank])
            messages.put(rank)
        except Exception as error:
            messages.put(Failure.of(work.plan, rank, error))

    threads = [
        threading.Thread(target=rank_main, args=(rank,), name=f"rank {rank}", daemon=True) for rank in range(mesh.size)
    ]
    running, watchdog, stuck = set(range(mesh.size)), Watchdog(mesh, work.run.timeout), None
    try:
        for thread in threads:
            thread.start()
        while running:
            watchdog.hear(rank for rank in running if links[rank].heartbeat.beats())
            try:
                message = messages.get(timeout=BEAT_S)
            except queue.Empty:
                if stuck := watchdog.stuck(running):
                    raise stuck.error() from None
                continue
            if isinstance(message, Failure):
                raise message.error()
            if isinstance(message, int):
                running.remove(message)
            else:
                yield opened(message) if isinstance(message, Asked) else message
                watchdog.resume()
                unread_slots.release()
    finally:
        stopping.set()
        rendezvous.abort()
        for mailbox in mailboxes:
            mailbox.close()
        for thread in threads:
            thread.join(BEAT_S if stuck else work.run.timeout)  # a thread cannot be killed


def _device(work: Assignment, rank: int) -> torch.device:
    return torch.device("cuda", rank % torch.cuda.device_count()) if work.plan.device == "cuda" else torch.device("cpu")
