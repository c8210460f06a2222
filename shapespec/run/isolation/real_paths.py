"""Questions about the real file system, which the overlay's patches don't answer."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_MAX_LINKS = 40
_LIBRARY_CACHES = ("huggingface", "torch", "triton", "jax", "matplotlib", "pip")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")

_lstat, _readlink = os.lstat, os.readlink  # bound before any patch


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
        text = os.path.join(os.getcwd() if dir_fd is None else _folder_of(dir_fd), text)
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


def _folder_of(descriptor: int) -> str:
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


def cache_folders() -> list[str]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [os.path.join(home, name) for name in _LIBRARY_CACHES]
    folders += [os.path.expanduser("~/.lightning/chunks")]
    folders += [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    return [os.path.realpath(folder) + os.sep for folder in folders]
