"""Running a project's checks on several cores, with their progress shown."""

from __future__ import annotations

import gc
import mmap
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from shapespec.report.text import printable
from shapespec.run.kernel import processes
from shapespec.static.outcomes import Outcome
from shapespec.static.project import Check

_PROGRESS_SECONDS = 3.0
_FUNCTIONS_PER_WORKER = 20  # fewer would not repay the fork
_MAX_WORKERS = 8


def outcomes_of(checks: Sequence[Check]) -> list[Outcome]:
    """What a worker leaves undone, as after an error, is done here and fails in the usual way."""
    work = _Work(checks)
    functions = [index for index, check in enumerate(checks) if check.is_of_function]
    work.do(functions[:1])  # runs the scripts, whose objects all workers need
    count = _worker_count(len(functions))
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(1, count)]
        workers = {
            processes.fork(partial(work.do_for_parent, functions[place::count], file)): file
            for place, file in enumerate(files, 1)
        }
        stack.callback(_end, workers)
        work.do(functions[::count])
        for pid in list(workers):
            with suppress(ChildProcessError):  # the user's code may have waited for it
                while not os.waitpid(pid, os.WNOHANG)[0]:
                    work.show_progress()
                    time.sleep(0.02)
            work.outcomes.update(_read(workers.pop(pid)))
    work.do(range(len(checks)))
    return [work.outcomes[index] for index in range(len(checks))]


class _Work:
    def __init__(self, checks: Sequence[Check]) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self._checks = checks
        self._done = mmap.mmap(-1, len(checks) + 1)  # a byte for each, shared with the workers
        self._shown = time.monotonic()

    def do(self, indices: Sequence[int]) -> None:
        for index in (each for each in indices if each not in self.outcomes):
            self.show_progress(f"; now {self._checks[index].name}")
            self.outcomes[index] = self._run(index)

    def do_for_parent(self, indices: Sequence[int], file: IO[bytes]) -> None:
        parent = os.getppid()
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # OpenMP's pool does not survive a fork
        with suppress(BaseException):
            for index in (each for each in indices if os.getppid() == parent):
                file.write(pickle.dumps((index, self._run(index))))
                file.flush()

    def show_progress(self, more: str = "") -> None:
        if time.monotonic() - self._shown > _PROGRESS_SECONDS:
            self._shown = time.monotonic()
            line = f"shapespec: {sum(self._done[:])} of {len(self._checks)} done{more}"
            print(printable(line), file=sys.stderr, flush=True)

    def _run(self, index: int) -> Outcome:
        outcome = self._checks[index].run()
        self._done[index] = 1
        gc.collect()
        gc.freeze()  # or each collection would go through all that has been imported and parsed
        return outcome


def _worker_count(functions: int) -> int:
    if not processes.CAN_FORK or sys.platform != "linux" or "jax" in sys.modules:
        return 1  # neither JAX's threads nor macOS's system libraries survive a fork
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, _MAX_WORKERS, functions // _FUNCTIONS_PER_WORKER))


def _read(file: IO[bytes]) -> Iterator[tuple[int, Outcome]]:
    file.seek(0)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


def _end(workers: Iterable[int]) -> None:
    for pid in workers:
        with suppress(OSError):
            os.kill(pid, signal.SIGINT)  # so that it removes what its check has written
            os.waitpid(pid, 0)
