"""The state of one dry run, which the engines and the analyses share."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import InitVar, dataclass, field, replace
from itertools import takewhile
from types import FrameType
from typing import Any, NoReturn, TypeVar, cast

from shapespec.core.errors import InconclusiveError, UnsupportedError
from shapespec.report.findings import Finding, Report, Severity
from shapespec.report.gpus import DEFAULT_GPU, Gpu
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.budget import Budget
from shapespec.run.kernel.bus import Events
from shapespec.run.kernel.events import Collective, Conclude, Finish, Found, Query
from shapespec.run.kernel.mailbox import Mailbox
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.releases import UnsupportedReleaseError, reaching_into
from shapespec.run.kernel.tracing import trace_user_code

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

GPUS_PER_NODE = 8

_MAX_ASSUMPTIONS = 200
_SWALLOWED_STOPS = 2

ONE_AT_A_TIME = threading.RLock()  # patches are the whole process's


class StopRun(BaseException):
    """Ends the user's code at the budget. Not an `Exception`, so that their handlers pass it."""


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
class Explain(Query[Diagnosis]):
    """What is known about this error?"""

    error: BaseException


@dataclass
class IsHeldBack(Query[Diagnosis]):
    """Does this error come from something that the run has kept from going out?"""

    error: BaseException


@dataclass
class Session:
    max_steps: InitVar[int] = 20
    full: bool = False
    world_size: int = 1
    rank: int = 0
    max_memory: int | None = None
    gpu: Gpu | None = None  # if the user has named one
    sees_own_gpu_only: bool = False  # as number 0, since its launcher hides the others

    report: Report = field(default_factory=Report)
    patches: Patches = field(default_factory=Patches)

    stopped: str | None = None  # why we ended the run, if we did
    raised: bool = False  # whether an error ended it
    is_concluding: bool = False
    exited: bool = False  # whether the code called `sys.exit(0)`
    # The last error whose traceback the code printed, and the operations until then.
    last_printed: tuple[BaseException, int] | None = None
    entry_frame: FrameType | None = None  # ours, from which the user's code was called
    traced_loaders: list[dict[str, Any]] = field(default_factory=list)  # by `trace_loader`
    notes: dict[str, object] = field(default_factory=dict)  # see `analyses.compare`
    mailbox: Mailbox | None = None  # set when this is one of several ranks
    collectives: list[Collective] = field(default_factory=list)  # if there are several ranks
    has_joined: bool = False  # a process group of several ranks
    first_guess: int | None = None  # the collectives made until a rank's message was made up
    guessed_at: int | None = None  # the step of the latest such guess
    guessed_sizes: bool = False  # whether one was integers, which may be the shape of what follows

    def __post_init__(self, max_steps: int) -> None:
        self.gpus = min(self.world_size, GPUS_PER_NODE)  # of this rank's node
        self.events = Events()
        self.budget = Budget(max_steps, self.events, self.stop)
        self._seen: set[object] = set()
        self._stops = 0
        self._extensions: dict[object, object] = {}
        if self.world_size > 1:
            self.events.on(Collective, self.collectives.append)
        self.owner = os.getpid(), threading.get_ident()  # where the job itself runs

    @property
    def card(self) -> Gpu:
        """What a job is told about each of its GPUs."""
        return self.gpu or replace(DEFAULT_GPU, memory=self.max_memory or DEFAULT_GPU.memory)

    def extension(self, cls: Callable[[Session], T]) -> T:
        """This run's one instance of a class in which several modules share some state."""
        if cls not in self._extensions:
            self._extensions[cls] = cls(self)
        return cast(T, self._extensions[cls])

    def provide(self, part: T) -> T:
        """Make an object known to `find`, by its class."""
        self._extensions[type(part)] = part
        return part

    def find(self, cls: type[T]) -> T | None:
        """For a part that only some runs have."""
        return cast(T | None, self._extensions.get(cls))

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
        self.add_finding(
            Finding(severity, code, message, *(location or user_location()), notes, help)
        )

    def add_finding(self, finding: Finding) -> None:
        if (key := (finding.code, finding.file, finding.line)) not in self._seen:
            self._seen.add(key)
            self.events.emit(found := Found(finding))
            self.report.findings += filter(None, [found.finding])

    def explain_with(self, explain: Callable[[BaseException], Diagnosis | None]) -> None:
        self.events.answer(Explain, lambda query: explain(query.error))

    def note_guess(self) -> None:
        self.guessed_at = self.budget.position
        if self.first_guess is None:
            self.first_guess = len(self.collectives)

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

    def stop(self, reason: str) -> NoReturn:
        self.stopped = self.stopped or reason
        self._stops += 1
        if self._stops > _SWALLOWED_STOPS:
            self._raise_on_next_line(reason)
        raise StopRun(reason)

    def conclude(self) -> None:
        """Once, and before a restart, which would look like a job that repeats itself."""
        self.is_concluding = True
        self.events.emit(Conclude())
        self.events.mute(Conclude)
        self.is_concluding = False

    def finish(self) -> None:
        self.conclude()
        self.events.emit(Finish())

    def resume(self) -> None:
        """The job is about to be started again."""
        self.stopped, self.exited, self._stops = None, False, 0

    def _raise_on_next_line(self, reason: str) -> None:
        """A bare `except:` swallows the stop, so raise it again from inside that handler."""

        def listener(frame: FrameType, event: str, _: object) -> None:
            if event == "line":
                raise StopRun(reason)

        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        running = set(takewhile(lambda frame: frame is not self.entry_frame, stack))
        trace_user_code(self.patches, lambda frame: listener if frame in running else None, running)
        running.clear()  # or their variables would stay alive


_running: list[Session] = []


def current_session() -> Session | None:
    return _running[-1] if _running else None


def activate(session: Session) -> None:
    """Make a session the current one until its patches are undone."""
    _running.append(session)
    session.patches.callback(_running.remove, session)
