"""Forking, finding and ending processes."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import time
import traceback
import warnings
import weakref
from _thread import start_new_thread
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from importlib import import_module
from subprocess import PIPE, Popen
from threading import current_thread, main_thread
from typing import NamedTuple, NoReturn

from shapespec.core.errors import UsageError

_EXIT_HOOK_SECONDS = 3.0
_KILL_SECONDS = 10.0

# The real ones, bound before any patch.
_fork, _exit, _kill = getattr(os, "fork", None), os._exit, os.kill
_open, _listdir, _readlink, _start_program = io.open, os.listdir, os.readlink, Popen.__init__

CAN_FORK = _fork is not None


class Process(NamedTuple):
    parent: int
    ticks: int  # of CPU time; 0 where the system doesn't say


def fork_unseen() -> int:
    """`os.fork` for a process of our own, which is no child of the job's."""
    if _fork is None:
        raise UsageError("running several ranks needs fork(), which this system lacks")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork.*")  # about threads that the child never uses
        return int(_fork())


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a new process, which never returns into the caller's code."""
    flush_streams()
    if pid := fork_unseen():
        return pid
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_streams()
        _exit(status)


def leave(status: int, *, closes_files: bool = True) -> NoReturn:
    """End this process as Python would, but without waiting for threads or a stuck exit hook."""

    def give_up() -> None:
        time.sleep(_EXIT_HOOK_SECONDS)
        _exit(status)

    flush_streams()
    start_new_thread(give_up, ())
    atexit._run_exitfuncs()
    if closes_files:
        _close_files()
    flush_streams()
    _exit(status)


def disown_finalizers() -> None:
    """In a forked process: at its exit, finalize only the objects that it has made itself."""
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def _close_files() -> None:
    """A script may leave it to the interpreter's exit to write out its buffers."""
    stream = io.IOBase.__mro__[1]  # the base of all files, without the slow checks of an ABC
    gc.unfreeze()
    files: list[io.IOBase] = [each for each in gc.get_objects() if issubclass(type(each), stream)]
    for file in files:
        with suppress(Exception):
            file.flush()
    for file in files:
        if type(file).__module__ in ("gzip", "bz2", "lzma"):  # they write their end when closed
            with suppress(Exception):
                file.close()


def running() -> dict[int, Process]:
    """Every live process of the machine."""
    found = {}
    if sys.platform != "linux":
        with suppress(OSError, ValueError):
            listing = Popen.__new__(Popen)
            _start_program(listing, ["ps", "-axo", "pid=,ppid=,stat="], stdout=PIPE)
            for pid, parent, state in map(bytes.split, listing.communicate()[0].splitlines()):
                if not state.startswith(b"Z") and int(pid) != listing.pid:
                    found[int(pid)] = Process(int(parent), 0)
        return found
    for name in filter(str.isdigit, _listdir("/proc")):
        with suppress(OSError, IndexError), _open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if fields[0] != b"Z" or int(fields[17]) > 1:  # a zombie's other threads may live on
                found[int(name)] = Process(int(fields[1]), int(fields[11]) + int(fields[12]))
    return found


def below(
    roots: Collection[int], processes: dict[int, Process] | None = None
) -> dict[int, Process]:
    """The descendants of these processes."""
    processes = running() if processes is None else processes
    found: dict[int, Process] = {}
    parents = set(roots)
    while parents:
        children = {
            pid: p for pid, p in processes.items() if p.parent in parents and pid not in found
        }
        found |= children
        parents = set(children)
    return found


def kill_all(find: Callable[[], Collection[int]]) -> None:
    """Until none is left, since one may have forked meanwhile."""
    deadline = time.monotonic() + _KILL_SECONDS
    with ExitStack() as undo:
        # The job may have a handler that raises when a child dies, as torch has for its workers.
        if current_thread() is main_thread() and callable(signal.getsignal(signal.SIGCHLD)):
            undo.callback(
                signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            )
            undo.callback(import_module("multiprocessing").active_children)  # reaps the dead
        while (victims := find()) and time.monotonic() < deadline:
            for pid in victims:
                send(pid, signal.SIGKILL)
            time.sleep(0.005)


def is_alive(pid: int) -> bool:
    if sys.platform == "linux":
        return proc_file(pid, "stat").rpartition(b")")[2].split()[:1] not in ([], [b"Z"])
    return pid in running()


def may_exist(pid: int) -> bool:
    """Much cheaper than a look at all processes."""
    if os.name == "posix":
        try:
            _kill(pid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True


def send(pid: int, number: int) -> None:
    with suppress(OSError):
        _kill(pid, number)


def lineage(pid: int) -> list[int]:
    """A process, its parent, and so on. Only Linux tells the parents."""
    found = [pid]
    while (parent := int(status_of(found[-1]).get("PPid", 0))) > 1:
        found.append(parent)
    return found


def status_of(pid: int) -> dict[str, str]:
    lines = (line.partition(":") for line in os.fsdecode(proc_file(pid, "status")).split("\n", 8))
    return {name: value.strip() for name, _, value in lines}


def sockets_of(pid: int) -> dict[int, int]:
    """The descriptor of each socket that a process has open, by its inode."""
    found = {}
    with suppress(OSError):
        for name in _listdir(folder := f"/proc/{pid}/fd"):
            with suppress(OSError):
                if (target := _readlink(f"{folder}/{name}")).startswith("socket:["):
                    found[int(target[8:-1])] = int(name)
    return found


def proc_file(pid: int, name: str) -> bytes:
    with suppress(OSError), _open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def program_of(pid: int) -> str:
    """The first word of a process's command line."""
    return os.fsdecode(proc_file(pid, "cmdline").partition(b"\0")[0])
