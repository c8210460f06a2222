"""Who listens at an address: the job itself, another server on this machine, or someone else."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from ipaddress import ip_address

from shapespec.run.isolation.network.hosts import Host, is_address
from shapespec.run.isolation.policy import Policy
from shapespec.run.isolation.roster import Roster
from shapespec.run.kernel import processes

# They answer questions about names and users, or show a window.
_HARMLESS = ("/run/nscd/", "/run/systemd/resolve/", "/run/systemd/userdb/", "/var/lib/sss/")
_HARMLESS += ("/tmp/.X11-unix/", "@/tmp/.X11-unix/")  # type: ignore[assignment]
_OF_MULTIPROCESSING = ("/pymp-", "@listener-")
_LISTENS = b"0A"


class Peer(Enum):
    OWN = auto()
    LOCAL = auto()  # a server on this machine that the job did not start
    NOBODY = auto()  # on this machine, as far as the system tells
    REMOTE = auto()


class Peers:
    def __init__(self, policy: Policy, roster: Roster) -> None:
        self._inherited, self._roster = policy.inherited_sockets, roster
        self._is_own: dict[int, bool] = {}  # by inode

    def at(self, host: Host, *, is_datagram: bool = False) -> Peer:
        """`host` is an IP address or a path."""
        if host.is_path:
            is_harmless = host.name.startswith(_HARMLESS)
            if is_harmless or any(part in host.name for part in _OF_MULTIPROCESSING):
                return Peer.OWN
        elif not _is_this_machine(host.name):
            return Peer.REMOTE
        if sys.platform != "linux":
            return Peer.OWN if self._roster.has_bound(host) else Peer.NOBODY
        inodes = set(_at_path(host.name) if host.is_path else _at_port(host, is_datagram))
        if not inodes:
            return Peer.NOBODY
        if not inodes <= self._is_own.keys():
            held = {inode for pid in self._roster.pids() for inode in processes.sockets_of(pid)}
            self._is_own |= {inode: inode in held - self._inherited for inode in inodes}
        return Peer.OWN if all(map(self._is_own.get, inodes)) else Peer.LOCAL


def _is_this_machine(name: str) -> bool:
    if not is_address(name) or (address := ip_address(name)).is_multicast:
        return False
    if address.is_loopback or address.is_unspecified:
        return True
    with suppress(OSError):
        probe = socket.SocketType(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
        try:
            probe.bind((name, 0))
            return True
        finally:
            probe.close()
    return False


def _at_port(host: Host, is_datagram: bool) -> Iterator[int]:
    wanted, kind = ip_address(host.name), "udp" if is_datagram else "tcp"
    for table in (kind, kind + "6") if wanted.version == 4 else (kind + "6",):
        for fields in _rows(table):
            digits, _, port = fields[1].decode().partition(":")
            if int(port, 16) == host.port and (is_datagram or fields[3] == _LISTENS):
                words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
                bound = ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
                bound = getattr(bound, "ipv4_mapped", None) or bound
                if bound.is_unspecified or wanted.is_unspecified or bound == wanted:
                    yield int(fields[9])


def _at_path(name: str) -> Iterator[int]:
    """The table has a path as it was bound, which may be relative."""
    for fields in _rows("unix"):
        bound = os.fsdecode(b" ".join(fields[7:]))
        is_connected_stream = fields[4] != b"0002" and fields[5] == b"03"
        if bound and not is_connected_stream:
            full = bound if bound.startswith("@") else os.path.realpath(bound)
            if full == name or (bound[0] not in "/@" and name.endswith(os.sep + bound)):
                yield int(fields[6])


def _rows(table: str) -> list[list[bytes]]:
    return [
        line.split() for line in processes.proc_file(os.getpid(), f"net/{table}").splitlines()[1:]
    ]
