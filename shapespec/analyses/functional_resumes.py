"""A job whose optimizer is a function trains on from its checkpoint with a new state for that.

The state is among the job's variables, and its count of updates stands for all of it.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from shapespec.report.locations import Location, user_location
from shapespec.run.job.open_files import Opened, on_open
from shapespec.run.kernel.checkpoints import Restored, Saved
from shapespec.run.kernel.events import Step
from shapespec.run.kernel.learning import Rate
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.counters import (
    Counters,
    are_restored,
    continued,
    counters,
    counts_updates,
)

_MAX_SAVES = 512
_FEWEST_UPDATES = 3


class _Save(NamedTuple):
    location: Location
    counters: Counters
    optimizers: int  # that had been built by then


def listen(session: Session) -> None:
    session.events.at(Rate, cache(lambda: _FunctionalResumes(session)))


class _FunctionalResumes:
    def __init__(self, session: Session) -> None:
        self._session, self._budget = session, session.budget
        self._first: Counters | None = None
        self._saves: dict[int, _Save] = {}  # by step
        self._load: tuple[Location, frozenset[int]] | None = None
        session.events.at(Step, self._note_step)
        session.events.at(Saved, self._note_save)
        session.events.on(Restored, lambda event: self._note_load(event.numbers))
        on_open(session, self._note_open)

    def _note_open(self, event: Opened) -> None:
        _, mode, opened = event
        if opened is not None and "b" in mode and self._first is not None:
            self._note_load(frozenset()) if "r" in mode else self._note_save()

    def _note_load(self, numbers: frozenset[int]) -> None:
        if numbers or self._load is None or not self._load[1]:
            self._load = user_location(), numbers

    def _note_save(self) -> None:
        budget = self._budget
        if budget.position not in self._saves and len(self._saves) < _MAX_SAVES:
            save = _Save(user_location(), counters(self._session), budget.optimizers)
            self._saves[budget.position] = save

    def _note_step(self) -> None:
        load, self._load = self._load, None
        if self._first is None:
            self._first = counters(self._session)
        elif load is not None:
            saves = [x for x in self._saves.values() if x.optimizers < self._budget.optimizers]
            if saves:
                self._compare(self._first, saves, *load)

    def _compare(
        self, first: Counters, saves: list[_Save], where: Location, held: frozenset[int]
    ) -> None:
        now = counters(self._session)
        for save in saves:
            paths = continued(first, save.counters, saves[-1].counters, now)
            counts = save.counters.items()
            lost = [n for path, n in counts if counts_updates(path) and now.get(path) == 0]
            if max(lost, default=0) >= _FEWEST_UPDATES and are_restored(
                self._session, paths, now, held
            ):
                self._session.add(
                    "warning",
                    "resume-mismatch",
                    "the job that resumes from this checkpoint is not the same job: the "
                    f"optimizer's state is back at step 0, from {max(lost):,}",
                    notes=(f"saved at {save.location}",),
                    help="save the optimizer's state with the weights, and train on from it",
                    location=where,
                )
                return
