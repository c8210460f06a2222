"""One forked process a rank, with torchrun's environment."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.report.findings import Finding, Report
from shapespec.run.events import Collective
from shapespec.run.isolation.file_hooks import overlay_of
from shapespec.run.ranks.exchange import ENDED, Mailbox
from shapespec.run.session import GPUS_PER_NODE, Session

_MAX_PROCESSES = 64  # at once, with those that wait for another rank
_POLL_SECONDS = 0.05


@dataclass
class Outcome:
    rank: int
    report: Report
    collectives: list[Collective] = field(default_factory=list)
    steps: int = 0
    stopped: bool = False  # by us, at the budget
    ended_early: bool = False  # by an error, or by something that we can't follow
    guessed: bool = False  # what another rank sent, so it may have gone another way
    file_changes: Any = None


def run_ranks(
    run: Callable[[Session], Report], new_session: Callable[[int], Session], ranks: Sequence[int]
) -> list[Outcome]:
    if "fork" not in multiprocessing.get_all_start_methods():
        raise UsageError("running several ranks needs fork(), which this system lacks")
    waiting, outcomes = list(ranks), list[Outcome]()
    running: dict[Any, tuple[int, Any, Connection]] = {}
    with tempfile.TemporaryDirectory(prefix="shapespec-") as folder:

        def in_child(rank: int, results: Connection) -> None:
            session = new_session(rank)
            session.mailbox, session.scratch = (
                Mailbox(folder, ranks, rank),
                os.path.join(folder, "files"),
            )
            _become_rank(session, quiet=rank != ranks[0])
            results.send(_outcome_of(run, session, [done.file_changes for done in outcomes]))

        try:
            while waiting or running:
                boxes = [Mailbox(folder, ranks, rank) for rank, _, _ in running.values()]
                blocked = [(box, note) for box in boxes if (note := box.awaited())]
                if waiting and len(running) < min(_cores() + len(blocked), _MAX_PROCESSES):
                    process, receiver = _start(in_child, waiting[0])
                    running[receiver] = waiting.pop(0), process, receiver
                    continue
                # A second look, as a rank may have posted and then blocked during the first.
                if len(blocked) == len(running) and all(box.awaited() == n for box, n in blocked):
                    for box, note in blocked:
                        box.give_up_on(*note)
                for ready in wait(list(running), timeout=_POLL_SECONDS) or _dead(running):
                    rank, process, receiver = running.pop(ready)
                    outcomes.append(_collect(rank, process, receiver))
                    Mailbox(folder, ranks, rank).post(ENDED)
        finally:
            for _, process, _ in running.values():
                process.kill()
                process.join()
    return sorted(outcomes, key=lambda outcome: outcome.rank)


def _cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return len(usable) or os.cpu_count() or 1


def _start(target: Callable[[int, Connection], None], rank: int) -> tuple[Any, Connection]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=target, args=(rank, sender))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork.*")  # about threads that a rank never uses
        process.start()
    sender.close()
    return process, receiver


def _dead(running: dict[Any, tuple[int, Any, Connection]]) -> list[Any]:
    """Ranks that died while a worker of theirs keeps the pipe open."""
    return [key for key, (_, process, _) in running.items() if not process.is_alive()]


def _collect(rank: int, process: Any, receiver: Connection) -> Outcome:
    try:
        result = receiver.recv() if receiver.poll() else None
    except EOFError:
        result = None
    receiver.close()
    process.join(timeout=0 if result is not None else 5)
    status = process.exitcode
    process.kill()  # it has reported, and may only be waiting for threads that the script left
    process.join()
    if isinstance(result, ShapeSpecError):
        raise result
    if isinstance(result, Outcome):
        return result
    lost = Finding("warning", "unsupported", f"a rank's process ended with {status} and no report")
    return Outcome(rank, Report([lost]), ended_early=True)


def _become_rank(session: Session, *, quiet: bool) -> None:
    gc.freeze()  # or each collection would copy every page that it shares with the parent
    per_node = min(session.world_size, GPUS_PER_NODE)
    environment = {
        "RANK": session.rank,
        "WORLD_SIZE": session.world_size,
        "LOCAL_RANK": session.rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": session.rank // per_node,
        "GROUP_WORLD_SIZE": -(-session.world_size // per_node),
        "ROLE_RANK": session.rank,
        "ROLE_WORLD_SIZE": session.world_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "shapespec",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({name: str(value) for name, value in environment.items()})
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # OpenMP's pool does not survive a fork
    if quiet:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  # open until the exit
        for descriptor in (1, 2):  # log handlers hold on to the old streams
            os.dup2(sys.stdout.fileno(), descriptor)


def _outcome_of(
    run: Callable[[Session], Report], session: Session, earlier_changes: list[Any]
) -> Outcome | ShapeSpecError:
    overlay = overlay_of(session)
    for changes in filter(None, earlier_changes):
        overlay.adopt((changes[0], set()))  # the files that they made are this run's own too
    try:
        report = run(session)
    except ShapeSpecError as error:
        return error
    finally:
        sys.stdout.flush()
    ending = (
        session.budget.steps,
        session.stopped is not None,
        session.raised,
        session.guessed_objects,
    )
    return Outcome(session.rank, report, session.collectives, *ending, overlay.changes())
