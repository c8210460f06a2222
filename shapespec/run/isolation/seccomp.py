"""Having the kernel ask us about some system calls of the job's processes.

A filter holds for the thread that installs it and for all that it starts, and can't be taken off.
It needs no privileges. Each call that it names waits until `serve` has answered.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import re
import select
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from shapespec.run.isolation import linux, threads
from shapespec.run.kernel import processes

# The numbers on x86-64 and on 64-bit Arm, which has only the newer forms.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    **{"connect": (42, 203), "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269)},
    **{"kill": (62, 129), "reboot": (169, 142), "seccomp": (317, 277)},
    **{"io_uring_setup": (425, 425), "pidfd_send_signal": (424, 424), "openat2": (437, 437)},
    **{"open": (2, None), "creat": (85, None), "openat": (257, 56), "truncate": (76, 45)},
    **{"unlink": (87, None), "rmdir": (84, None), "unlinkat": (263, 35)},
    **{"rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276)},
    **{"mkdir": (83, None), "mkdirat": (258, 34), "link": (86, None), "linkat": (265, 37)},
    **{"symlink": (88, None), "symlinkat": (266, 36), "chmod": (90, None), "fchmodat": (268, 53)},
}
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column, and its audit id
# Calls that matter only if an argument has one of these bits: its position, and the bits.
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ONLY_WITH = {
    "sendto": (5, 0xFFFFFFFF),
    "kill": (1, 0xFF),
    "open": (1, _WRITES),
    "openat": (2, _WRITES),
}
# They would get past the filter, and every program falls back from them.
_HIDDEN = ("io_uring_setup", "pidfd_send_signal", "openat2")

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _NEW_LISTENER, _NOT_INTERRUPTED = 1, 1 << 3, 1 << 5
_RECEIVE, _ANSWER, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_QUESTION, _REPLY = struct.Struct("QII iIQ6Q"), struct.Struct("QqiI")
_GO_ON = 1
_SET_NAME, _GET_NAME, _VOUCHING = 15, 16, "shapespec-reads"
_MIN_LINUX = (5, 9)
_PAGE = 4096
_os_open = os.open  # bound before any patch


@dataclass(frozen=True)
class SystemCall:
    name: str
    arguments: tuple[int, ...]
    thread: int
    process: int
    is_vouched_for: bool  # by the guard in Python, which has decided on it already
    _listener: int
    _identifier: int

    def read(self, address: int, size: int) -> bytes:
        memory = _os_open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _PAGE).partition(b"\0")[0])

    def signed(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def hand_over(self, descriptor: int, flags: int) -> int:
        """Copy one of our descriptors into the calling process, and return its number there."""
        request = struct.pack("QIIII", self._identifier, 0, descriptor, 0, flags & os.O_CLOEXEC)
        return linux.call("ioctl", self._listener, _ADD_DESCRIPTOR, request)


# None lets the call go ahead. A number is its result in place of that, and an `OSError` its error.
Judge = Callable[[SystemCall], int | None]


@cache
def is_offered() -> bool:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return False
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _MIN_LINUX:
        return False
    with suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        if int(file.read()) > 1:  # we could not read the calls' arguments
            return False
    try:
        os.close(threads.call_in_new_thread(lambda: install(())))
    except OSError:
        return False
    return True


def install(calls: tuple[str, ...]) -> int:
    """Put this thread under a filter, and return the descriptor for `serve`."""
    code = ctypes.create_string_buffer(steps := _program(calls))
    program = struct.pack("HP", len(steps) // 8, ctypes.addressof(code))
    linux.forgo_new_privileges()
    arguments = "syscall", _number("seccomp"), _SET_FILTER
    with suppress(OSError):  # the second flag came with Linux 5.19
        return linux.call(*arguments, _NEW_LISTENER | _NOT_INTERRUPTED, program)
    return linux.call(*arguments, _NEW_LISTENER, program)


def serve(listener: int, judge: Judge) -> None:
    """Answer until no process is left under the filter."""
    names = {_number(name): name for name in _NUMBERS}
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] == select.POLLIN:
        with suppress(OSError):  # the process has died meanwhile
            question = ctypes.create_string_buffer(_QUESTION.size)
            linux.call("ioctl", listener, _RECEIVE, question)
            identifier, thread, _, number, _, _, *arguments = _QUESTION.unpack(question.raw)
            try:
                status = processes.status_of(thread)
                who = thread, int(status["Tgid"]), status["Name"] == _VOUCHING
                result = judge(
                    SystemCall(names[number], tuple(arguments), *who, listener, identifier)
                )
                reply = (0, 0, _GO_ON) if result is None else (result, 0, 0)
            except Exception as error:  # what can't be judged does not happen
                reply = 0, -(getattr(error, "errno", None) or errno.EPERM), 0
            linux.call("ioctl", listener, _ANSWER, _REPLY.pack(identifier, *reply))
    os.close(listener)


@contextmanager
def vouching() -> Iterator[None]:
    """Mark this thread's calls as decided. The mark is its name, which `serve` reads anyway."""
    if sys.platform != "linux":
        yield
        return
    linux.call("prctl", _GET_NAME, before := ctypes.create_string_buffer(16), 0, 0, 0)
    linux.call("prctl", _SET_NAME, _VOUCHING, 0, 0, 0)
    try:
        yield
    finally:
        linux.call("prctl", _SET_NAME, before, 0, 0, 0)


def _number(name: str) -> int | None:
    return _NUMBERS[name][_MACHINES[platform.machine()][0]]


def _program(calls: tuple[str, ...]) -> bytes:
    """Each step is an operation, how far to skip if its test holds and if not, and an operand."""
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _MACHINES[platform.machine()][1])]
    steps += [(_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for name in (*calls, *_HIDDEN):
        body = [(_RETURN, 0, 0, _FAIL | errno.ENOSYS if name in _HIDDEN else _ASK)]
        if name in _ONLY_WITH:
            position, bits = _ONLY_WITH[name]
            test = [(_LOAD, 0, 0, 16 + 8 * position), (_IF_ANY_BIT, 0, 1, bits)]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        if (number := _number(name)) is not None:
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, (_RETURN, 0, 0, _ALLOW)))
