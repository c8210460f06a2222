"""Showing the overlay to Python code that opens, lists, renames or deletes files.

This is a guard and no sandbox: other programs, and C code not named here, see the real files.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import stat
import sys
from functools import partial, reduce
from typing import Any

from shapespec.core.errors import UnsupportedError
from shapespec.run.isolation import real_paths
from shapespec.run.isolation.overlay import Overlay
from shapespec.run.session import Session, current_session

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MAX_APPEND_COPY = 64 << 20
_real_open, _scandir = io.open, os.scandir

# Modules that keep `open` under a name of their own.
_OPEN_ALIASES = {"bz2": "_builtin_open", "tarfile": "bltn_open"}
# Writers in C or Rust: the function, and the position and name of its path.
_NATIVE_WRITERS = {
    "cv2": ("imwrite", 0, "filename"),
    "pandas": ("DataFrame.to_parquet", 1, "path"),
    "pyarrow.parquet": ("ParquetWriter.__init__", 1, "where"),
    "tokenizers": ("Tokenizer.save", 1, "path"),
}


def overlay_of(session: Session) -> Overlay:
    """The session's overlay, which starts when it is first needed."""
    if session.overlay is None:
        session.overlay = Overlay(session)
        _Hooks(session.overlay).install(session)
    found: Overlay = session.overlay
    return found


def refuse_other_writes(overlay: Overlay) -> None:
    """For the rest of the process, stop what slips past the hooks or comes after the run.

    Python can't remove an audit hook, so this is only for a process that ends with the run.
    """

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if not args[2] & _WRITE_FLAGS or args[2] & os.O_EXCL:
                return
            paths = [real_paths.resolve(args[0], follow=True)]
        elif event in ("os.remove", "os.rmdir"):
            paths = [real_paths.resolve(args[0], None if args[1] == -1 else args[1])]
        elif event == "os.rename" and args[2:] == (-1, -1):
            paths = [real_paths.resolve(path) for path in args[:2]]
        else:
            return
        for full in paths:
            if full and overlay.is_protected(full) and not _is_device(full):
                _refuse(full)

    sys.addaudithook(audit)


def _is_device(full: str) -> bool:
    mode = os.lstat(full).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or stat.S_ISSOCK(mode)


def _refuse(full: str) -> None:
    message = f"{full} was there before the run, and this write to it can't be diverted"
    if (session := current_session()) is not None:
        session.give_up(UnsupportedError(message), "move the file away, or pass --allow-overwrite")
    raise PermissionError(errno.EACCES, message)


