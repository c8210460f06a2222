"""Whether a job would pick up its own checkpoint, and the files on which to start it again.

Until its first step, we note each path that the job looks for in vain and each folder that it
lists. If a save then changes one of them, a second start would see it. A finished job has nothing
left to train, so the files are set aside as they were after its first save, and put back for the
restart. A whole run takes the last save that a step followed, so that both ends are tried.
"""

from __future__ import annotations

import ast
import os
import pathlib
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from shapespec.report.locations import is_user_file, user_location
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.policy import Policy
from shapespec.run.job import loops
from shapespec.run.job.open_files import Opened, on_open
from shapespec.run.kernel.real_paths import is_inside
from shapespec.run.kernel.session import Session

Original = Callable[..., Any]

_MAX_PATHS, _MAX_ENTRIES = 256, 2000
_MAX_BYTES = 256 << 20
_NOT_LOOKING = ("<module>", "makedirs", "mkdir", "realpath", "resolve", "rmtree")
_NOT_FOR_THE_JOB = ("importlib", "linecache", "tempfile", "shapespec.report")
_TRANSPARENT = ("shapespec", "numpy", "fsspec")  # they look for just the path that they are given
_ABOUT_CHECKPOINTS = re.compile("checkpoint|ckpt|resum|restor|load_state|epath", re.IGNORECASE)


class Remembered:
    """Saves that an integration keeps in memory, as `session.extension(Remembered)`."""

    def __init__(self, session: Session) -> None:
        self.is_restart = self.was_read = False
        self._budget = session.budget
        self._sought: set[str] = set()
        self._first: dict[str, object] = {}

    def seek(self, folder: str) -> object | None:
        """The job asks for a folder's latest checkpoint. On a restart, the first that it saved."""
        if not self._budget.position:
            self._sought.add(folder)
        return self._first.get(folder) if self.is_restart else None

    def note_save(self, folder: str, checkpoint: object) -> None:
        self._first.setdefault(folder, checkpoint)

    def awaiting_restart(self) -> set[str]:
        return self._sought & self._first.keys()


