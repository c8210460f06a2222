"""Keeping late code from publishing: it changes no file, opens no connection, starts no program.

A program seems to succeed and to print nothing. A connection fails, since no answer can be made
up. Loopback is held back too, as a local relay or proxy passes things on.
"""

from __future__ import annotations

import errno
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shapespec.report.locations import Location, is_user_file, user_location
from shapespec.run.isolation.guard import files_of
from shapespec.run.session import Session

Original = Callable[..., Any]

_LONGEST_SLEEP = 0.1
_SLEEPS = 40  # after these, a sleep is as long as it says, so that the run looks idle
_MAX_LISTED = 50
_NETWORKS = (socket.AF_INET, socket.AF_INET6)


class HeldBackError(ConnectionRefusedError):
    """A connection that late code was not allowed to open."""


class Holding:
    def __init__(self, session: Session) -> None:
        self.held: dict[tuple[Location, str], None] = {}
        self.has_refused = False  # whether a connection failed because of us
        self._session = session
        self._temporary: list[str] = []
        self._sleeps = 0
        if files_of(session).policy.level == "off":
            session.patches.wrap(tempfile, "mkdtemp", self._make_temporary_folder)

    def begin(self) -> None:
        session, patches = self._session, self._session.patches
        files_of(session).guard_from_now_on(self._temporary)
        session.hold_back = self._hold
        for name in ("connect", "connect_ex", "sendto", "send", "sendall", "sendmsg", "sendfile"):
            if hasattr(socket.socket, name):
                patches.wrap(socket.socket, name, partial(self._use_socket, name))
        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
            patches.wrap(socket, name, self._look_up)
        patches.when_imported("ssl", self._hold_encrypted)
        patches.wrap(time, "sleep", self._sleep)

    def _hold_encrypted(self, ssl: Any) -> None:
        for name in ("send", "write"):
            self._session.patches.wrap(ssl.SSLSocket, name, partial(self._use_socket, name))

    def _hold(self, what: str) -> None:
        if len(self.held) < _MAX_LISTED:
            self.held[user_location(), what] = None

    def _refuse(self, address: object) -> HeldBackError:
        name = ":".join(map(str, address[:2])) if isinstance(address, tuple) else address
        self.has_refused = True
        self._hold(f"a connection to {name}")
        return HeldBackError(errno.ECONNREFUSED, "shapespec lets late code open no connection")

    def _use_socket(self, name: str, original: Original, own: Any, *args: Any, **kw: Any) -> Any:
        if own.family not in _NETWORKS:
            return original(own, *args, **kw)
        if name in ("connect", "connect_ex", "sendto") and args:
            error = self._refuse(args[-1])
        else:
            error = self._refuse("a server that it had reached before")
        if name == "connect_ex":
            return error.errno
        raise error

    def _look_up(self, original: Original, host: Any, *args: Any, **kwargs: Any) -> Any:
        if host in (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname()):
            return original(host, *args, **kwargs)
        raise self._refuse((host, *args[:1]))

    def _sleep(self, original: Original, seconds: float) -> None:
        is_jobs = is_user_file(sys._getframe(2).f_code.co_filename)
        if (is_jobs or self.has_refused) and seconds > _LONGEST_SLEEP and self._sleeps < _SLEEPS:
            self._sleeps += 1
            seconds = _LONGEST_SLEEP
        original(seconds)

    def _make_temporary_folder(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """The job must still be able to remove it."""
        folder = original(*args, **kwargs)
        self._temporary.append(os.path.realpath(os.fsdecode(folder)))
        return folder
