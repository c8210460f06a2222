"""What one attempt at a job left out, and what it would cost to leave out nothing."""

from __future__ import annotations

import statistics
from itertools import pairwise
from typing import NamedTuple

from shapespec.run.kernel.events import Step
from shapespec.run.kernel.session import Session

KEY = "skips"  # in a report's details, from an attempt to `reruns`

_MAX_STEPS_TIMED = 64
_TYPICAL_OF = 15  # the latest steps, since replay makes them cheaper than the first


class Skips(NamedTuple):
    first: int | None  # the step after which something was first left out
    reached: int  # the job's own number for the step that the attempt got to
    work: int  # done, in the units of `Budget.work`
    step_work: float  # of a typical step
    other_work: float  # of the batches and turns that were left out between steps
    in_restart: bool = False  # whether the attempt ended in the job's second start

    def work_up_to(self, step: float) -> float:
        """A lower bound, since the evaluations of skipped epochs are not in it."""
        return step * self.step_work + self.other_work


class Meter:
    def __init__(self, session: Session) -> None:
        self._budget, self._work_at = session.budget, dict[int, int]()
        session.events.on(Step, self._note)

    def skips(self, reached: int) -> Skips:
        budget, marks = self._budget, sorted(self._work_at.items())
        steps = [after - before for (a, before), (b, after) in pairwise(marks) if b == a + 1]
        typical = statistics.median(steps[-_TYPICAL_OF:]) if steps else budget.work
        return Skips(budget.first_skip, reached, budget.work, typical, budget.work_left_out)

    def _note(self, _: Step) -> None:
        if len(self._work_at) < _MAX_STEPS_TIMED:
            self._work_at.setdefault(self._budget.position, self._budget.work)
