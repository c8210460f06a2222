"""The state of one dry run, which every backend reports to."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn, TypeVar

from shapespec.core.errors import InconclusiveError, UnsupportedError
from shapespec.report.findings import Finding, Report, Severity
from shapespec.report.locations import Location, is_user_file, user_location
from shapespec.report.text import plural
from shapespec.run.isolation.patches import Patches
from shapespec.run.ranks.exchange import Event, Mailbox
from shapespec.run.releases import UnsupportedReleaseError, reaching_into

E = TypeVar("E", bound=BaseException)

GPUS_PER_NODE = 8

# Bounds on loops that never step an optimizer, for each step of the budget.
BACKWARDS_PER_STEP = 64
OPS_PER_STEP = 100_000
_MIN_IDLE_STEPS = 20
_MAX_ASSUMPTIONS = 200
_SWALLOWED_STOPS = 2

ONE_AT_A_TIME = threading.RLock()  # patches are the whole process's


class StopRun(BaseException):
    """Ends the user's code at the budget. Not an `Exception`, so that their handlers pass it."""


@dataclass(frozen=True)
class BatchOrigin:
    """The batch that a loader is about to hand to the loop."""

    loader: str
    index: int

    def __str__(self) -> str:
        return f"batch {self.index} of {self.loader}"


@dataclass(frozen=True)
class Diagnosis:
    """What we know about an error beyond its text."""

    code: str
    message: str | None = None
    notes: tuple[str, ...] = ()
    help: str | None = None
    location: Location | None = None


def diagnosed(error: E, diagnosis: Diagnosis) -> E:
    """Attach a diagnosis. The error keeps the type that the real library raises."""
    vars(error)["shapespec_diagnosis"] = diagnosis
    return error


def diagnosis_of(error: BaseException) -> Diagnosis | None:
    found: Diagnosis | None = vars(error).get("shapespec_diagnosis")
    return found


@dataclass
class Session:
    max_steps: int = 20
    full: bool = False
    world_size: int = 1
    rank: int = 0
    max_memory: int | None = None

    report: Report = field(default_factory=Report)
    patches: Patches = field(default_factory=Patches)

    steps: int = 0
    backwards: int = 0
    ops: int = 0
    stopped: str | None = None  # why we ended the run, if we did
    raised: bool = False  # whether an error ended it
    exited: bool = False  # whether the code called `sys.exit(0)`
    overtime: int = 0  # passes over a loader that may finish although the budget is spent

    # Called with each batch that a loader yields, so that a backend can tag its arrays.
    on_batch: list[Callable[[Any, BatchOrigin], None]] = field(default_factory=list)
    # Asked in turn about the error that ended the run; the first answer replaces our own.
    explainers: list[Callable[[BaseException], Diagnosis | None]] = field(default_factory=list)
    # Called when the user's code has ended, before the patches are undone, to fill `report`.
    on_finish: list[Callable[[], None]] = field(default_factory=list)
    # How often each source position has been guessed since the last optimizer step.
    guesses: Counter[Any] = field(default_factory=Counter)
    entry_frame: FrameType | None = None  # ours, from which the user's code was called
    traced_loaders: list[dict[str, Any]] = field(default_factory=list)  # by `trace_loader`
    mailbox: Mailbox | None = None  # set when this is one of several ranks
    events: list[Event] = field(default_factory=list)
    scratch: str | None = None  # a folder for the overlay that all ranks share
    overlay: Any = None  # see `file_hooks.overlay_of`
    stand_ins: int = 0  # how many have been handed out
    stand_in_lines: set[tuple[str, int]] = field(default_factory=set)
    stand_in_spans: set[tuple[str, int, int, int]] = field(default_factory=set)
    guessed_objects: bool = False  # whether another rank's Python object was made up
    guessed_lines: set[tuple[str, int]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._seen: set[object] = set()
        self._backwards_at_step = 0
        self._ops_at_progress = 0
        self._idle_ops = OPS_PER_STEP * max(self.max_steps, _MIN_IDLE_STEPS)
        self._stops = 0

    def add(
        self,
        severity: Severity,
        code: str,
        message: str,
        *,
        notes: tuple[str, ...] = (),
        help: str | None = None,
        location: Location | None = None,
    ) -> None:
        """Record a finding and go on. A line gets one finding of each code."""
        where = location or user_location()
        if (code, where) not in self._seen:
            self._seen.add((code, where))
            self.report.findings.append(Finding(severity, code, message, *where, notes, help))

    def assume(self, text: str, location: Location | None = None) -> None:
        where = location or user_location()
        if (text, where) not in self._seen and len(self.report.assumptions) < _MAX_ASSUMPTIONS:
            self._seen.add((text, where))
            self.report.assumptions.append(f"{where}: {text}" if where.file else text)

    def give_up(
        self, error: InconclusiveError, help: str | None = None, location: Location | None = None
    ) -> NoReturn:
        """Raise `error`, and record it first in case the user's code swallows it."""
        code = "unsupported" if isinstance(error, UnsupportedError) else "unknown-value"
        where = location or user_location()
        self.add("warning", code, str(error), help=help, location=where)
        raise diagnosed(error, Diagnosis(code, str(error), location=where))

    @contextmanager
    def supporting(self, library: str) -> Iterator[None]:
        """Around code that reaches into a library: a name that has moved ends the run plainly."""
        try:
            with reaching_into(library):
                yield
        except UnsupportedReleaseError as error:
            self.add("warning", "unsupported", str(error), help=error.help)
            self.stop("stopped before any real array was made")

    def begin_step(self) -> None:
        """Count an optimizer step, or stop in place of the first one past the budget."""
        if self.steps >= self.max_steps and not self.overtime:
            self.stop("stopped at the step budget")
        self.steps += 1
        self._backwards_at_step = self.backwards
        self.guesses.clear()
        self.extend_op_limit()

    def begin_backward(self) -> None:
        idle = self.backwards - self._backwards_at_step
        if idle >= BACKWARDS_PER_STEP * max(self.max_steps, 4) and not self.overtime:
            self.stop(f"stopped after {plural(idle, 'backward pass', 'backward passes')} in a row")
        self.backwards += 1

    def count_op(self, expects_step: bool = True) -> None:
        """A script that has built an optimizer gets ten times as long to reach its next step."""
        self.ops += 1
        limit = self._idle_ops if expects_step else self._idle_ops // 10
        if self.ops - self._ops_at_progress > limit:
            self.stop(f"stopped after {limit:,} operations without an optimizer step")

    @property
    def op_limit(self) -> int:
        return self._ops_at_progress + self._idle_ops

    def extend_op_limit(self) -> None:
        """The run has made progress, so it is not stuck in an endless loop."""
        self._ops_at_progress = self.ops

    def stop(self, reason: str) -> NoReturn:
        self.stopped = self.stopped or reason
        self._stops += 1
        if self._stops > _SWALLOWED_STOPS:
            self._raise_on_next_line(reason)
        raise StopRun(reason)

    def _raise_on_next_line(self, reason: str) -> None:
        """A bare `except:` swallows the stop, so raise it again from inside that handler."""

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line":
                raise StopRun(reason)
            return trace

        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.entry_frame:
            if is_user_file(frame.f_code.co_filename):
                frame.f_trace = trace
            frame = frame.f_back
        self.patches.callback(sys.settrace, sys.gettrace())
        sys.settrace(lambda *_: None)


_running: list[Session] = []


def current_session() -> Session | None:
    return _running[-1] if _running else None


def activate(session: Session) -> None:
    """Make a session the current one until its patches are undone."""
    _running.append(session)
    session.patches.callback(_running.remove, session)
