"""One connection to a server outside the job, and which of the job's bytes go out on it.

A request that only reads goes out as it is. Any other is swallowed and answered with a success.
What is not HTTP is swallowed too, and the server then seems to have hung up.
"""

from __future__ import annotations

import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any

from shapespec import integrations
from shapespec.run.isolation import seccomp
from shapespec.run.isolation.holding import Holding
from shapespec.run.isolation.network.hosts import Host
from shapespec.run.isolation.network.messages import NotHttp, Request, read_request, success

Write = Callable[[bytes], object]

_SECONDS_TO_SPEAK = 2.0  # after these, a client is taken to wait for the server's greeting
_SECONDS_TO_SEND = 60.0
_MAX_BODY_BYTES = 1 << 20  # that are kept for making up the answer
_LAST_CHUNK = b"0\r\n\r\n"
_Socket = socket.SocketType  # the base of `socket.socket`, without the patches


class _State(Enum):
    NEW = auto()
    READING = auto()  # all requests so far went out
    ALLOWED = auto()  # everything goes out
    HELD_REQUEST = auto()
    HELD_BYTES = auto()


class Connection:
    def __init__(self, holding: Holding, host: Host, address: Any, *, is_open: bool) -> None:
        self.host, self.address, self.is_open = host, address, is_open
        self.is_stand_in = holding.stands_in_for(host)  # nothing is at the other end
        self.is_borrowed = False  # from the caller, who goes on using it after the run
        # The object that encrypts in memory, if one does. The socket then carries its output.
        self.encryptor: weakref.ref[object] | None = None
        self._holding, self._state, self._since = holding, _State.NEW, time.monotonic()
        self._socket: Callable[[], Any] = lambda: None
        self._pending = b""  # the start of a head, or of a held request's body
        self._body_left: float = 0
        self._request: Request | None = None
        self._answer: bytes | None = None
        self._failure: OSError | None = None  # a client may look for it only as it reads
        self._ending = b""
        self._has_ended = False
        self._note = None if is_open else holding.note_connection(host)

    @property
    def is_held(self) -> bool:
        return self._state in (_State.HELD_REQUEST, _State.HELD_BYTES)

    def used_through(self, own: socket.socket) -> Connection:
        """TLS replaces the socket's object."""
        if self._socket() is not own:
            self._socket = weakref.ref(own)
        return self

    def open(self) -> None:
        """Really connect, if that was put off."""
        self.settle()
        if self.is_stand_in:
            self._failure = self._holding.unreachable(self.host, ConnectionRefusedError("no route"))
            raise self._failure
        if not self.is_open:
            with waiting(self._socket()) as own, seccomp.vouching():
                _Socket.connect(own, self.address)
            self.is_open = True

    def send(self, data: bytes, write: Write) -> None:
        while data:
            if self._state is _State.ALLOWED:
                write(data)
                return
            if self.is_held:
                self._swallow(data)
                return
            if self._body_left:
                body, data = data[: int(self._body_left)], data[int(self._body_left) :]
                self._body_left -= len(body)
                write(body)
            else:
                data = self._begin(self._pending + data, write)

    def receive(self, size: int, *, waits: bool) -> bytes | None:
        """What the job reads in place of the server's bytes, or None if it is to read those."""
        if self._failure is not None:
            raise self._failure
        if self._state is _State.NEW and (self.is_stand_in or not self.is_open):
            if not waits and time.monotonic() - self._since < _SECONDS_TO_SPEAK:
                raise BlockingIOError  # a socket that is not connected always seems readable
            if not (self._pending or self.is_stand_in):
                self.open()
        if self._state is _State.NEW and (self.is_stand_in or (self._pending and waits)):
            self._hold_bytes()
        if self._state is _State.HELD_BYTES:
            if self._has_ended and waits:
                raise self._holding.refusal(self.host)
            self._has_ended = True
            self._holding.note_miss(self.host, is_certain=waits)
            return b""
        if self._state is not _State.HELD_REQUEST:
            return None
        if self._answer is None and not waits:
            raise BlockingIOError
        answer = self._finish_request()
        self._answer = answer[size:]
        return answer[:size]

    def wake(self, *, waits: bool) -> bytes | None:
        """`receive` for a socket that carries an encryptor's bytes: the end makes it read on."""
        if self._answer is not None or self._state is _State.HELD_BYTES:
            return b""
        if self.is_stand_in and not waits:
            raise BlockingIOError
        return b"" if self.is_stand_in else None

    def _begin(self, data: bytes, write: Write) -> bytes:
        """Decide on a request, and return what follows its head."""
        try:
            request = read_request(data, self.host)
        except NotHttp:
            self._hold_bytes()
            return b""
        self._pending = data if request is None else b""
        if request is None:
            return b""
        size = request.body_size
        self._body_left = float("inf") if size is None else size
        is_allowed = self._holding.allows(request.host)
        if request.only_reads or (is_allowed and size is not None):
            self.open()
            write(data[: request.size])
            self._state = _State.READING
            if request.method == "CONNECT":  # a proxy's tunnel
                self.host, self._state = (
                    request.host,
                    _State.ALLOWED if is_allowed else _State.READING,
                )
        else:
            self.settle()
            self._state, self._request = _State.HELD_REQUEST, request
            self._holding.hold(f"{request.method} {request.host}{request.path}", request.host)
            if not self._body_left or "expect" in request.headers:
                self._finish_request()
        return data[request.size :]

    def _swallow(self, data: bytes) -> None:
        if self._state is _State.HELD_REQUEST and self._answer is None:
            self._pending += data[: _MAX_BODY_BYTES - len(self._pending)]
            self._body_left -= len(data)
            self._ending = (self._ending + data[-len(_LAST_CHUNK) :])[-len(_LAST_CHUNK) :]
            is_chunked = self._body_left == float("inf")
            if self._ending == _LAST_CHUNK if is_chunked else self._body_left <= 0:
                self._finish_request()

    def _finish_request(self) -> bytes:
        if self._answer is None:
            assert self._request is not None
            host = self._request.host
            known = integrations.first_answer("answer_to", self._request, self._pending)
            content = self._holding.made_up_answer(host) if known is None else known
            self._answer = success(content, self._holding.mark_of(host))
            self._hang_up()
        return self._answer

    def _hold_bytes(self) -> None:
        self.settle()
        self._state = _State.HELD_BYTES
        self._holding.hold(f"a connection to {self.host}", self.host)
        self._hang_up()

    def _hang_up(self) -> None:
        """It also makes the socket readable, for a client that waits in `select`."""
        own = self._socket()
        if own is not None and not (self.is_borrowed and own.gettimeout() != 0):
            with suppress(OSError):
                _Socket.shutdown(own, socket.SHUT_RDWR)

    def settle(self) -> None:
        """The connection was listed as held back, in case nothing more became of it."""
        if self._note is not None:
            self._holding.withdraw(self._note)
            self._note = None


@contextmanager
def waiting(own: socket.socket) -> Iterator[socket.socket]:
    """Let a socket of an event loop block, so that a call of ours is never left half done."""
    if own.gettimeout() != 0:
        yield own
        return
    own.settimeout(_SECONDS_TO_SEND)
    try:
        yield own
    finally:
        own.settimeout(0)
