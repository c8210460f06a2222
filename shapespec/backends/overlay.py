"""A scratch folder that takes the writes which must not reach the user's files.

Once a path is diverted, Python code that opens, lists, renames or deletes it sees the scratch
copy, or no file where there is none. This is a guard and no sandbox: C code and other programs
see the real files.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import stat
import tempfile
from typing import Any

from shapespec.backends import real_paths
from shapespec.backends.session import Session
from shapespec.report.locations import display_path

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MAX_LOCK_BYTES = 256
_MAX_APPEND_COPY = 64 << 20

# The real ones, bound before any patch.
_lstat, _stat, _unlink, _listdir = os.lstat, os.stat, os.unlink, os.listdir
_open, _scandir, _replace = io.open, os.scandir, os.replace


def overlay_of(session: Session) -> Overlay:
    """The session's overlay, which starts when it is first needed."""
    if session.overlay is None:
        session.overlay = Overlay(session)
    found: Overlay = session.overlay
    return found


class Overlay:
    def __init__(self, session: Session) -> None:
        self.protects = False  # whether files from before the run are diverted when written to
        self.created: set[str] = set()
        self.diverted: set[str] = set()
        self._session = session
        self._root = os.path.realpath(session.scratch or tempfile.mkdtemp(prefix="shapespec-"))
        self._caches = real_paths.cache_folders()
        self._project = os.getcwd() + os.sep
        patches = session.patches
        if session.scratch is None:
            patches.callback(self._remove_scratch, os.getpid())
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)
        for names, around in (
            (("open",), self._os_open),
            (("remove", "unlink", "rmdir"), self._delete),
            (("rename", "replace"), self._rename),
            (("stat", "lstat", "access", "chmod", "utime", "readlink"), self._look),
            (("mkdir",), self._make_folder),
            (("truncate",), self._truncate),
            (("symlink", "link"), self._link),
            (("listdir",), self._listdir),
            (("scandir",), self._scandir),
        ):
            for name in names:
                patches.wrap(os, name, around)
        patches.wrap(shutil, "rmtree", self._delete_tree)
        patches.wrap(shutil, "copyfile", self._copy)
        patches.when_imported(
            "sqlite3", lambda module: patches.wrap(module, "connect", self._connect)
        )

    def changes(self) -> tuple[set[str], set[str]]:
        return self.created, self.diverted

    def adopt(self, changes: tuple[set[str], set[str]]) -> None:
        """See the files as another rank has left them."""
        self.created |= changes[0]
        self.diverted |= changes[1]

    def for_reading(self, path: Any) -> Any:
        """Where a path's contents are."""
        full = real_paths.absolute(path) if self.diverted else None
        if full is not None and not self._is_diverted(full):
            full = os.path.realpath(full) if real_paths.is_link(full) else None
        return self._scratch(full) if full is not None and self._is_diverted(full) else path

    def for_writing(self, path: Any, *, keep: bool = False, limit: int | None = None) -> Any:
        """Where to write in place of a path. `keep` carries the old contents over."""
        full = real_paths.absolute(path)
        if full is None:
            return path
        if not self._is_diverted(full):
            full = real_paths.without_links(full)
        if self._is_diverted(full):
            source = scratch = self._scratch(full)
            if not real_paths.is_link(scratch):
                return scratch
            source = os.path.realpath(scratch)  # a renamed file still points at the original
            _unlink(scratch)
        elif self._is_protected(full) and stat.S_ISREG(_stat(full).st_mode):
            self._note(full, "overwritten")
            source, scratch = full, self.divert(full)
        else:
            if not real_paths.exists(full):
                self.created.add(full)
            return path
        with _open(source, "rb") as old, _open(scratch, "wb") as new:
            if keep and (limit is None or _stat(source).st_size <= limit):
                shutil.copyfileobj(old, new)
        return scratch

    def divert(self, path: Any) -> str:
        """From now on the path stands for a scratch file, which does not exist yet."""
        full = real_paths.absolute(path)
        assert full is not None
        scratch = self._scratch(full)
        if not self._is_diverted(full):
            _stat(os.path.dirname(full))  # a missing folder is an error of the script's
            os.makedirs(os.path.dirname(scratch), exist_ok=True)
            self.diverted.add(full)
        elif real_paths.is_link(scratch):
            _unlink(scratch)
        return scratch

    def _remove_scratch(self, owner: int) -> None:
        if os.getpid() == owner:  # and not a forked child that unwinds
            shutil.rmtree(self._root, ignore_errors=True)

    def _scratch(self, full: str) -> str:
        return os.path.join(self._root, full.replace(":", "").lstrip(os.sep))

    def _is_diverted(self, full: str) -> bool:
        return bool(self.diverted) and not self.diverted.isdisjoint(real_paths.with_parents(full))

    def _is_protected(self, full: str) -> bool:
        if (
            not self.protects
            or not real_paths.exists(full)
            or full.startswith((self._root, "/dev/", "/proc/"))
        ):
            return False
        if full in self.created or "__pycache__" in full.split(os.sep):
            return False
        if full.endswith(".lock") and _lstat(full).st_size <= _MAX_LOCK_BYTES:
            return False
        return not any(full.startswith(c) and not self._project.startswith(c) for c in self._caches)

    def _note(self, full: str, fate: str) -> None:
        self._session.assume(
            f"{display_path(full)} was kept as it is; a real run would have {fate} it"
        )

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is not None:  # it ends in `os.open`, with a path of its own
            path = file
        elif not isinstance(mode, str) or not set(mode) & set("wa+"):
            path = self.for_reading(file)
            if "x" in mode:
                self._notice_new(path)
        else:
            limit = _MAX_APPEND_COPY if "a" in mode and "+" not in mode else None
            path = self.for_writing(file, keep="w" not in mode, limit=limit)
        return original(path, mode, *args, **kwargs)

    def _os_open(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None:
            path = real_paths.absolute(path, kwargs["dir_fd"]) or path
        if flags & os.O_EXCL or not flags & _WRITE_FLAGS:
            path = self.for_reading(path)
            if flags & os.O_CREAT:
                self._notice_new(path)
        else:
            path = self.for_writing(path, keep=not flags & os.O_TRUNC)
        return original(path, flags, *args, **kwargs)

    def _notice_new(self, path: Any) -> None:
        if (full := real_paths.absolute(path)) is not None and not real_paths.exists(full):
            self.created.add(full)

    def _look(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self.diverted and kwargs.get("dir_fd") is None:
            full = real_paths.absolute(path)
            if full is not None and self._is_diverted(full):
                path = self._scratch(full)
        return original(path, *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        is_new = (
            not real_paths.exists(full)
            if (full := real_paths.absolute(path, kwargs.get("dir_fd")))
            else False
        )
        self._look(original, path, *args, **kwargs)
        if full is not None and is_new:
            self.created.add(full)

    def _truncate(self, original: Any, path: Any, length: int) -> None:
        original(self.for_writing(path, keep=length > 0), length)

    def _connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.for_writing(database, keep=True), *args, **kwargs)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        source = self.for_reading(src) if original.__name__ == "link" else src
        destination = self.divert(dst) if source is not src else self.for_reading(dst)
        if original.__name__ == "symlink":  # a new hard link is the old file itself
            self._notice_new(destination)
        original(source, destination, *args, **kwargs)

    def _copy(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        """A copy of a stand-in checkpoint must not land among real files."""
        if self.for_reading(src) is not src and os.path.isfile(src) and not os.path.isdir(dst):
            self.divert(dst)
        return original(src, dst, **kwargs)

    def _delete(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        full = real_paths.absolute(path, dir_fd)
        if full is not None and self._is_diverted(full):
            original(self._scratch(full))
        elif full is None or not self._is_protected(full):
            original(path, dir_fd=dir_fd)
        elif stat.S_ISDIR(_lstat(full).st_mode) != (original.__name__ == "rmdir"):
            original(path, dir_fd=dir_fd)  # the wrong kind of file, so this raises
        elif original.__name__ == "rmdir" and os.listdir(full):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        else:
            self._hide(full)

    def _delete_tree(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        full = real_paths.absolute(path, kwargs.get("dir_fd"))
        if full is None:
            original(path, *args, **kwargs)
        elif self._is_diverted(full):
            original(self._scratch(full), *args, **kwargs)
        elif self._is_protected(full) and stat.S_ISDIR(_lstat(full).st_mode):
            self._hide(full)
        else:
            # All that is in a folder which this run made is new, whoever wrote it.
            if full in self.created:
                self.created.update(real_paths.real_files(full))
            original(self._scratch(full), True)
            self.diverted -= {old for old in self.diverted if old.startswith(full + os.sep)}
            original(path, *args, **kwargs)

    def _hide(self, full: str) -> None:
        self._note(full, "deleted")
        shutil.rmtree(self.divert(full), ignore_errors=True)

    def _rename(self, original: Any, src: Any, dst: Any, **folders: int | None) -> None:
        source = real_paths.absolute(src, folders.get("src_dir_fd"))
        target = real_paths.absolute(dst, folders.get("dst_dir_fd"))
        if source is None or target is None or source == target:
            original(src, dst, **folders)
            return
        holds_diverted = any(old.startswith(source + os.sep) for old in self.diverted)
        ends = source, target
        if not holds_diverted and not any(
            self._is_diverted(p) or self._is_protected(p) for p in ends
        ):
            original(src, dst, **folders)
            self.created.add(target)
            return
        os.lstat(source)
        onto_folder = os.path.isdir(target) and not os.path.islink(target)
        if onto_folder and (os.listdir(target) or not os.path.isdir(source)):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), dst)
        if not self._is_diverted(target) and self._is_protected(target):
            self._note(target, "overwritten")
        if not self._is_diverted(source):
            self._take_over(source)
        _replace(self._scratch(source), self.divert(target))

    def _take_over(self, full: str) -> None:
        """Divert a file or folder with its contents: new files move, old ones are linked to."""
        scratch, is_old = self._scratch(full), self._is_protected(full)
        if is_old:
            self._note(full, "moved")
        if stat.S_ISDIR(_lstat(full).st_mode):
            os.makedirs(scratch, exist_ok=True)
            for name in _listdir(full):
                if os.path.join(full, name) not in self.diverted:
                    self._take_over(os.path.join(full, name))
        else:
            os.makedirs(os.path.dirname(scratch), exist_ok=True)
            move = shutil.move if full in self.created else os.symlink
            move(full, scratch)
        self.diverted.add(full)

    def _listdir(self, original: Any, path: Any = ".") -> Any:
        if not self.diverted or not isinstance(path, (str, os.PathLike)):
            return original(path)
        return [entry.name for entry in self._scandir(_scandir, path)]

    def _scandir(self, original: Any, path: Any = ".") -> Any:
        full = real_paths.absolute(path) if self.diverted else None
        if full is None:
            return original(path)
        if self._is_diverted(full):
            return original(self._scratch(full))
        names = {os.path.basename(p) for p in self.diverted if os.path.dirname(p) == full}
        if not names:
            return original(path)
        with original(path) as real, _scandir(self._scratch(full)) as scratch:
            kept = [entry for entry in real if entry.name not in names]
            return _Entries(kept + [entry for entry in scratch if entry.name in names])


class _Entries:
    """A list that can be used as `os.scandir`'s result is."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...
