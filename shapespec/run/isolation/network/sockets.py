"""The patches of `socket` and `ssl`, through which every Python client sends.

A server on this machine may act as soon as it accepts, as a tunnel does, so its connection is put
off until the job sends a read. One to another machine is made at once: that changes nothing there,
and clients go by its errors to try the next address or to use their cache.
"""

from __future__ import annotations

import errno
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from shapespec.run.isolation import seccomp
from shapespec.run.isolation.holding import CURRENT, Holding
from shapespec.run.isolation.network import mail
from shapespec.run.isolation.network.connection import Connection, waiting
from shapespec.run.isolation.network.hosts import Host, host_at, is_address
from shapespec.run.isolation.network.peers import Peer, Peers
from shapespec.run.kernel.patches import Patches

Original = Callable[..., Any]

_FAMILIES = (socket.AF_INET, socket.AF_INET6, getattr(socket, "AF_UNIX", None))
_NAME_SERVICE = 53
_RANDOM = slice(11, 43)  # in TLS's first message, which it tells from any other
_RESERVED = "240.0"  # no packet goes to these addresses
_Socket = socket.SocketType  # the base of `socket.socket`, without the patches
_look_up = socket.getaddrinfo


class Sockets:
    def __init__(self, holding: Holding, applies_here: Callable[[], bool]) -> None:
        self._holding, self._applies_here = holding, applies_here
        self._peers = Peers(holding.policy, holding.roster)
        self._names: dict[str, str] = {}  # by address, from the last lookup
        self._stand_ins: dict[str, Host] = {}  # by name, as last connected to
        # By descriptor, which outlives a socket's object: its inode, and None if it is let be.
        self._known: dict[int, tuple[int, Connection | None]] = {}
        self._encrypting: weakref.WeakKeyDictionary[Any, Connection] = weakref.WeakKeyDictionary()
        self._greetings: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
        self._outputs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.callback(CURRENT.set, CURRENT.get())
        CURRENT.set(self._holding)
        patches.wrap(socket, "getaddrinfo", self._look_up)
        for name, around in (
            ("bind", self._bind),
            ("accept", self._accept),
            ("connect", self._connect),
            ("connect_ex", self._connect_ex),
            ("getpeername", self._peer_name),
            ("shutdown", self._shut_down),
            ("send", self._send),
            ("sendall", self._send),
            ("sendto", self._send_to),
            ("sendmsg", self._send_message),
            ("sendfile", self._send_file),
            ("recv", self._receive),
            ("recv_into", self._receive_into),
        ):
            if hasattr(socket.socket, name):
                patches.wrap(socket.socket, name, around)
        patches.when_imported("ssl", partial(self._install_tls, patches))
        patches.when_imported(
            "smtplib", partial(mail.install, patches, self._holding, self._lets_be)
        )

    def _install_tls(self, patches: Patches, ssl: ModuleType) -> None:
        self._ssl = ssl
        for owner, name, around in (
            (ssl.SSLContext, "set_alpn_protocols", self._offer_protocols),
            (ssl.SSLContext, "wrap_bio", self._wrap_buffers),
            (ssl.SSLSocket, "do_handshake", self._greet),
            (ssl.SSLSocket, "getpeercert", self._certificate),
            (ssl.SSLSocket, "send", self._send),
            (ssl.SSLSocket, "write", self._send),
            (ssl.SSLSocket, "read", self._read),
            (ssl.SSLObject, "do_handshake", self._greet_in_memory),
            (ssl.SSLObject, "getpeercert", self._certificate),
            (ssl.SSLObject, "write", self._send),
            (ssl.SSLObject, "read", self._read),
        ):
            patches.wrap(owner, name, around)

    # Where a socket leads

    @property
    def _is_the_job(self) -> bool:
        return self._applies_here() or CURRENT.get() is not None

    def _look_up(self, original: Original, host: Any, port: Any, *args: Any, **kw: Any) -> Any:
        name = host_at((host or "", None))
        if not (host and self._is_the_job) or is_address(name.name):
            with seccomp.vouching():
                return original(host, port, *args, **kw)
        if self._holding.stands_in_for(name):
            host = f"{_RESERVED}.0.{1 + self._holding.policy.unreachable.index(name)}"
        try:
            with seccomp.vouching():
                found = original(host, port, *args, **kw)
        except OSError as error:
            self._holding.unreachable(name, error)
            raise
        self._names |= {each[4][0]: name.name for each in found}
        return found

    def _place(self, own: socket.socket, address: Any) -> tuple[Host, Peer]:
        """The host as the job names it, and who is there. What it may reach counts as its own."""
        at = host_at(address)
        if not (at.is_path or is_address(at.name) or at.name == "<broadcast>"):
            at = host_at(self._look_up(_look_up, at.name, at.port, own.family)[0][4])
        host = at._replace(name=self._names.get(at.name, at.name))
        if self._holding.allows(host) or self._is_allowed_address(at) or at.port == _NAME_SERVICE:
            return host, Peer.OWN
        return host, self._peers.at(at, is_datagram=own.type == socket.SOCK_DGRAM)

    def _is_allowed_address(self, at: Host) -> bool:
        return any(
            at.name == e.name and e.port in (None, at.port) for e in self._holding.policy.allowed
        )

    def _lets_be(self, host: Host) -> bool:
        """For a protocol that we stand in for as a whole."""
        if not self._is_the_job or self._holding.allows(host):
            return True
        name = "127.0.0.1" if host.name == "localhost" else host.name
        return self._peers.at(host._replace(name=name)) is Peer.OWN

    def _remember(self, own: socket.socket, connection: Connection | None) -> None:
        self._known[own.fileno()] = os.fstat(own.fileno()).st_ino, connection

    def _connection_of(self, own: Any, *, is_sending: bool = False) -> Connection | None:
        if not isinstance(own, socket.socket):
            return self._encrypting.get(own)
        inode, connection = self._known.get(descriptor := own.fileno(), (None, None))
        if inode is not None and inode == os.fstat(descriptor).st_ino:
            return connection and connection.used_through(own)
        if not (is_sending and own.family in _FAMILIES and self._is_the_job):
            return None
        try:  # it was connected before the run, or by C code
            address = _Socket.getpeername(own)
        except OSError:
            return None
        is_client = address and not _is_accepted(own, self._peers)
        host, peer = self._place(own, address) if is_client else (Host(""), Peer.OWN)
        connection = Connection(self._holding, host, address, is_open=True)
        connection.is_borrowed = True
        self._remember(own, None if peer is Peer.OWN else connection)
        return self._connection_of(own)

    def _bind(self, original: Original, own: socket.socket, address: Any) -> None:
        original(own, address)
        if own.family in _FAMILIES and self._is_the_job and (bound := own.getsockname()):
            self._holding.journal.add("bound", *host_at(bound))

    def _accept(self, original: Original, own: socket.socket) -> Any:
        accepted = original(own)
        self._remember(accepted[0], None)
        return accepted

    def _connect(self, original: Original, own: socket.socket, address: Any) -> None:
        if own.family not in _FAMILIES or not self._is_the_job:
            self._remember(own, None)
            original(own, address)
            return
        host, peer = self._place(own, address)
        is_stream = own.type == socket.SOCK_STREAM
        is_put_off = is_stream and (peer is Peer.LOCAL or self._holding.stands_in_for(host))
        connection = Connection(self._holding, host, address, is_open=not is_put_off)
        self._remember(own, None if peer is Peer.OWN else connection)
        if connection.is_stand_in:
            self._stand_ins[host.name] = host
        try:
            with seccomp.vouching():
                if peer is Peer.NOBODY and not is_put_off:
                    with waiting(own):  # this machine answers at once
                        original(own, address)
                elif not is_put_off:
                    original(own, address)
        except OSError as error:
            if peer is not Peer.OWN and not isinstance(error, BlockingIOError):
                self._holding.unreachable(host, error)
            raise
        if peer is Peer.NOBODY and self._place(own, address)[1] is Peer.OWN:  # it has just started
            self._remember(own, None)

    def _connect_ex(self, _: Original, own: socket.socket, address: Any) -> int:
        try:
            self._connect(_Socket.connect, own, address)
        except socket.gaierror:
            raise
        except OSError as error:
            return error.errno or errno.EAGAIN  # a timeout has no number
        return 0

    def _peer_name(self, original: Original, own: socket.socket) -> Any:
        connection = self._connection_of(own)
        is_real = connection is None or (connection.is_open and not connection.is_held)
        return original(own) if connection is None or is_real else connection.address

    def _shut_down(self, original: Original, own: socket.socket, how: int) -> None:
        connection = self._connection_of(own)
        if connection is None or (connection.is_open and not connection.is_held):
            original(own, how)

    # Sending

    def _send(self, original: Original, own: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if (connection := self._connection_of(own, is_sending=True)) is None:
            return original(own, data, *args, **kwargs)
        data = bytes(data)
        if getattr(own, "type", None) == socket.SOCK_DGRAM:
            self._holding.hold(f"a datagram to {connection.host}", connection.host)
        elif not self._is_encrypted(
            own, connection := self._follow_greeting(own, connection, data)
        ):
            connection.send(data, partial(_write_all, original, own))
        elif not (connection.is_held or connection.is_stand_in):
            connection.open()
            _write_all(original, own, data)
        return None if original.__name__ == "sendall" else len(data)

    def _send_to(self, original: Original, own: socket.socket, data: Any, *args: Any) -> Any:
        if own.family not in _FAMILIES or not (args and self._is_the_job):
            return original(own, data, *args)
        if own.type == socket.SOCK_STREAM and self._connection_of(own, is_sending=True):
            return own.send(data)
        if self._holds_datagram(own, args[-1]):
            return memoryview(data).nbytes
        with seccomp.vouching():
            return original(own, data, *args)

    def _send_message(self, original: Original, own: socket.socket, parts: Any, *args: Any) -> Any:
        if args[2:] and args[2] is not None and own.family in _FAMILIES and self._is_the_job:
            if self._holds_datagram(own, args[2]):
                return len(b"".join(parts))
        elif self._connection_of(own, is_sending=True) is not None:
            return own.send(b"".join(parts))
        with seccomp.vouching():
            return original(own, parts, *args)

    def _holds_datagram(self, own: socket.socket, address: Any) -> bool:
        try:
            host, peer = self._place(own, address)
        except socket.gaierror:
            host, peer = host_at(address), Peer.REMOTE
        if peer is not Peer.OWN:
            self._holding.hold(f"a datagram to {host}", host)
        return peer is not Peer.OWN

    def _send_file(
        self, original: Original, own: socket.socket, file: Any, offset: int = 0, count: Any = None
    ) -> Any:
        if self._connection_of(own, is_sending=True) is None:
            return original(own, file, offset, count)
        file.seek(offset)
        return own.send(file.read(count))

    # Receiving

    def _made_up(self, own: Any, size: int) -> bytes | None:
        if (connection := self._connection_of(own)) is None:
            return None
        is_socket = isinstance(own, socket.socket)
        if is_socket and own.type != socket.SOCK_STREAM:
            raise self._holding.refusal(connection.host)
        waits = is_socket and own.gettimeout() != 0
        try:
            if self._is_encrypted(own, connection):
                return connection.wake(waits=waits)
            return connection.receive(size, waits=waits)
        except BlockingIOError:
            if type(own).__module__ == "ssl" or not is_socket:
                raise self._ssl.SSLWantReadError(
                    self._ssl.SSL_ERROR_WANT_READ, "no answer yet"
                ) from None
            raise

    def _receive(self, original: Original, own: socket.socket, size: int, *args: Any) -> Any:
        data = self._made_up(own, size)
        return original(own, size, *args) if data is None else data

    def _receive_into(
        self, original: Original, own: socket.socket, buffer: Any, nbytes: int = 0, flags: int = 0
    ) -> Any:
        data = self._made_up(own, nbytes or memoryview(buffer).nbytes)
        return original(own, buffer, nbytes, flags) if data is None else _fill(buffer, data)

    def _read(self, original: Original, own: Any, len: int = 1024, buffer: Any = None) -> Any:
        size = len if buffer is None else min(len or 1 << 30, memoryview(buffer).nbytes)
        if (data := self._made_up(own, size)) is None:
            return original(own, len, buffer)
        return data if buffer is None else _fill(buffer, data)

    # TLS

    def _offer_protocols(self, original: Original, context: Any, alpn_protocols: Any) -> None:
        """We read HTTP/1, which every client that prefers HTTP/2 falls back to."""
        names = list(alpn_protocols)
        is_ours = self._is_the_job and "http/1.1" in names
        original(context, ["http/1.1"] if is_ours else names)

    def _greet(self, original: Original, own: Any, *args: Any, **kwargs: Any) -> None:
        connection = self._connection_of(own)
        if connection is None or not connection.is_stand_in:
            if connection is not None:
                if connection.is_held:
                    raise self._holding.refusal(connection.host)
                connection.open()
            original(own, *args, **kwargs)

    def _wrap_buffers(
        self, original: Original, context: Any, incoming: Any, outgoing: Any, *args: Any, **kw: Any
    ) -> Any:
        encryptor = original(context, incoming, outgoing, *args, **kw)
        if not encryptor.server_side:
            self._outputs[encryptor] = outgoing
        return encryptor

    def _greet_in_memory(self, original: Original, encryptor: Any) -> None:
        """It is not told its socket. We find that when its first message is sent."""
        try:
            original(encryptor)
        except self._ssl.SSLWantReadError:
            if (output := self._outputs.pop(encryptor, None)) is None:
                raise
            output.write(greeting := output.read())
            self._greetings[greeting[_RANDOM]] = encryptor
            named = host_at((encryptor.server_hostname or "", None))
            if (host := self._stand_ins.get(named.name)) is None:
                raise
            stand_in = self._encrypting[encryptor] = Connection(
                self._holding, host, (), is_open=True
            )
            stand_in.encryptor = weakref.ref(encryptor)  # nobody will answer its greeting

    def _follow_greeting(self, own: Any, connection: Connection, data: bytes) -> Connection:
        if (encryptor := self._greetings.pop(data[_RANDOM], None)) is None:
            return connection
        known = self._encrypting.setdefault(encryptor, connection)
        known.encryptor = weakref.ref(encryptor)
        if known is not connection:
            connection.settle()
            known.address = connection.address
            self._remember(own, known)
        return known

    def _is_encrypted(self, own: Any, connection: Connection) -> bool:
        return connection.encryptor is not None and connection.encryptor() is not own

    def _certificate(self, original: Original, own: Any, binary_form: bool = False) -> Any:
        connection = self._connection_of(own)
        if connection is None or not connection.is_stand_in:
            return original(own, binary_form)
        kind = "IP Address" if is_address(connection.host.name) else "DNS"
        return b"" if binary_form else {"subjectAltName": ((kind, connection.host.name),)}


def _is_accepted(own: socket.socket, peers: Peers) -> bool:
    """By a server of this process, which is only answering."""
    with suppress(OSError, ValueError):
        if own.type == socket.SOCK_STREAM and (local := own.getsockname()):
            return peers.at(host_at(local)) in (Peer.OWN, Peer.LOCAL)
    return False


def _write_all(write: Original, own: Any, data: bytes) -> None:
    if not isinstance(own, socket.socket):
        write(own, data)
        return
    with waiting(own):
        rest = memoryview(data)
        while rest:
            sent = write(own, rest)
            rest = rest[len(rest) if sent is None else sent :]


def _fill(buffer: Any, data: bytes) -> int:
    memoryview(buffer).cast("B")[: len(data)] = data
    return len(data)
