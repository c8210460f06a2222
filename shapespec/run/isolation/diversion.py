"""The file guard in Python, for where the kernel offers no overlay.

A diverted path stands for its copy in the scratch folder, or for no file where there is none.
Old files are diverted when the job changes them. New ones are real, so that every library and
program finds them, and are listed for `settling` to remove. Under Landlock no real file can be
made: a new one is diverted too, and a symbolic link shows it to other programs.

All processes of a run share this state through the journal. `file_hooks` shows it to Python code.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from contextlib import AbstractContextManager, suppress
from typing import Any

from shapespec.run.isolation.journal import Journal
from shapespec.run.isolation.policy import Policy
from shapespec.run.kernel import real_paths
from shapespec.run.kernel.real_paths import is_inside, with_parents

_MAX_LOCK_BYTES = 256
# A renamed old file is a link to the original. This start tells it from the script's own links.
_ALIAS = os.sep + "." + os.sep + "."

# The real ones, bound before any patch.
_lstat, _stat, _unlink, _listdir, _mkdir = os.lstat, os.stat, os.unlink, os.listdir, os.mkdir
_open, _replace, _symlink, _rmtree = open, os.replace, os.symlink, shutil.rmtree
_chmod, _link = os.chmod, os.link


class Diversion:
    def __init__(self, policy: Policy) -> None:
        self.protects = policy.level in ("landlock", "python")  # whether old files are diverted
        self.is_confined = policy.level == "landlock"
        self.created: set[str] = set()  # real files and folders that the job made
        self.diverted: set[str] = set()
        self.shown: set[str] = set()  # real links and folders that we made, for other programs
        self.copied: set[str] = set()  # those that began as a copy of an old file
        self.unsaved: set[str] = set()  # checkpoints without weights
        self.supplied: set[str] = set()  # what we put there for the job: weights and data
        self._policy, self._journal = policy, Journal(policy.folder)
        self._root = os.path.join(policy.folder, "files")

    def catch_up(self) -> None:
        """See the files as the other processes have left them."""
        with self._journal.thread_lock():
            for kind, *facts in self._journal.news():
                if kind in ("created", "diverted", "shown", "copied", "unsaved", "supplied"):
                    getattr(self, kind).add(facts[0])
                elif kind == "restored":
                    self.diverted = {p for p in self.diverted if not is_inside(p, facts[0])}
                elif kind == "removed":
                    self.created.discard(facts[0])
                elif kind == "moved":
                    for paths in (self.copied, self.unsaved):
                        inside = {path for path in paths if is_inside(path, facts[0])}
                        paths.discard(facts[1])
                        paths -= inside
                        paths |= {facts[1] + path.removeprefix(facts[0]) for path in inside}

    def locked(self) -> AbstractContextManager[None]:
        return self._journal.locked()

    def record(self, kind: str, *facts: str) -> None:
        self._journal.add(kind, *facts)
        self.catch_up()

    def resolve(self, path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str | None:
        """Through the links that the script sees, which may be in the scratch folder."""
        self.catch_up()
        full = real_paths.resolve(path, dir_fd, follow=follow, target_of=self._link_target)
        # The job may work inside a supplied folder, which has no place but the scratch folder.
        named = (full or "").removeprefix(self._root)
        return named if named != full and self.is_supplied(named) else full

    def place_of(self, full: str) -> str:
        return self.scratch(full) if self.is_diverted(full) else full

    def for_reading(self, path: Any, *, follow: bool = True) -> Any:
        """Where a path's contents are; the very same object if nothing about it has changed."""
        self.catch_up()
        full = self.resolve(path, follow=follow) if self.diverted else None
        if full is None:
            return path
        if self.is_diverted(full):
            return self.alias_target(self.scratch(full)) or self.scratch(full)
        return path if full == real_paths.resolve(path, follow=follow) else full

    def for_writing(self, path: Any, *, keep: bool = False, limit: int | None = None) -> Any:
        """Where to write in place of a path. `keep` carries old contents of up to `limit` over."""
        full = self.resolve(path, follow=True)
        if full is None or real_paths.names_a_stream(path) or is_inside(full, self._policy.folder):
            return path
        with self.locked():
            self.catch_up()
            scratch = self.scratch(full)
            if self.is_diverted(full):
                if (source := self.alias_target(scratch)) is None:
                    self.show(full)
                    return scratch
                _unlink(scratch)
            elif self.is_protected(full) and stat.S_ISREG(_lstat(full).st_mode):
                self._note(full, "overwritten")
                source = full
                self._make_room(full)
            else:
                return self.for_creating(path, follow=True)
            with _open(source, "rb") as old, _open(scratch, "wb") as new:
                if keep and (limit is None or _stat(source).st_size <= limit):
                    shutil.copyfileobj(old, new)
            _chmod(scratch, _stat(source).st_mode | stat.S_IWUSR)
            self._divert(full)
            self.record("copied", full)
            return scratch

    def for_creating(self, path: Any, *, follow: bool = False, is_folder: bool = False) -> Any:
        """Where to make a new entry, which is listed first in case we are killed meanwhile."""
        full = self.resolve(path, follow=follow)
        if full is None or self._is_ours(full):
            return path
        if not self.is_diverted(full) and not real_paths.exists(full):
            if is_folder or self._may_write(full):
                self.record("created", full)
            elif real_paths.is_folder(os.path.dirname(full)):
                self._divert(full)
        if not is_folder:
            self.show(full)
        return self.for_reading(path, follow=follow)

    def divert(self, path: Any, *, follow: bool = True) -> str:
        """From now on the path stands for a scratch file, which the caller is to write."""
        full = self.resolve(path, follow=follow)
        assert full is not None
        return self._divert(full)

    def skip_save(self, path: Any) -> str:
        """Like `divert`, for a file that is never to be kept."""
        full = self.resolve(path, follow=True)
        assert full is not None
        scratch = self._divert(full)
        self.record("unsaved", full)
        self.show(full)
        return scratch

    def supply(self, full: str, made: str) -> None:
        """Let the job find a file or folder that we made. No real entry ever shows it."""
        with self.locked():
            _replace(made, self._make_room(full))
            self.record("supplied", full)
            self.record("diverted", full)

    def is_supplied(self, full: str) -> bool:
        return bool(self.supplied) and not self.supplied.isdisjoint(with_parents(full))

    def show(self, full: str, *, always: bool = False) -> None:
        """Let other programs find a diverted file or folder that has no real one in its way."""
        if not (self.is_confined or always) or not self.is_diverted(full) or self.is_supplied(full):
            return
        scratch = self.scratch(full)
        if not real_paths.exists(full) and real_paths.is_folder(os.path.dirname(scratch)):
            self.show(os.path.dirname(full), always=True)
            self.record("shown", full)
            with suppress(OSError):
                _mkdir(full) if real_paths.is_folder(scratch) else _symlink(scratch, full)

    def scratch(self, full: str) -> str:
        drive, rest = os.path.splitdrive(full)
        return os.path.join(self._root, drive.replace(":", ""), rest.lstrip(os.sep))

    def is_diverted(self, full: str) -> bool:
        return bool(self.diverted) and not self.diverted.isdisjoint(with_parents(full))

    def is_protected(self, full: str) -> bool:
        """Whether this is a real file or folder that must stay as it is."""
        if not self.protects or not real_paths.exists(full) or self._is_ours(full):
            return False
        if self.is_confined:
            return not self._may_write(full) or not (self.is_new(full) or self._is_harmless(full))
        return not (self.is_new(full) or self._is_harmless(full))

    def is_new(self, full: str) -> bool:
        """All that is in a folder which the job made is new, whoever wrote it."""
        return not self.created.isdisjoint(with_parents(full)) or full in self.shown

    def hide(self, full: str) -> None:
        """Make an old file or folder look deleted."""
        self._note(full, "deleted")
        if real_paths.is_folder(scratch := self._divert(full)):
            _rmtree(scratch)

    def revive(self, full: str) -> bool:
        """Make a hidden folder the real one again, and hide its entries, so that C code agrees."""
        hidden = full in self.diverted and not real_paths.exists(self.scratch(full))
        if not hidden or not real_paths.is_folder(full) or self.is_diverted(os.path.dirname(full)):
            return False
        _mkdir(self.scratch(full))
        self.record("restored", full)
        for name in _listdir(full):
            self.record("diverted", os.path.join(full, name))
        return True

    def is_touched(self, full: str) -> bool:
        """Whether moving or replacing this would involve old files or scratch ones."""
        if self.is_diverted(full) or self.is_protected(full) or not self._may_write(full):
            return True
        return real_paths.is_folder(full) and any(is_inside(p, full) for p in list(self.diverted))

    def move(self, source: str, target: str) -> None:
        """Rename inside the scratch folder."""
        is_folder = stat.S_ISDIR(_lstat(self.place_of(source)).st_mode)
        if not stat.S_ISDIR(_stat(self.place_of(os.path.dirname(target))).st_mode):
            raise _error(errno.ENOTDIR, target)
        if is_inside(target, source):
            raise _error(errno.EINVAL, target)
        if real_paths.is_folder(self.place_of(target)):
            if is_inside(source, target) or (is_folder and os.listdir(target)):
                raise _error(errno.ENOTEMPTY, target)
            if not is_folder:
                raise _error(errno.EISDIR, target)
        elif is_folder and real_paths.exists(self.place_of(target)):
            raise _error(errno.ENOTDIR, target)
        if not self.is_diverted(target) and self.is_protected(target):
            self._note(target, "overwritten")
        if not self.is_diverted(source):
            if self.is_protected(source):
                self._note(source, "moved")
            self._take_over(source)
        if real_paths.is_folder(self.scratch(target)):
            _rmtree(self.scratch(target))  # it holds only the way to entries that are hidden
        _replace(self.scratch(source), self._divert(target))
        self.record("moved", source, target)
        self.show(target)
        for place, _ in real_paths.walk(self.scratch(target)) if self.is_confined else ():
            self.show(target + place.removeprefix(self.scratch(target)))

    def link(self, source: str, target: str) -> None:
        """A second name for an old or a diverted file. An old one's can't change the original."""
        if stat.S_ISDIR(_lstat(place := self.place_of(source)).st_mode):
            raise _error(errno.EPERM, source)
        if real_paths.exists(self.place_of(target)):
            raise _error(errno.EEXIST, target)
        if self.is_diverted(source):
            _link(place, self._divert(target), follow_symlinks=False)
        else:
            self.make_alias(source, self._divert(target))
        self.show(target)

    def make_alias(self, source: str, scratch: str) -> None:
        """The job reads the old file through it, and writes to a copy."""
        _symlink(_ALIAS + source, scratch)

    def alias_target(self, scratch: str) -> str | None:
        """The old file that a scratch file stands for, since the job renamed it."""
        target = real_paths.link_target(scratch) or ""
        return target.removeprefix(_ALIAS) if target.startswith(_ALIAS) else None

    def _take_over(self, full: str) -> None:
        """Divert a file or folder with its contents: new files move, old ones are linked to."""
        scratch = self._make_room(full)
        if real_paths.is_folder(full):
            with suppress(FileExistsError):
                _mkdir(scratch)
            for entry in (os.path.join(full, name) for name in _listdir(full)):
                if entry not in self.diverted:
                    self._take_over(entry)
        elif (target := real_paths.link_target(full)) is not None:
            _symlink(target, scratch)
        elif full in self.created and self._may_write(full):
            shutil.move(full, scratch)
        else:
            self.make_alias(full, scratch)
        self.record("diverted", full)

    def _divert(self, full: str) -> str:
        scratch = self.scratch(full)
        if not self.is_diverted(full):
            if not stat.S_ISDIR(_stat(os.path.dirname(full)).st_mode):  # the script's own error
                raise _error(errno.ENOTDIR, full)
            self._make_room(full)
            self.record("diverted", full)
        elif self.alias_target(scratch):
            _unlink(scratch)
        return scratch

    def _make_room(self, full: str) -> str:
        os.makedirs(os.path.dirname(scratch := self.scratch(full)), exist_ok=True)
        return scratch

    def _is_ours(self, full: str) -> bool:
        return is_inside(full, self._policy.folder) or real_paths.names_a_stream(full)

    def _may_write(self, full: str) -> bool:
        """Whether the kernel allows it."""
        writable = self._policy.folder, "/dev/shm", *self._policy.caches.downloads
        return not self.is_confined or any(is_inside(full, folder) for folder in writable)

    def _is_harmless(self, full: str) -> bool:
        is_lock = full.endswith(".lock") and _lstat(full).st_size <= _MAX_LOCK_BYTES
        return is_lock or self._policy.caches.holds(full)

    def _link_target(self, full: str) -> str | None:
        target = real_paths.link_target(self.place_of(full))
        return None if target is None or target.startswith(_ALIAS) else target

    def _note(self, full: str, fate: str) -> None:
        if not self.is_new(full) and not self._is_harmless(full):
            self.record("spared", full, fate)


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
