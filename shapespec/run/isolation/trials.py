"""Going on in a forked copy of the run, to see what would happen, and coming back.

The copy can change nothing outside itself: its descriptors lead nowhere, and it ends where it would
write a file, open a connection or start a program. It also ends before it fetches another batch,
since a loader's workers belong to the run itself, and after one step. The run waits meanwhile.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from shapespec.report.findings import Finding
from shapespec.run.job.verdict import is_chosen, record_error
from shapespec.run.kernel import processes
from shapespec.run.kernel.events import (
    Backward,
    Collective,
    Conclude,
    Ended,
    Fetch,
    Finish,
    StepEnd,
)
from shapespec.run.kernel.session import Session

_MAX_OPS = 50_000
_MAX_SECONDS, _POLL_SECONDS, _POLLS_ASLEEP = 120.0, 0.1, 5
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OUTWARD = (
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.chown", "os.utime", "os.system", "os.exec", "os.fork", "os.posix_spawn"),
    *("os.kill", "subprocess.", "shutil.", "socket.", "sqlite3.", "shapespec.write"),
)
# What a job meets because it is a copy, whose pipes and threads are gone.
_ARTEFACTS = ("EOFError", "BrokenPipeError", "OSError", "PermissionError", "Connection")
# Bound before the file guard or the run's ending patches them.
_exit, _open, _listdir = os._exit, os.open, os.listdir


class TrialOutcome(NamedTuple):
    errors: Sequence[Finding] = ()
    collectives: Sequence[Collective] = ()  # up to the first whose result the copy went by
    ended: bool = False  # the job ran to its end
    chose_to_stop: bool = False  # by an `assert`, a `raise` or an exit of its own
    asserted: bool = False  # it ended on an `AssertionError`, whoever raised that
    answer: object = None  # of `Trials.answer`


class Trials:
    """One run's trials, as `session.extension(Trials)`."""

    def __init__(self, session: Session) -> None:
        self.is_copy = False
        # Called as a copy ends, to raise what the next step would.
        self.last_checks: list[Callable[[], object]] = []
        self.answer: Callable[[], object] = bool  # asked as a copy ends
        self.end: Callable[[], None] = lambda: None  # ends the copy that calls it
        self._session = session
        self._collectives_end: int | None = None

    @property
    def can_start(self) -> bool:
        in_the_job = (os.getpid(), threading.get_ident()) == self._session.owner
        return in_the_job and not self.is_copy and os.path.isdir("/proc/self/fd")

    def note_answer_of_ranks(self) -> None:
        """The other ranks would adapt to the copy from here on, so its collectives say no more."""
        if self.is_copy and self._collectives_end is None:
            self._collectives_end = len(self._session.collectives)

    def start(self, cpu_seconds: float | None = None) -> TrialOutcome | None:
        """Returns None in the copy, and in the run what became of the copy."""
        receiver, sender = os.pipe()
        pid = processes.fork_unseen()
        if not pid:
            try:
                self._become_copy(sender)
                signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds or 0)
            except BaseException:
                _exit(1)
            return None
        os.close(sender)
        try:
            data = _read_all(receiver, pid)
        finally:
            os.close(receiver)
            with suppress(ProcessLookupError, ChildProcessError):
                processes.send(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        try:
            outcome: TrialOutcome = pickle.loads(data)  # the copy pickled it a moment ago
        except (EOFError, pickle.UnpicklingError):
            return TrialOutcome()
        return outcome

    def _become_copy(self, sender: int) -> None:
        session, budget = self._session, self._session.budget
        self.is_copy, session.mailbox = True, None
        session.owner = os.getpid(), threading.get_ident()
        findings, collectives = len(session.report.findings), len(session.collectives)
        count_ops, last_op, has_stepped = budget.count_ops, budget.ops + _MAX_OPS, False
        endings = list[BaseException]()

        def end(*_: object, ended: bool = False) -> NoReturn:
            try:
                try:
                    for check in self.last_checks:
                        check()
                except Exception as error:
                    record_error(session, error)
                new = session.report.findings[findings:]
                errors = [f for f in new if f.severity == "error"]
                errors = [f for f in errors if not f.message.startswith(_ARTEFACTS)]
                made = session.collectives[collectives : self._collectives_end]
                is_whole = ended and self._collectives_end is None
                chose = any(map(is_chosen, endings))
                asserted = any(isinstance(error, AssertionError) for error in endings)
                data = pickle.dumps(
                    TrialOutcome(errors, made, is_whole, chose, asserted, self.answer())
                )
                while data:
                    data = data[os.write(sender, data) :]
            finally:
                _exit(0)

        def counted(count: int = 1, effort: int = 1) -> None:
            count_ops(count, effort)
            if budget.ops > last_op:
                end()

        def note_step(_: StepEnd) -> None:
            nonlocal has_stepped
            has_stepped = True

        def audit(event: str, args: tuple[object, ...]) -> None:
            writes = event == "open" and isinstance(args[2], int) and args[2] & _WRITE_FLAGS
            if writes or event.startswith(_OUTWARD):
                end()

        _cut_off_descriptors(keep=sender)
        sys.dont_write_bytecode = True
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # OpenMP's pool does not survive a fork
        vars(budget)["count_ops"], self.end = counted, end
        session.events.on(Fetch, end)
        session.events.on(Ended, lambda event: endings.append(event.error))
        session.events.on(StepEnd, note_step)
        session.events.on(Backward, lambda _: end() if has_stepped else None)
        session.events.mute(Conclude, Finish)
        session.events.at(Finish, lambda: end(ended=not session.stopped and not session.raised))
        session.patches.callback(end)  # however else it leaves the job
        sys.addaudithook(audit)


def _cut_off_descriptors(keep: int) -> None:
    """A file that is open for reading gets a position of its own, and all else leads nowhere."""
    import fcntl

    nowhere = _open(os.devnull, os.O_RDWR)
    for descriptor in map(int, _listdir("/proc/self/fd")):
        if descriptor not in (keep, nowhere):
            with suppress(OSError):
                mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                if mode != os.O_RDONLY or not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.dup2(nowhere, descriptor)
                    continue
                own = _open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


def _read_all(receiver: int, pid: int) -> bytes:
    """Gives up on a copy that sleeps, as it does when it waits for a thread of the run."""
    data, asleep, deadline = b"", 0, time.monotonic() + _MAX_SECONDS
    poller = select.poll()
    poller.register(receiver, select.POLLIN)
    while asleep < _POLLS_ASLEEP and time.monotonic() < deadline:
        if not poller.poll(_POLL_SECONDS * 1000):
            asleep = asleep + 1 if _is_asleep(pid) else 0
        elif chunk := os.read(receiver, 1 << 16):
            data += chunk
        else:
            break
    return data


def _is_asleep(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[0] == b"S"
    return True
