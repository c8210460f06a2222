"""Questions about the real file system, which the file hooks don't answer."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_MAX_LINKS = 40

_lstat, _readlink, _listdir = os.lstat, os.readlink, os.listdir  # bound before any patch


def link_target(full: str) -> str | None:
    try:
        return _readlink(full)
    except (OSError, ValueError):
        return None


def resolve(
    path: Any,
    dir_fd: int | None = None,
    *,
    follow: bool = False,
    target_of: Callable[[str], str | None] = link_target,
) -> str | None:
    """The absolute path without links in its folders, or with `follow` in its name either.

    None for a descriptor or an open file.
    """
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    text = os.fsdecode(path)
    if not os.path.isabs(text):
        text = os.path.join(os.getcwd() if dir_fd is None else path_of(dir_fd), text)
    drive, rest = os.path.splitdrive(text)
    resolved, hops = drive + os.sep, 0
    pending = [part for part in reversed(rest.split(os.sep)) if part]
    while pending:
        step = os.path.normpath(os.path.join(resolved, pending.pop()))
        target = target_of(step) if (pending or follow) and hops < _MAX_LINKS else None
        if target is None:
            resolved = step
            continue
        hops += 1
        resolved = drive + os.sep if os.path.isabs(target) else resolved
        pending += (part for part in reversed(target.split(os.sep)) if part)
    return resolved


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return _readlink(f"/proc/self/fd/{descriptor}")


def with_parents(full: str) -> Iterator[str]:
    while full != (parent := os.path.dirname(full)):
        yield full
        full = parent


def exists(full: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(_lstat(full))
    return False


def is_folder(full: str) -> bool:
    with suppress(OSError, ValueError):
        return stat.S_ISDIR(_lstat(full).st_mode)
    return False


def names_a_stream(path: Any) -> bool:
    name = os.fsdecode(path)
    return name.startswith(("/dev/", "/proc/")) and not name.startswith("/dev/shm/")


def is_inside(full: str, folder: str) -> bool:
    return full == folder or full.startswith(folder.rstrip(os.sep) + os.sep)


def walk(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below a folder, parents first, without following links."""
    with suppress(OSError):
        for name in _listdir(folder):
            with suppress(OSError):
                facts = _lstat(path := os.path.join(folder, name))
                yield path, facts
                if stat.S_ISDIR(facts.st_mode):
                    yield from walk(path)
