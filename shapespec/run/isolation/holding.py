"""The record of what a run held back, and whether an error comes from a missing answer.

A held notification is no excuse for a later fault. So an error is put down to it only if the
failing code had the made-up answer in its hands, or had just asked for one and got none.
"""

from __future__ import annotations

import errno
import gc
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import count
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from shapespec.core.errors import InconclusiveError
from shapespec.report.findings import Report
from shapespec.report.locations import (
    Location,
    error_location,
    is_user_file,
    location_of,
    user_frames_of,
    user_location,
)
from shapespec.run.isolation.journal import Journal
from shapespec.run.isolation.network.hosts import Host, is_among
from shapespec.run.isolation.policy import Policy
from shapespec.run.isolation.roster import Roster
from shapespec.run.job import frames, loops
from shapespec.run.job.attribution import chain_of, is_raise
from shapespec.run.kernel.events import Finish, Step
from shapespec.run.kernel.session import Diagnosis, IsHeldBack, Session, diagnosis_of

E = TypeVar("E", bound=BaseException)

CODE = "held-back"
UNREACHABLE = "unreachable"  # in a report's details, from an attempt to the next
# A coroutine takes this along to an event loop whose thread is older than the run.
CURRENT: ContextVar[Holding | None] = ContextVar("holding", default=None)

_BEFORE = "shapespec_held_before"
_MARK = "shapespec held back"
_MARKED = re.compile(rf"{_MARK} <([^>]*)>")
# A password in a URL, a query, and a word that looks like a key.
_SECRET = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?<=\w\?)\S+|\b(?=\w*[a-zA-Z]\d|\w*\d[a-zA-Z])[a-zA-Z\d_-]{20,}"
)
_MAX_LISTED, _MAX_SHOWN, _MAX_TEXT = 200, 12, 160
_MAX_IN_A_ROW = 100_000  # without an operation between them, which is a wait for the answer
_MAX_WAITS, _WAIT_SECONDS = 200, 0.01
_MAX_OBJECTS, _MAX_DEPTH, _LIBRARY_FRAMES = 1000, 8, 3


class HeldBackError(ConnectionResetError):
    """The job waits for an answer that no server will give."""


class _Held(NamedTuple):
    lines: tuple[Location, ...]  # the user's that led to it, innermost first
    host: str | None
    ops: int
    lacks_answer: bool = False  # the job got nothing where it asked for something
    is_program: bool = False
    is_final: bool = False  # ... and asked itself, so whatever follows may be wrong


