"""Questions about the real file system, which the overlay's patches don't answer."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_LIBRARY_CACHES = ("huggingface", "torch", "triton", "jax", "matplotlib", "pip")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")

_lstat, _readlink, _scandir = os.lstat, os.readlink, os.scandir  # bound before any patch


def absolute(path: Any, dir_fd: int | None = None) -> str | None:
    """With links in its folders resolved. None for a descriptor or an open file."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    text = os.fsdecode(path)
    if dir_fd is not None and not os.path.isabs(text):
        text = os.path.join(_folder_of(dir_fd), text)
    folder, name = os.path.split(text.rstrip(os.sep) or text)
    if name in ("", ".", ".."):
        return without_links(text)
    return os.path.join(without_links(folder), name)


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return _readlink(f"/proc/self/fd/{descriptor}")


def without_links(path: str, hops: int = 40) -> str:
    """`os.path.realpath`, on the real files and not through the patched `os.lstat`."""
    resolved = ""
    for part in os.path.join(os.getcwd() if not os.path.isabs(path) else "", path).split(os.sep):
        resolved = os.path.normpath(os.path.join(resolved, part) if resolved else part + os.sep)
        if hops and is_link(resolved):
            link = os.path.join(os.path.dirname(resolved), _readlink(resolved))
            resolved = without_links(link, hops - 1)
    return resolved


def with_parents(full: str) -> Iterator[str]:
    while full != (parent := os.path.dirname(full)):
        yield full
        full = parent


def real_files(folder: str) -> Iterator[str]:
    with _scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            if entry.is_dir(follow_symlinks=False):
                yield from real_files(entry.path)


def exists(full: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(_lstat(full))
    return False


def is_link(full: str) -> bool:
    with suppress(OSError, ValueError):
        return stat.S_ISLNK(_lstat(full).st_mode)
    return False


def cache_folders() -> list[str]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [os.path.join(home, name) for name in _LIBRARY_CACHES]
    folders += [os.path.expanduser("~/.lightning/chunks")]
    folders += [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    return [os.path.realpath(folder) + os.sep for folder in folders]
