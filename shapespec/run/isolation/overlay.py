"""A scratch folder that takes the writes which must not reach the user's files.

Once a path is diverted, it stands for its scratch copy, or for no file where there is none.
`file_hooks` shows this view to Python code.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from typing import Any

from shapespec.report.locations import display_path
from shapespec.run.isolation import real_paths
from shapespec.run.session import Session

_MAX_LOCK_BYTES = 256
# A renamed old file is a link to the original. This start tells it from the script's own links.
_ALIAS = os.sep + "." + os.sep + "."

# The real ones, bound before any patch.
_lstat, _stat, _unlink, _listdir, _mkdir = os.lstat, os.stat, os.unlink, os.listdir, os.mkdir
_open, _replace, _symlink, _rmtree = open, os.replace, os.symlink, shutil.rmtree


class Overlay:
    def __init__(self, session: Session) -> None:
        self.protects = False  # whether files from before the run are diverted when written to
        self.created: set[str] = set()
        self.diverted: set[str] = set()
        self._session = session
        self._root = os.path.realpath(session.scratch or tempfile.mkdtemp(prefix="shapespec-"))
        self._caches = real_paths.cache_folders()
        # Ranks keep their notes beside the scratch folder that they share.
        self._own = os.path.dirname(self._root) if session.scratch else self._root
        self._project = os.getcwd() + os.sep
        if session.scratch is None:
            session.patches.callback(self._remove_scratch, os.getpid())

    def changes(self) -> tuple[set[str], set[str]]:
        return self.created, self.diverted

    def adopt(self, changes: tuple[set[str], set[str]]) -> None:
        """See the files as another rank has left them."""
        self.created |= changes[0]
        self.diverted |= changes[1]

    def resolve(self, path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str | None:
        """Through the links that the script sees, which may be in the scratch folder."""
        return real_paths.resolve(path, dir_fd, follow=follow, target_of=self._link_target)

    def place_of(self, full: str) -> str:
        return self.scratch(full) if self.is_diverted(full) else full

    def for_reading(self, path: Any, *, follow: bool = True) -> Any:
        """Where a path's contents are; the very same object if nothing about it has changed."""
        full = self.resolve(path, follow=follow) if self.diverted else None
        if full is None:
            return path
        if self.is_diverted(full):
            return self._alias_target(self.scratch(full)) or self.scratch(full)
        return path if full == real_paths.resolve(path, follow=follow) else full

    def for_writing(self, path: Any, *, keep: bool = False, limit: int | None = None) -> Any:
        """Where to write in place of a path. `keep` carries old contents of up to `limit` over."""
        full = self.resolve(path, follow=True)
        if full is None:
            return path
        if self.is_diverted(full):
            scratch = self.scratch(full)
            if (source := self._alias_target(scratch)) is None:
                return scratch
            _unlink(scratch)
        elif self.is_protected(full) and stat.S_ISREG(_stat(full).st_mode):
            self._note(full, "overwritten")
            source, scratch = full, self._divert(full)
        else:
            self.notice_new(full)
            return self.for_reading(path)
        with _open(source, "rb") as old, _open(scratch, "wb") as new:
            if keep and (limit is None or _stat(source).st_size <= limit):
                shutil.copyfileobj(old, new)
        return scratch

    def divert(self, path: Any, *, follow: bool = True) -> str:
        """From now on the path stands for a scratch file, which the caller is to write."""
        full = self.resolve(path, follow=follow)
        assert full is not None
        return self._divert(full)

    def notice_new(self, full: str | None) -> None:
        if full is not None and not real_paths.exists(full):
            self.created.add(full)

    def scratch(self, full: str) -> str:
        return os.path.join(self._root, full.replace(":", "").lstrip(os.sep))

    def is_diverted(self, full: str) -> bool:
        return bool(self.diverted) and not self.diverted.isdisjoint(real_paths.with_parents(full))

    def is_protected(self, full: str) -> bool:
        """Whether this is a real file or folder from before the run that is to be kept."""
        if not self.protects or not real_paths.exists(full):
            return False
        # All that is in a folder which this run made is new, whoever wrote it.
        if not self.created.isdisjoint(real_paths.with_parents(full)):
            return False
        if full.startswith((self._own, "/dev/", "/proc/")) or "__pycache__" in full.split(os.sep):
            return False
        if full.endswith(".lock") and _lstat(full).st_size <= _MAX_LOCK_BYTES:
            return False
        return not any(full.startswith(c) and not self._project.startswith(c) for c in self._caches)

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
        self.forget_below(full)
        self.diverted.discard(full)
        self.diverted.update(os.path.join(full, name) for name in _listdir(full))
        return True

    def forget_below(self, full: str) -> None:
        self.diverted -= {path for path in self.diverted if path.startswith(full + os.sep)}

    def is_touched(self, full: str) -> bool:
        """Whether moving or replacing this would involve old files or scratch ones."""
        holds_diverted = any(path.startswith(full + os.sep) for path in self.diverted)
        return holds_diverted or self.is_diverted(full) or self.is_protected(full)

    def move(self, source: str, target: str) -> None:
        """Rename inside the scratch folder."""
        _lstat(self.place_of(source))
        onto_folder = real_paths.is_folder(self.place_of(target))
        if onto_folder and (os.listdir(target) or not real_paths.is_folder(self.place_of(source))):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target)
        if not self.is_diverted(target) and self.is_protected(target):
            self._note(target, "overwritten")
        if not self.is_diverted(source):
            if self.is_protected(source):
                self._note(source, "moved")
            self._take_over(source)
        _replace(self.scratch(source), self._divert(target))

    def _take_over(self, full: str) -> None:
        """Divert a file or folder with its contents: new files move, old ones are linked to."""
        scratch = self.scratch(full)
        is_folder = real_paths.is_folder(full)
        os.makedirs(scratch if is_folder else os.path.dirname(scratch), exist_ok=True)
        if is_folder:
            for entry in (os.path.join(full, name) for name in _listdir(full)):
                if entry not in self.diverted:
                    self._take_over(entry)
        elif (target := real_paths.link_target(full)) is not None:
            _symlink(target, scratch)
        elif not self.created.isdisjoint(real_paths.with_parents(full)):
            shutil.move(full, scratch)
        else:
            _symlink(_ALIAS + full, scratch)
        self.diverted.add(full)

    def _divert(self, full: str) -> str:
        scratch = self.scratch(full)
        if not self.is_diverted(full):
            _stat(os.path.dirname(full))  # a missing folder is an error of the script's
            os.makedirs(os.path.dirname(scratch), exist_ok=True)
            self.diverted.add(full)
        elif self._alias_target(scratch):
            _unlink(scratch)
        return scratch

    def _link_target(self, full: str) -> str | None:
        target = real_paths.link_target(self.place_of(full))
        return None if target is None or target.startswith(_ALIAS) else target

    def _alias_target(self, scratch: str) -> str | None:
        target = real_paths.link_target(scratch) or ""
        return target.removeprefix(_ALIAS) if target.startswith(_ALIAS) else None

    def _remove_scratch(self, owner: int) -> None:
        if os.getpid() == owner:  # and not a forked child that unwinds
            _rmtree(self._root, ignore_errors=True)

    def _note(self, full: str, fate: str) -> None:
        name = display_path(full)
        self._session.assume(f"{name} was kept as it is; a real run would have {fate} it")