class Holding:
    """One process's part. All processes add to the journal, from which `publish` reads."""

    def __init__(self, session: Session) -> None:
        policy = session.find(Policy)
        assert policy is not None
        self.policy = policy
        session.events.answer(IsHeldBack, lambda question: self.explain(question.error))
        self.journal, self.roster = Journal(self.policy.folder), Roster(self.policy.folder)
        self._session, self._listed, self._notes = session, set[object](), count()
        self._held: dict[tuple[object, ...], _Held] = {}  # the last of each kind
        self._in_a_row = self._waits = self._refusals = 0
        self._retrying: int | None = None  # the thread whose request was held last
        self._watches_answers = False
        session.events.on(Step, self._notice_refusals)
        session.events.at(Finish, self._check_ending)

    def allows(self, host: Host) -> bool:
        return is_among(host, self.policy.allowed)

    def stands_in_for(self, host: Host) -> bool:
        return host in self.policy.unreachable or Host(host.name) in self.policy.unreachable

    def hold(
        self,
        what: str,
        host: Host | str | None,
        *,
        is_program: bool = False,
        lacks_answer: bool = False,
    ) -> None:
        where, ops = user_location(), self._session.budget.ops
        if len(self._listed) < _MAX_LISTED and (where, what) not in self._listed:
            self._listed.add((where, what))
            self.journal.add("held", *where, what, host and str(host), None)
        if not any(held.ops == ops for held in list(self._held.values())):
            self._in_a_row = self._waits = 0
        self._remember(_Held(_lines(), str(host) if host else None, ops, lacks_answer, is_program))
        self._in_a_row, self._retrying = self._in_a_row + 1, threading.get_ident()
        if self._in_a_row > _MAX_IN_A_ROW or self._waits > _MAX_WAITS:
            message = f"the job asks again and again for an answer to {redacted(what)}"
            self._session.add("warning", CODE, message, help=_help(str(host) if host else None))
            self._session.stop("stopped while it waited for an answer")

    def note_connection(self, host: Host) -> str:
        """List one that was put off. `withdraw` takes what this returns."""
        note = f"{os.getpid()}-{next(self._notes)}"
        self.journal.add("held", *user_location(), f"a connection to {host}", str(host), note)
        return note

    def withdraw(self, note: str) -> None:
        self.journal.add("withdrawn", note)

    def note_miss(self, host: Host | str, *, is_certain: bool = True) -> None:
        """The job has asked for something that the made-up answer lacks."""
        asking = [f.f_code for f in frames.outside_frames() if not _is_standard(f.f_globals)]
        is_final = is_certain and any(is_user_file(code.co_filename) for code in asking[:1])
        ops = self._session.budget.ops
        self._remember(_Held(_lines(), str(host), ops, True, is_final=is_final))

    def note_program(self, where: Location, host: str, *, is_read: bool) -> None:
        """It has ended, and the kernel had refused it a connection."""
        self._remember(
            _Held((where, *_lines()), host, self._session.budget.ops, is_read, is_program=True)
        )

    def mark_of(self, host: Host) -> str:
        return f"{_MARK} <{host}>"

    def refusal(self, host: Host) -> HeldBackError:
        return HeldBackError(errno.ECONNRESET, self.mark_of(host))

    def made_up_answer(self, host: Host) -> dict[str, object]:
        """Webhooks are answered like this. Parsed, it tells us when it is asked for more."""
        if not self._watches_answers:
            self._watches_answers = True
            self._session.patches.wrap(json.JSONDecoder, "decode", self._decode)
        return {"ok": True, "note": self.mark_of(host)}

    def unreachable(self, host: Host, error: E) -> E:
        vars(error)["shapespec_host"] = host
        return error

    def sleep(self, original: Callable[[float], None], seconds: float) -> None:
        """The pause before a held request is tried again is cut short."""
        if self._retrying == threading.get_ident() and self._just_now():
            self._retrying, self._waits = None, self._waits + 1
            seconds = min(seconds, _WAIT_SECONDS)
        original(seconds)

    def explain(self, error: BaseException) -> Diagnosis | None:
        chain = chain_of(error)
        what = redacted(_text_of(error).partition("\n")[0])
        for link in chain:
            if (host := vars(link).get("shapespec_host")) is not None:
                self.journal.add(UNREACHABLE, *host)
                message = f"{host} can't be reached from this machine ({what})"
                return Diagnosis("unsupported", message, help="run where the job can reach it")
        self._notice_refusals()
        if isinstance(error, InconclusiveError) or not (found := self._cause_of(chain)):
            return None
        message = f"the job can't go on without what was held back ({what})"
        return Diagnosis(CODE, message, help=_help(found[0]))

    def _cause_of(self, chain: Sequence[BaseException]) -> tuple[str | None] | None:
        """The host, if one is known."""
        error = chain[0]
        everything: list[_Held] = vars(error).get(_BEFORE, list(self._held.values()))[::-1]
        for text in map(_text_of, chain):
            if marked := _MARKED.search(text):
                return (marked[1],)
        if final := next((held for held in everything if held.is_final), None):
            return (final.host,)
        if not everything or diagnosis_of(error) is not None:
            return None
        recent = [held for held in everything if held.ops == self._session.budget.ops]
        if marked_host := _mark_in(_in_the_hands_of(chain, is_recent=bool(recent))):
            return (marked_host,)
        lines = {error_location(link) for link in chain}
        is_of_code = isinstance(error, NameError) or (
            isinstance(error, AttributeError | TypeError) and "NoneType" not in _text_of(error)
        )
        is_of_a_client = any(
            isinstance(link, OSError) or type(link).__module__ != "builtins" for link in chain
        )
        for held in everything:
            if held in recent and (
                not lines.isdisjoint(held.lines) or (held.lacks_answer and not is_of_code)
            ):
                return (held.host,)
            if held.is_program and any(isinstance(link, OSError) for link in chain):
                return (held.host,)  # it may have been about to make that file
            if held.lacks_answer and not held.is_program and is_of_a_client:
                return (held.host,)
        return None

    def _remember(self, held: _Held) -> None:
        if (handled := sys.exception()) is not None:  # the job reports an error, as by mail
            vars(handled).setdefault(_BEFORE, list(self._held.values()))
        self._held.pop(key := (*held[:2], *held[3:]), None)
        self._held[key] = held

    def _just_now(self) -> list[_Held]:
        return [held for held in list(self._held.values()) if held.ops == self._session.budget.ops]

    def _notice_refusals(self, _: object = None) -> None:
        """Those of this process's C code."""
        if self.policy.network == "python":
            return
        refused = self.roster.catch_up().refused
        for (pid, *_), host in refused[self._refusals :]:
            if pid == os.getpid():
                self._remember(_Held((), host, self._session.budget.ops, True))
        self._refusals = len(refused)

    def _decode(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        if type(value) is dict and (marked := _MARKED.fullmatch(str(value.get("note")))):
            return _Answer(value, lambda: self.note_miss(marked[1]))
        return value

    def _check_ending(self) -> None:
        """A job that got no work from its server may end without an error."""
        session = self._session
        missed = [held for held in self._just_now() if held.is_final]
        if missed and not (session.budget.position or session.raised or session.stopped):
            message = "the job ended without training, after it had asked for what was held back"
            help, where = _help(missed[0].host), missed[0].lines[0]
            session.add("warning", CODE, message, help=help, location=where)


class _Answer(dict[str, object]):
    def __init__(self, items: dict[str, object], on_miss: Callable[[], None]) -> None:
        super().__init__(items)
        self._on_miss = on_miss

    def __missing__(self, key: str) -> object:
        self._on_miss()
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        self._on_miss()
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def get(self, key: str, default: object = None, /) -> Any:
        if key not in self:
            self._on_miss()
        return super().get(key, default)


def redacted(text: str) -> str:
    """A report ends up in the logs of CI, and a webhook's address is its password."""
    return _SECRET.sub("...", text)[:_MAX_TEXT]


def publish(folder: str, report: Report) -> None:
    """List what any process of the run held back."""
    entries, roster = Journal(folder).news(), Roster(folder).catch_up()
    withdrawn = {facts[0] for kind, *facts in entries if kind == "withdrawn"}
    held = [facts[:4] for kind, *facts in entries if kind == "held" and facts[4] not in withdrawn]
    commands: dict[Location, str | None] = {}  # the first of each line
    for pids, host in roster.refused:
        where, command = roster.programs.get(pids[-1], (Location(), None))
        command = commands.setdefault(where, command) if where.file else command
        is_program = command is not None and not roster.is_guarded(pids[0])
        what = f"a connection to {host}" if host else "a signal to another process"
        held.append(
            [*where, f"{what}, of `{command}`" if is_program else f"{what}, of C code", host]
        )
    distinct = list({(file, line, redacted(what), host): None for file, line, what, host in held})
    keys = "file", "line", "what", "host"
    report.details["held_back"] = [dict(zip(keys, each, strict=True)) for each in distinct]
    report.sections["held back"] = [
        f"{Location(file, line)}: {what}" if file else what for file, line, what, _ in distinct
    ]
    if (hidden := len(distinct) - _MAX_SHOWN) > 0:
        report.sections["held back"][_MAX_SHOWN:] = [f"and {hidden} more, which --json lists"]
    report.details[UNREACHABLE] = [Host(*facts) for kind, *facts in entries if kind == UNREACHABLE]


def _help(host: str | None) -> str:
    if host is None:
        return "run that program by itself first, or before the job builds its model"
    return f"pass --allow-host {host}, if the job may really send to it"


def _lines() -> tuple[Location, ...]:
    return tuple(map(location_of, frames.user_frames()))


def _text_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _is_standard(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def _in_the_hands_of(chain: Sequence[BaseException], *, is_recent: bool) -> Iterator[object]:
    """What the failing line names, and the variables of the library code that raised."""
    for error in chain:
        for frame, line in user_frames_of(error)[-1:]:
            variables = frames.variables(frame)
            names = loops.names_in(*loops.read_on(frame, line))
            yield from (variables.get(name.partition(".")[0]) for name in names)
            if is_recent and (is_raise(error) or isinstance(error, SystemExit)):
                yield from frames.locals_of(frame).values()
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[-_LIBRARY_FRAMES:]:
            if is_recent and not is_user_file(frame.f_code.co_filename):
                yield from frames.locals_of(frame).values()


def _mark_in(values: Iterable[object]) -> str | None:
    opaque = ModuleType, type, FunctionType, Holding, Session
    for level in ([value] for value in values):
        for _ in range(_MAX_DEPTH):
            for value in level:
                if isinstance(value, str | bytes) and (found := _MARKED.search(str(value[:1000]))):
                    return found[1]
            holders = [value for value in level if not issubclass(type(value), opaque)]
            level = list({id(x): x for x in gc.get_referents(*holders)[:_MAX_OBJECTS]}.values())
    return None
