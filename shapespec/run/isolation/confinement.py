"""What the kernel lets other programs and C code do, through `seccomp`.

They never signal a process outside the job. From the first abstract array on, they reach only the
job's own servers and the allowed hosts, and a command's programs do so from the start. Where no
overlay or Landlock guards the files, `program_files` diverts the programs' writes too.

A supervisor confines all processes of its run. A live process must be left as it was, so it
confines only the programs that it starts.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from shapespec.run.isolation import program_files, seccomp, threads
from shapespec.run.isolation.journal import Journal
from shapespec.run.isolation.network.hosts import Host, host_at, is_among, read_host
from shapespec.run.isolation.network.peers import Peer, Peers
from shapespec.run.isolation.policy import Policy
from shapespec.run.isolation.roster import Roster
from shapespec.run.kernel import processes

T = TypeVar("T")

_CALLS = ("connect", "sendto", "sendmsg", "sendmmsg", "kill", "reboot")
_NAME_SERVICE = 53
_URL = re.compile(r"\b(?:https?|ftp|wss?)://\S+")
_MESSAGE, _MESSAGE_SIZE = struct.Struct("PI"), 64  # the address in a `msghdr`; an `mmsghdr`
_MAX_MESSAGES = 1024


def confine_this_process(policy: Policy, supervisor: socket.socket) -> None:
    """Send the filter's descriptor from another thread, since `sendmsg` here would wait for it."""
    listener: Future[int] = Future()
    sent = threads.start(lambda: socket.send_fds(supervisor, [b"."], [listener.result()]))
    listener.set_result(seccomp.install(_calls_of(policy)))
    sent.result()
    os.close(listener.result())


def answer_for(policy: Policy, leader: socket.socket) -> None:
    """The supervisor's part. A leader that could not enter its guard sends nothing."""
    for listener in socket.recv_fds(leader, 1, 1)[1]:
        threads.start(partial(seccomp.serve, listener, _Judge(policy)))


def start_confined(policy: Policy, start: Callable[[], T]) -> T:
    """Start a program from a thread that is confined, and that ends with the call."""
    listener: Future[int] = Future()
    threads.start(lambda: seccomp.serve(listener.result(), _Judge(policy)))

    def confine_and_start() -> T:
        try:
            listener.set_result(seccomp.install(_calls_of(policy)))
        except OSError as error:
            listener.set_exception(error)
            if error.errno != errno.EBUSY:  # or this process is one of the confined itself
                raise
        return start()

    return threads.call_in_new_thread(confine_and_start)


def cut_connections(policy: Policy) -> None:
    """End those that C code made while it still could. Another program's go only with it."""
    roster = Roster(policy.folder).catch_up()
    hosts = dict(map(tuple, roster.connected))
    if not hosts:
        return
    journal = Journal(policy.folder)
    for inode, descriptor in processes.sockets_of(os.getpid()).items():
        if inode in hosts:
            journal.add("refused", [os.getpid()], hosts[inode])
            with suppress(OSError):
                (copy := socket.SocketType(fileno=os.dup(descriptor))).shutdown(socket.SHUT_RDWR)
                copy.close()

    def connected_programs() -> list[int]:
        found = []
        for pid in (pid for pid in roster.pids() if not roster.is_guarded(pid)):
            for inode in processes.sockets_of(pid).keys() & hosts.keys():
                journal.add("refused", roster.programs_around(pid), hosts[inode])
                found.append(pid)
        return found

    processes.kill_all(connected_programs)


def _calls_of(policy: Policy) -> tuple[str, ...]:
    return _CALLS + program_files.CALLS * (policy.level in ("python", "off"))


class _Judge:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._journal = policy, Journal(policy.folder)
        self._roster = Roster(policy.folder)
        self._peers = Peers(policy, self._roster)
        self._files = program_files.ProgramFiles(policy, self._roster)
        self._refused: set[object] = set()

    def __call__(self, call: seccomp.SystemCall) -> int | None:
        if call.is_vouched_for:
            return None
        if call.name in program_files.CALLS:
            return None if self._roster.is_guarded(call.process) else self._files.answer(call)
        if call.name == "reboot":
            self._note(call, None)
            return 0
        if call.name == "kill":
            return self._signal(call)
        for host in _destinations(call):
            self._check(call, host)
        return None

    def _signal(self, call: seccomp.SystemCall) -> int | None:
        """A negative number is a process group, which its leader stands for."""
        target = call.signed(0)
        is_outside = target in (0, -1) or (
            processes.may_exist(abs(target)) and not self._roster.has(abs(target))
        )
        if not is_outside:
            return None
        self._note(call, None)
        return 0

    def _check(self, call: seccomp.SystemCall, host: Host) -> None:
        roster, allowed = self._roster, self._policy.allowed
        is_python, may_reach_out = (
            roster.is_guarded(call.process),
            roster.may_reach_out(call.process),
        )
        place = f"/proc/{call.thread}/fd/{call.signed(0)}"
        is_datagram = os.getxattr(place, "system.sockprotoname").startswith(b"UDP")
        if host.port == _NAME_SERVICE and (is_python or allowed or may_reach_out):
            return
        peer = self._peers.at(host, is_datagram=is_datagram)
        if peer is Peer.OWN or is_among(host, allowed):
            return
        if may_reach_out:
            if call.name == "connect":
                self._journal.add("connected", os.stat(place).st_ino, str(host))
            return
        # Such a call only learns a route, as `getaddrinfo` does for each address that it found.
        is_probe = is_python and is_datagram and call.name == "connect"
        if not is_probe and (peer is not Peer.NOBODY or is_datagram or host.port == _NAME_SERVICE):
            self._note(call, _as_named(host, call.process))
        raise ConnectionRefusedError(errno.ECONNREFUSED, "held back")

    def _note(self, call: seccomp.SystemCall, host: Host | None) -> None:
        if (call.process, host) not in self._refused or self._roster.is_guarded(call.process):
            self._refused.add((call.process, host))
            self._journal.add(
                "refused", self._roster.programs_around(call.process), host and str(host)
            )


def _as_named(host: Host, pid: int) -> Host | None:
    """A program that may not even look a name up shows it only in its arguments."""
    if host.port != _NAME_SERVICE:
        return host
    url = _URL.search(os.fsdecode(processes.proc_file(pid, "cmdline")).replace("\0", " "))
    return read_host(url[0]) if url else Host("HOST")


def _destinations(call: seccomp.SystemCall) -> Iterator[Host]:
    if call.name in ("connect", "sendto"):
        places = [call.arguments[1:3] if call.name == "connect" else call.arguments[4:6]]
    else:
        count = min(call.signed(2), _MAX_MESSAGES) if call.name == "sendmmsg" else 1
        starts = (call.arguments[1] + index * _MESSAGE_SIZE for index in range(count))
        places = [_MESSAGE.unpack(call.read(start, _MESSAGE.size)) for start in starts]
    for address, size in places:
        data = call.read(address, size & 0xFF) if address else bytes(2)
        family, port = struct.unpack_from("H", data)[0], int.from_bytes(data[2:4])
        if family in (socket.AF_INET, socket.AF_INET6):
            number = data[4:8] if family == socket.AF_INET else data[8:24]
            yield host_at((socket.inet_ntop(family, number), port))
        elif family == socket.AF_UNIX and data[2:3] == b"\0":
            yield host_at(data[2:])
        elif family == socket.AF_UNIX:
            path = os.fsdecode(data[2:].partition(b"\0")[0])
            yield host_at(os.path.join(os.readlink(f"/proc/{call.thread}/cwd"), path))
