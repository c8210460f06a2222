"""Having the kernel refuse every change to a file outside a few folders.

Landlock needs no privileges, and holds for every program that this process starts. New folders
and symbolic links are allowed anywhere: they harm no old file, and through them other programs see
the new files that `diversion` keeps in the scratch folder.
"""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from shapespec.run.isolation import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_FOLDER, _REMOVE_FILE = 1 << 1, 1 << 4, 1 << 5
_MAKE_FILE, _MOVE, _TRUNCATE = 1 << 8, 1 << 13, 1 << 14
_CONTENTS = _WRITE_FILE | _TRUNCATE
_ALL = _CONTENTS | _REMOVE_FOLDER | _REMOVE_FILE | _MAKE_FILE | _MOVE
_MIN_VERSION = 3  # Linux 6.2; before it, any program could truncate a file


def restrict_writes(writable: Iterable[str]) -> None:
    """Raises `OSError` where the kernel can't."""
    if linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) < _MIN_VERSION:
        raise OSError("this kernel's Landlock can't refuse a truncation")
    ruleset = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", _ALL), 8, 0)
    try:
        for folder in (*writable, "/dev/shm"):
            _allow(ruleset, folder, _ALL)
        for path in ("/dev", "/proc", "/proc/self/fd/1", "/proc/self/fd/2"):
            _allow(ruleset, path, _CONTENTS)
        linux.forgo_new_privileges()
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # it is missing, or a pipe, which needs no rule
        descriptor = os.open(path, os.O_PATH)
        try:
            rights &= _ALL if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _CONTENTS
            rule = struct.pack("=Qi", rights, descriptor)
            linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        finally:
            os.close(descriptor)
