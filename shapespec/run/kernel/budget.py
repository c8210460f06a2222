"""Counting a run's steps, backward passes and operations, and ending it when it has had enough."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn
from weakref import WeakSet

from shapespec.report.locations import Location, user_location
from shapespec.report.text import plural
from shapespec.run.kernel.bus import Events
from shapespec.run.kernel.events import Backward, GoesOn, IsLate, Jump, Overruns, Step

# Bounds on loops that never step an optimizer, for each step of the budget.
BACKWARDS_PER_STEP = 64
OPS_PER_STEP = 100_000
_MIN_IDLE_STEPS = 20
_STEP_WORK = 5
_FEWEST_STEPS, _AMPLE_WORK = 5, 150_000

OUT_OF_WORK = "stopped at the budget of work"
AT_THE_BUDGET = "stopped at the step budget"


class Budget:
    """Engines call the `begin_` and `count_` methods; everything else only reads the counts."""

    def __init__(self, max_steps: int, events: Events, stop: Callable[[str], NoReturn]) -> None:
        self.max_steps = max_steps
        self.steps = self.backwards = self.ops = self.backward_ops = self.optimizers = 0
        self.has_optimizer = False
        self.optimizer_line: Location | None = None
        # The job's own count: with the steps of late code, and with those that a jump has skipped.
        self.position = 0
        self.gaps: list[tuple[int, int]] = []  # after which step a jump came, and how far it went
        # What the run has cost us, in torch operations, and what a whole run may cost.
        self.work, self.work_left_out = 0, 0.0
        self.work_limit: int | None = None
        self.keeps_steps = self.keeps_evaluations = False  # a rerun may leave these out no more
        self.first_skip: int | None = None  # the step after which something was first left out
        # Steps up to this count may pass `max_steps`, so that a first epoch can reach its end.
        self.allowance = 0
        self.may_end_early = False  # before `max_steps`, where late code follows
        self._work_at_first_step = 0
        self._events, self._stop = events, stop
        self._in_this_step: WeakSet[object] = WeakSet()
        self._backwards_at_step = self._idle = 0
        self._joined_at: int | None = None
        self._idle_limit = OPS_PER_STEP * max(max_steps, _MIN_IDLE_STEPS)

    def begin_step(self, optimizer: object = None) -> None:
        """Count an update, or stop in place of the first one past the budget.

        Several optimizers that step in turn, as in a GAN, make one step.
        """
        self._events.emit(Step(optimizer))
        is_new = optimizer is None or optimizer in self._in_this_step or not self._in_this_step
        if is_new and self._joined_at in (None, self.position):
            if not self.is_late:
                if self._may_trace_another():
                    self.steps += 1
                elif not any(self._events.ask(GoesOn())):
                    self._stop(AT_THE_BUDGET)
            self.spend(_STEP_WORK)
            self._work_at_first_step = self._work_at_first_step or self.work
            self.position += 1
            self._in_this_step.clear()
            self._backwards_at_step = self.backwards
            self.note_progress()
        if optimizer is not None:
            self._in_this_step.add(optimizer)

    def _may_trace_another(self) -> bool:
        may = self.steps < max(self.max_steps, self.allowance) and not self._has_seen_enough
        is_past = self.steps >= self.max_steps and not self.is_whole
        return any([may, *self._events.ask(Overruns(may))]) if is_past else may

    @property
    def _has_seen_enough(self) -> bool:
        """Costly steps are better spent in late code than on more of the same."""
        if not self.may_end_early or self.is_whole or self.steps < _FEWEST_STEPS:
            return False
        return self.work - self._work_at_first_step > _AMPLE_WORK

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """All the updates that are made meanwhile count once."""
        self._joined_at = self.position
        try:
            yield
        finally:
            self._joined_at = None

    def skip(self, steps: int) -> None:
        self.leave_out(0)
        self.gaps.append((self.position, steps))
        self.position += steps
        self._events.emit(Jump(steps))

    @property
    def is_late(self) -> bool:
        """Whether the coming step is one of late code."""
        return any(self._events.ask(IsLate()))

    @property
    def is_whole(self) -> bool:
        return self.keeps_steps and self.keeps_evaluations

    def leave_out(self, work: float) -> None:
        """Note a skip. `work` is what it saved, unless that was steps."""
        self.work_left_out += work
        self.first_skip = self.position if self.first_skip is None else self.first_skip

    def spend(self, work: int) -> None:
        self.work += work
        if self.work_limit is not None and self.work > self.work_limit:
            self._stop(OUT_OF_WORK)

    def note_optimizer(self) -> None:
        self.has_optimizer = True
        self.optimizers += 1
        self.optimizer_line = self.optimizer_line or user_location()

    @property
    def backwards_since_step(self) -> int:
        return self.backwards - self._backwards_at_step

    def begin_backward(self) -> None:
        self._events.emit(Backward())
        in_a_row = self.backwards_since_step
        if in_a_row >= BACKWARDS_PER_STEP * max(self.max_steps, 4):
            passes = plural(in_a_row, "backward pass", "backward passes")
            self._stop(f"stopped after {passes} in a row")
        self.backwards += 1

    def count_ops(self, count: int = 1, effort: int = 1) -> None:
        """`effort` is what they cost us, in torch operations. It bounds a loop without steps.

        A job that has built an optimizer gets ten times as long to reach its next step.
        """
        self.ops += count
        self.work += effort
        self._idle += effort
        limit = self._idle_limit if self.has_optimizer else self._idle_limit // 10
        if self._idle > limit:
            self._stop(f"stopped after {limit:,} operations without an optimizer step")

    @property
    def is_half_idle(self) -> bool:
        """Whether the run has gone half the way to being stopped for want of progress."""
        return self._idle > self._idle_limit // 20

    def note_progress(self) -> None:
        """The run has got further, so it is not stuck in an endless loop."""
        self._idle = 0
