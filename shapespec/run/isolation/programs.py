"""The programs that a job starts: run them confined, or else hold them back.

Either way a program that lost its connection seems to have succeeded, so that the job goes on.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from shapespec import integrations
from shapespec.report.locations import user_location
from shapespec.run.isolation import confinement
from shapespec.run.isolation.holding import Holding, redacted
from shapespec.run.kernel.session import Session

T = TypeVar("T")

NOTHING = shutil.which("true") or "true"  # runs in place of a program that is held back


class Programs:
    def __init__(self, session: Session) -> None:
        self._session, self._holding = session, session.extension(Holding)
        self._policy, self._roster = self._holding.policy, self._holding.roster
        self._judged: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        for name in ("wait", "poll"):
            session.patches.wrap(subprocess.Popen, name, self._status)

    def confine_all(self) -> None:
        """For `shapespec check`: all its values are made up, and its children are no dry runs."""

        def popen(
            original: Callable[..., None], process: Any, /, args: Any, *more: Any, **kw: Any
        ) -> None:
            text = " ".join(words := words_of(args))
            if words and self.holds_back(words, text, is_read=True):
                args, kw["executable"] = NOTHING, None
            self.start(lambda: original(process, args, *more, **kw))
            self.note_start(process.pid, text)

        self._holding.journal.add("abstract", os.getpid())
        self._session.patches.wrap(subprocess.Popen, "__init__", popen)
        self._session.patches.replace(os, "system", system)

    def holds_back(self, words: Sequence[str], text: str, *, is_read: bool) -> bool:
        """Of a program other than Python. `is_read` says whether the job takes its output."""
        host = integrations.first_answer("publishes_to", os.path.basename(words[0]))
        if host is not None and not self._holding.allows(host):
            self._holding.hold(f"the program `{os.path.basename(words[0])}`", host)
            raise self._holding.refusal(host)
        if self._policy.network != "python" or not self._roster.has_abstract_arrays:
            return False
        if (
            os.path.basename(next(iter(words[0].split()), "")) == "nvidia-smi"
            and text.isprintable()
        ):
            return any(sign in text for sign in ";&|`$>")  # by itself, it is our own
        self._holding.hold(f"the program `{text}`", None, is_program=True, lacks_answer=is_read)
        return True

    def start(self, start: Callable[[], T]) -> T:
        is_needed = self._policy.network == "programs"
        return confinement.start_confined(self._policy, start) if is_needed else start()

    def note_start(self, pid: int, text: str) -> None:
        self._holding.journal.add("started", pid, user_location(), redacted(text))

    def _status(self, original: Callable[..., Any], process: Any, *args: Any, **kwargs: Any) -> Any:
        if original(process, *args, **kwargs) is None or process in self._judged:
            return process.returncode
        self._judged[process] = True
        roster = self._roster.catch_up()
        hosts = [host for pids, host in roster.refused if process.pid == pids[-1] and host]
        if hosts and process.pid in roster.programs and not roster.is_guarded(process.pid):
            where = roster.programs[process.pid][0]
            self._holding.note_program(where, hosts[-1], is_read=process.stdout is not None)
            if process.returncode:
                self._session.assume("a program got no connection, and was taken to succeed", where)
                process.returncode = 0
        return process.returncode


def system(command: Any) -> int:
    """The real one would ignore Ctrl-C, could not be interrupted, and would start unconfined."""
    status = subprocess.call(command, shell=True, close_fds=False)
    return status << 8 if status >= 0 else -status


def words_of(command: Any) -> list[str]:
    is_text = isinstance(command, (str, bytes, os.PathLike))
    return [os.fsdecode(word) for word in ([command] if is_text else command)]
