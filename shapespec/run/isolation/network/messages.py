"""Reading the head of an HTTP/1 request, and writing the answer to one that was held back."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from shapespec.integrations import catalog
from shapespec.run.isolation.network.hosts import Host, read_host

MAX_HEAD_BYTES = 1 << 20

_FIRST_LINE = re.compile(rb"([A-Z-]{3,20}) (\S+) HTTP/1\.[01]\r?\n")
_ITS_START = re.compile(rb"[A-Z]{0,7}|[A-Z]{3,7} (/|https?:|$)[^\r\n]*\r?")
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")


class NotHttp(Exception):
    """The bytes are of another protocol."""


@dataclass(frozen=True)
class Request:
    method: str
    host: Host  # behind a proxy, that of the real server
    path: str
    headers: dict[str, str]
    size: int  # of the head

    @property
    def body_size(self) -> int | None:
        """None if it comes in chunks."""
        length = self.headers.get("content-length", "0")
        is_counted = length.isdecimal() and "transfer-encoding" not in self.headers
        return int(length) if is_counted else None

    @property
    def only_reads(self) -> bool:
        if self.body_size is None or any(name in self.headers for name in _OVERRIDES):
            return False
        line = f"{self.method} {self.host.name}{self.path}"
        return self.method in ("GET", "HEAD", "CONNECT") or any(
            re.fullmatch(pattern, line) for pattern in catalog.READING_REQUESTS
        )


def read_request(data: bytes, connected_to: Host) -> Request | None:
    """None while the head is not whole."""
    if (first := _FIRST_LINE.match(data)) is None:
        if _ITS_START.fullmatch(data) and len(data) < MAX_HEAD_BYTES:
            return None
        raise NotHttp
    if (end := _END_OF_HEAD.search(data, 0, MAX_HEAD_BYTES)) is None:
        if len(data) < MAX_HEAD_BYTES:
            return None
        raise NotHttp
    method, target = (part.decode("latin-1") for part in first.groups())
    lines = (
        line.partition(":")
        for line in data[first.end() : end.start()].decode("latin-1").split("\n")
    )
    headers = {name.strip().lower(): value.strip() for name, _, value in lines}
    if target.startswith("/") or (host := read_host(target)) is None:
        return Request(method, connected_to, target.partition("?")[0], headers, end.end())
    path = "" if method == "CONNECT" else urlsplit(target).path
    return Request(method, host._replace(port=host.port or 80), path, headers, end.end())


def success(content: object, mark: str) -> bytes:
    """`mark` lets us recognise the answer in the job's hands."""
    body = content if isinstance(content, bytes) else json.dumps(content).encode()
    head = (
        f"HTTP/1.1 200 OK\r\nServer: {mark}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\nETag: 0\r\nConnection: close\r\n\r\n"
    )
    return head.encode("ascii", "replace") + body
