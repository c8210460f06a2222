"""A stand-in for a mail server, so that a job goes on past a mail that was held back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shapespec.run.isolation.holding import Holding
from shapespec.run.isolation.network.hosts import Host, host_at
from shapespec.run.kernel.patches import Patches

_ANSWERS = {
    b"EHLO": (b"250-held back", b"250-AUTH PLAIN LOGIN", b"250-STARTTLS", b"250 SMTPUTF8"),
    b"AUTH": (b"235 held back",),
    b"DATA": (b"354 go on",),
    b"QUIT": (b"221 bye",),
}


class _Server:
    """What `smtplib` uses of a socket and its file. It agrees to everything."""

    def __init__(self) -> None:
        self._lines, self._is_in_message = deque([b"220 held back"]), False

    def sendall(self, data: bytes) -> None:
        command = b"" if self._is_in_message else data[:4].upper()
        self._is_in_message = command == b"DATA"
        self._lines += _ANSWERS.get(command, (b"250 held back",))

    def readline(self, _: int = -1) -> bytes:
        return self._lines.popleft() + b"\r\n" if self._lines else b""

    def makefile(self, _: str) -> _Server:
        return self

    def close(self) -> None: ...


def install(
    patches: Patches, holding: Holding, lets_be: Callable[[Host], bool], smtplib: ModuleType
) -> None:
    def connect(original: Callable[..., Any], client: Any, host: str, port: int, wait: Any) -> Any:
        if lets_be(server := host_at((host, int(port)))):
            return original(client, host, port, wait)
        holding.hold(f"mail through {server}", server)
        return _Server()

    def start_tls(original: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = isinstance(client.sock, _Server)
        return (220, b"held back") if is_ours else original(client, *args, **kwargs)

    for client in (smtplib.SMTP, smtplib.SMTP_SSL):
        patches.wrap(client, "_get_socket", connect)
    patches.wrap(smtplib.SMTP, "starttls", start_tls)
