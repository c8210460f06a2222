"""The hosts that `--allow-host` opens."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from shapespec.core.errors import UsageError

_NAME = re.compile(r"[\w*.:%-]{1,253}")
_look_up = socket.getaddrinfo  # bound before any patch


class Host(NamedTuple):
    name: str  # a name in lower case, an IP address, or the path of a Unix socket
    port: int | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name and self.port else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def is_path(self) -> bool:
        return self.name.startswith(("/", "@"))


def host_at(address: object) -> Host:
    """From an address as `socket` takes it. An abstract Unix socket's name starts with `@`."""
    if isinstance(address, tuple):
        name = os.fsdecode(address[0]).lower().rstrip(".").removeprefix("::ffff:")
        return Host(name or "0.0.0.0", address[1])
    path = os.fsdecode(address)  # type: ignore[arg-type]
    return Host("@" + path[1:] if path.startswith("\0") else os.path.realpath(path))


def read_host(text: str) -> Host | None:
    """`name`, `name:port`, a URL, or the path of a Unix socket."""
    text = text.strip()
    if text.startswith(("/", "@")):
        return host_at(text.replace("@", "\0", 1) if text[0] == "@" else text)
    with suppress(ValueError):
        return Host(str(ip_address(text)))
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"//{text}")
        if _NAME.fullmatch(url.hostname or ""):
            return host_at((url.hostname, url.port))
    return None


def read_hosts(texts: Iterable[object]) -> tuple[Host, ...]:
    found = []
    for text in texts:
        if not isinstance(text, str) or (host := read_host(text)) is None:
            raise UsageError(
                f"{text!r:.80} is no host to allow; write it as example.com, *.example.com, "
                "10.0.0.5:5000 or the path of a Unix socket"
            )
        found.append(host)
    return tuple(found)


def is_among(host: Host, allowed: Iterable[Host]) -> bool:
    """An IP address also matches a name that stands for it."""
    on_port = [each for each in allowed if each.port in (None, host.port)]
    if any(fnmatchcase(host.name, each.name) for each in on_port):
        return True
    if host.name == "localhost":
        return any(each.name in ("127.0.0.1", "::1") for each in on_port)
    return is_address(host.name) and any(host.name in _addresses(each) for each in on_port)


def is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(name))
    return False


def _addresses(host: Host) -> set[object]:
    if not (host.is_path or "*" in host.name):
        with suppress(OSError, UnicodeError):
            return {found[4][0] for found in _look_up(host.name, None)}
    return set()