class _Hooks:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def install(self, session: Session) -> None:
        patches = session.patches
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)
        for names, around in (
            (("open",), self._os_open),
            (("remove", "unlink", "rmdir"), self._delete),
            (("rename", "replace"), self._rename),
            (("stat", "lstat", "access", "readlink", "listxattr", "getxattr"), self._look),
            (("chmod", "utime", "setxattr"), self._change_metadata),
            (("mkdir",), self._make_folder),
            (("truncate",), self._truncate),
            (("symlink",), self._symlink),
            (("link",), self._hard_link),
            (("listdir",), self._listdir),
            (("scandir",), self._scandir),
        ):
            for name in filter(partial(hasattr, os), names):
                patches.wrap(os, name, around)
        patches.wrap(shutil, "rmtree", self._delete_tree)
        patches.wrap(shutil, "copyfile", self._copy)
        self._install_in_libraries(session)

    def _install_in_libraries(self, session: Session) -> None:
        patches = session.patches

        def wrap_writer(path: str, position: int, keyword: str, module: Any) -> None:
            *owners, name = path.split(".")
            around = partial(self._native_write, position, keyword)
            patches.wrap(reduce(getattr, owners, module), name, around)

        def wrap_numpy(module: Any) -> None:
            openers = module._file_openers._file_openers  # what `savetxt` and `loadtxt` use
            patches.set_item(openers, None, partial(self._open, _real_open))

        for name, alias in _OPEN_ALIASES.items():
            patches.when_imported(name, partial(patches.wrap, name=alias, around=self._open))
        for name, writer in _NATIVE_WRITERS.items():
            patches.when_imported(name, partial(wrap_writer, *writer))
        patches.when_imported("numpy.lib._datasource", wrap_numpy)
        patches.when_imported(
            "sqlite3", partial(patches.wrap, name="connect", around=self._connect)
        )
        patches.when_imported("h5py", lambda h5py: patches.wrap(h5py.File, "__init__", self._hdf5))

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # An opener ends in `os.open`, with a path of its own.
        path = file if kwargs.get("opener") else self._path_for_mode(file, mode)
        return original(path, mode, *args, **kwargs)

    def _path_for_mode(self, path: Any, mode: Any) -> Any:
        if isinstance(mode, str) and "x" in mode:
            self._overlay.notice_new(self._overlay.resolve(path))
        elif isinstance(mode, str) and set(mode) & set("wa+"):
            limit = _MAX_APPEND_COPY if mode in ("a", "at") else None
            return self._overlay.for_writing(path, keep="w" not in mode, limit=limit)
        return self._overlay.for_reading(path)

    def _os_open(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None and flags & (_WRITE_FLAGS | os.O_CREAT):
            path = self._overlay.resolve(path, kwargs["dir_fd"])
        if flags & _WRITE_FLAGS and not flags & os.O_EXCL:
            path = self._overlay.for_writing(path, keep=not flags & os.O_TRUNC)
        elif kwargs.get("dir_fd") is None or flags & os.O_CREAT:
            path = self._path_for_mode(path, "x" if flags & os.O_CREAT else "r")
        return original(path, flags, *args, **kwargs)

    def _native_write(
        self, position: int, keyword: str, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = self._overlay.for_writing(kwargs[keyword])
        elif position < len(args):
            args = (
                *args[:position],
                self._overlay.for_writing(args[position]),
                *args[position + 1 :],
            )
        return original(*args, **kwargs)

    def _connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._overlay.for_writing(database, keep=True), *args, **kwargs)

    def _hdf5(
        self, original: Any, file: Any, name: Any, mode: Any = "r", *args: Any, **kwargs: Any
    ) -> None:
        exclusive = mode == "w-"
        original(
            file,
            self._path_for_mode(name, "x" if exclusive else mode and f"{mode}b"),
            mode,
            *args,
            **kwargs,
        )

    def _look(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self._overlay.diverted and kwargs.get("dir_fd") is None:
            follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
            path = self._overlay.for_reading(path, follow=follow)
        return original(path, *args, **kwargs)

    def _change_metadata(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        path = self._overlay.for_reading(path) if kwargs.get("dir_fd") is None else path
        full = real_paths.resolve(path, kwargs.get("dir_fd"), follow=True)
        if full is None or not self._overlay.is_protected(full):
            original(path, *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        full = self._overlay.resolve(path, kwargs.get("dir_fd"))
        if full is None or not self._overlay.revive(full):
            self._overlay.notice_new(full)
            is_changed = self._overlay.for_reading(path, follow=False) is not path
            original(self._overlay.place_of(full) if full and is_changed else path, *args, **kwargs)

    def _truncate(self, original: Any, path: Any, length: int) -> None:
        original(self._overlay.for_writing(path, keep=length > 0), length)

    def _symlink(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        overlay = self._overlay
        link = overlay.resolve(dst, kwargs.get("dir_fd"))
        assert link is not None
        target = overlay.resolve(os.path.join(os.path.dirname(link), os.fsdecode(src)), follow=True)
        # A real link to a scratch file would dangle after the run.
        if target and overlay.is_diverted(target) and not real_paths.exists(overlay.place_of(link)):
            overlay.divert(link, follow=False)
        overlay.notice_new(link)
        original(src, overlay.place_of(link), *args, **kwargs)

    def _hard_link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """A scratch file may be on another device, so it is copied."""
        source = self._overlay.resolve(src, kwargs.get("src_dir_fd"), follow=True)
        target = self._overlay.resolve(dst, kwargs.get("dst_dir_fd"))
        if source and target and self._overlay.is_diverted(source) and not os.path.lexists(target):
            shutil.copyfile(source, target)
        else:
            original(src, self._overlay.for_reading(dst, follow=False), **kwargs)

    def _copy(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        """A copy of a stand-in checkpoint must not land among real files."""
        source = self._overlay.resolve(src, follow=True)
        is_scratch = source is not None and self._overlay.is_diverted(source)
        differs = source != self._overlay.resolve(dst, follow=True)
        if is_scratch and differs and os.path.isfile(src) and not os.path.isdir(dst):
            self._overlay.divert(dst)
        return original(src, dst, **kwargs)

    def _delete(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        overlay, is_rmdir = self._overlay, original.__name__ == "rmdir"
        full = overlay.resolve(path, dir_fd)
        if full is None:
            original(path, dir_fd=dir_fd)
        elif overlay.is_diverted(full) or not overlay.is_protected(full):
            original(overlay.place_of(full))
        elif real_paths.is_folder(full) != is_rmdir:
            code = errno.ENOTDIR if is_rmdir else errno.EISDIR
            raise OSError(code, os.strerror(code), path)
        elif is_rmdir and os.listdir(full):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        else:
            overlay.hide(full)

    def _delete_tree(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        overlay = self._overlay
        full = overlay.resolve(path, kwargs.get("dir_fd"))
        if full is None or overlay.is_diverted(full) or not real_paths.is_folder(full):
            original(overlay.place_of(full) if full else path, *args, **kwargs)
        elif overlay.is_protected(full):
            overlay.hide(full)
        else:
            original(overlay.scratch(full), True)
            overlay.forget_below(full)
            original(full, *args, **kwargs)

    def _rename(self, original: Any, src: Any, dst: Any, **folders: int | None) -> None:
        source = self._overlay.resolve(src, folders.get("src_dir_fd"))
        target = self._overlay.resolve(dst, folders.get("dst_dir_fd"))
        if source is None or target is None:
            original(src, dst, **folders)
        elif source == target:
            os.lstat(source)
        elif self._overlay.is_touched(source) or self._overlay.is_touched(target):
            self._overlay.move(source, target)
        else:
            original(source, target)
            self._overlay.created.add(target)

    def _listdir(self, original: Any, path: Any = ".") -> Any:
        if not self._overlay.diverted or not isinstance(path, (str, os.PathLike)):
            return original(path)
        with self._scandir(_scandir, path) as entries:
            return [entry.name for entry in entries]

    def _scandir(self, original: Any, path: Any = ".") -> Any:
        overlay = self._overlay
        is_named = overlay.diverted and isinstance(path, (str, os.PathLike))
        full = overlay.resolve(path, follow=True) if is_named else None
        if full is None:
            return original(path)
        changed = {os.path.basename(p) for p in overlay.diverted if os.path.dirname(p) == full}
        if not changed and overlay.for_reading(path) is path:
            return original(path)
        with original(overlay.place_of(full)) as entries:
            names = {entry.name for entry in entries} | changed
        present = (n for n in names if real_paths.exists(overlay.place_of(os.path.join(full, n))))
        return _Entries([_Entry(os.path.join(path, name)) for name in sorted(present)])


class _Entry(os.PathLike[str]):
    """Like `os.DirEntry`, and asking the patched `os` about the path that the script knows."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries:
    """A list that can be used as `os.scandir`'s result is."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...
