"""The job as it would be with nothing skipped: its counters, its steps and its rates."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import suppress

from shapespec import integrations
from shapespec.run.kernel.learning import RateFormula
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.records import Records
from shapespec.run.skipping.jumps import Jumps, followed_frames
from shapespec.run.skipping.restart import Remembered
from shapespec.run.skipping.state import Path

Counters = dict[Path, int]

_SCHEDULES_OWN = ("last_epoch", "_step_count")


def counters(session: Session) -> Counters:
    """The integers that the running loops lead to, in Python or in an exact array."""
    with suppress(Exception):  # the job's objects may be anything
        slots = session.extension(Jumps).state.slots(followed_frames(), [])
        numbers = ((path, slot.number) for path, slot in slots.items() if slot.kind == "number")
        return {path: number for path, number in numbers if type(number) is int}
    return {}


def true_step(session: Session, position: int) -> int:
    """The job's own number for a step, with those that shortened epochs have left out."""
    jumps = session.extension(Jumps)
    cuts = () if jumps.has_no_loop else jumps.cuts
    return position + sum(count for after, count in cuts if after < position)


def has_short_epochs(session: Session) -> bool:
    """Whether steps were left out that no jump has made up for."""
    is_cut = any(cut.record.trained for cut in session.extension(Records).cuts)
    return bool(session.extension(Jumps).left_out or (is_cut and not session.budget.gaps))


def rates_by(session: Session, formula: RateFormula | None, counts: Sequence[int]) -> list[float]:
    """What a schedule gives at counts that the run may not have reached. Empty if it can't say."""
    with suppress(Exception), session.extension(Jumps).following.unobserved():
        rates = [] if formula is None else list(formula(counts))
        return rates if all(map(math.isfinite, rates)) else []
    return []


def continued(first: Counters, saved: Counters, latest: Counters, now: Counters) -> list[Path]:
    """The counters that have risen in training, and now go on from a save, not from the start."""
    return [
        path
        for path, start in first.items()
        if min(now.get(path, start), latest.get(path, start)) > start
        if path in saved and abs(now[path] - saved[path]) <= 1
        if path[-1] not in _SCHEDULES_OWN and not counts_updates(path)
    ]


def are_restored(session: Session, paths: list[Path], now: Counters, held: Collection[int]) -> bool:
    """Whether such counters are from the checkpoint, which holds these numbers.

    Without a restart one may have gone on in memory, as from one stage of training to the next.
    """
    if session.extension(Remembered).is_restart:
        return bool(paths)
    numbers = (now[path] for path in paths if not path[0].startswith(":"))  # no globals
    return any(abs(number - each) <= 1 for number in numbers for each in held)


def counts_updates(path: Path) -> bool:
    """Whether it leads into the state of a functional optimizer."""
    return bool(integrations.first_answer("counts_updates", getattr(path[-1], "family", None)))