class Checkpoints:
    def __init__(self, session: Session, restart_with: Sequence[str] | None = None) -> None:
        """A job that resumes by a flag looks for nothing, so then every save counts."""
        self._named = [os.path.abspath(word.rpartition("=")[2]) for word in restart_with or ()]
        self.is_starting = True  # until the job's first step
        self._first_step = 0.0
        self._was_read = False  # by the second start
        self._remembered = session.extension(Remembered)
        self._files = files_of(session)
        self._is_whole = session.budget.is_whole
        self._sought: dict[str, frozenset[str] | None] = {}  # with what was there at the first step
        self.picked_up: list[str] = []  # set for the restart, after our own copying
        self._early: list[tuple[str, str]] = []
        self._writes = self._saves_seen = self._copies = 0
        patches = session.patches
        if restart_with is not None:
            self._files.on_save.append(self._note_save)
        patches.wrap(os, "stat", self._look)
        for owner, name in ((os, "listdir"), (os, "scandir"), (pathlib.Path, "glob")):
            patches.wrap(owner, name, self._list)
        on_open(session, self._note_open)

    def note_step(self, *, may_copy: bool) -> None:
        if self.is_starting:
            self.is_starting, self._first_step = False, time.time()
            self._sought = {path: _entries(path) for path in self._sought}
            self._saves_seen = self._saves
        elif self._saves > self._saves_seen and may_copy and (self._is_whole or not self._early):
            self._early = self._set_aside(self._new_paths())
            self._saves_seen = self._saves

    def awaiting_restart(self) -> list[str]:
        """What this rank has saved, and would find."""
        has_saved = bool(self._early) or self._saves > self._saves_seen
        paths = self._new_paths() if has_saved and not self.is_starting else []
        return [*paths, *(path for path, _ in self._early), *self._remembered.awaiting_restart()]

    @property
    def was_read(self) -> bool:
        return self._was_read or self._remembered.was_read

    def rewind(self) -> Callable[[], None]:
        """Put the files back as they were after the first save. Returns what undoes this."""
        early = dict(self._early)
        is_early = all(_is_among(path, early) for path in self._named if self._is_saved(path))
        last = self._set_aside(self._new_paths()) if early and is_early else []
        if not last:
            return lambda: None
        self._replace_by(self._early)
        return lambda: self._replace_by(last)

    def _is_saved(self, path: str) -> bool:
        return os.path.exists(path) and any(is_inside(path, new) for new in self._new_paths())

    def _note_save(self, path: str | os.PathLike[str]) -> None:
        """Its folder counts as sought, or the one above that if the save has a folder to itself."""
        if self.is_starting or self.picked_up or len(self._sought) >= _MAX_PATHS:
            return
        folder = os.path.dirname(os.path.abspath(path))
        if is_inside(folder, self._files.policy.folder):  # one of our own copies
            return
        if folder not in (*self._sought, os.getcwd()) and not _is_older(folder, self._first_step):
            folder = os.path.dirname(folder)
        if folder not in self._sought:
            self._sought[folder] = _older_entries(folder, self._first_step)

    @property
    def _saves(self) -> int:
        return self._files.saves + self._writes

    def _new_paths(self) -> list[str]:
        found = []
        for path, before in self._sought.items():
            if (now := _entries(path)) is not None:
                added = sorted(now - (before or frozenset()))
                found += [path] if before is None else [os.path.join(path, n) for n in added]
        return [
            p for p in dict.fromkeys(found) if not any(p != q and is_inside(p, q) for q in found)
        ]

    def _set_aside(self, paths: list[str]) -> list[tuple[str, str]]:
        if self._files.policy.keep_files:
            return []
        copies = []
        try:
            if sum(map(_size, paths)) > _MAX_BYTES:
                return []
            for path in paths:
                self._copies += 1
                name = f"checkpoint-{os.getpid()}-{self._copies}"
                copies.append((path, os.path.join(self._files.policy.folder, name)))
                _copy(*copies[-1])
        except OSError:  # it is still being written
            return []
        return copies

    def _replace_by(self, copies: list[tuple[str, str]]) -> None:
        for path in self._new_paths():
            with suppress(OSError):
                is_folder = os.path.isdir(path) and not os.path.islink(path)
                shutil.rmtree(path) if is_folder else os.remove(path)
        for path, copy in copies:
            with suppress(OSError):
                _copy(copy, path)

    def _seek(self, path: object) -> None:
        if isinstance(path, str | os.PathLike) and len(self._sought) < _MAX_PATHS:
            self.is_starting = False  # telling the user's files from others lists folders too
            with suppress(OSError, TypeError):
                full = os.path.join(os.getcwd(), os.fspath(path))
                full = os.path.normpath(full)
                if _may_hold_checkpoint(full, self._files.policy) and not _only_makes_folder():
                    self._sought[full] = None
            self.is_starting = True

    def _look(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except FileNotFoundError:
            if self.is_starting and kwargs.get("dir_fd") is None:
                self._seek(path)
            raise

    def _list(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_starting:
            self._seek(args[0] if args else kwargs.get("path", "."))
        return original(*args, **kwargs)

    def _note_open(self, event: Opened) -> None:
        file, mode, opened = event
        if opened is None:
            if self.is_starting:
                self._seek(file)
        elif "r" not in mode:  # by name or, as after `mkstemp`, by number; a pipe can't seek
            self._writes += "b" in mode and not self.is_starting and opened.seekable()
            if "b" in mode and isinstance(file, str | os.PathLike):
                self._files.note_save(file)
        elif self.picked_up and isinstance(file, str | os.PathLike):
            full = os.path.abspath(file)
            self._was_read |= any(path in full for path in self.picked_up)  # or its stand-in


def _is_among(path: str, copies: dict[str, str]) -> bool:
    places = (copy + path.removeprefix(own) for own, copy in copies.items() if is_inside(path, own))
    return any(map(os.path.exists, places))


def _may_hold_checkpoint(path: str, policy: Policy) -> bool:
    """A library that is being imported looks for many files, and none is a checkpoint."""
    if is_inside(path, policy.folder) or path.startswith(("/proc/", "/sys/", "/etc/")):
        return False
    if policy.caches.holds(path) or not is_user_file(os.path.join(path, "_")):
        return False
    frame: FrameType | None = sys._getframe(3)
    is_direct, is_named = True, False
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if function in _NOT_LOOKING or module.startswith(_NOT_FOR_THE_JOB):
            return False
        is_direct &= module.partition(".")[0] in (*sys.stdlib_module_names, *_TRANSPARENT)
        is_named |= bool(_ABOUT_CHECKPOINTS.search(f"{module} {function}"))
        frame = frame.f_back
    return is_direct or is_named


def _only_makes_folder() -> bool:
    """Whether the user's line is that of `if not exists(folder): makedirs(folder)`."""
    file, line = user_location()
    match loops.statements_around(file or "", line or 0)[-1]:
        case ast.If(body=body, orelse=[]):
            calls = {loops.called(getattr(statement, "value", statement)) for statement in body}
            return not calls.isdisjoint({"makedirs", "mkdir"}) and None not in calls
    return False


def _entries(path: str) -> frozenset[str] | None:
    """None if nothing is there."""
    try:
        return frozenset(os.listdir(path)[:_MAX_ENTRIES])
    except NotADirectoryError:
        return frozenset() if os.path.exists(path) else None
    except OSError:
        return None


def _older_entries(folder: str, moment: float) -> frozenset[str]:
    names = _entries(folder) or ()
    return frozenset(name for name in names if _is_older(os.path.join(folder, name), moment))


def _is_older(path: str, moment: float) -> bool:
    """A folder counts as old if anything in it is."""
    with suppress(OSError):
        if os.lstat(path).st_mtime < moment:
            return True
    return not os.path.islink(path) and bool(_older_entries(path, moment))


def _size(path: str) -> int:
    if os.path.isdir(path) and not os.path.islink(path):
        return sum(_size(os.path.join(path, name)) for name in os.listdir(path))
    return os.lstat(path).st_size


def _copy(source: str, target: str) -> None:
    """Through Python's own functions, which see the files as the job does."""
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
    elif os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            _copy(os.path.join(source, name), os.path.join(target, name))
    else:
        with open(source, "rb") as old, open(target, "wb") as new:
            shutil.copyfileobj(old, new)
        facts = os.stat(source)
        os.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))
