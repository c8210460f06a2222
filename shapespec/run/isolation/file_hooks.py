"""Showing the diverted files to Python code that opens, lists, renames or deletes files.

Other programs, and C code that is not named here or in an integration, see the real files.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from shapespec.run.isolation.diversion import Diversion
from shapespec.run.isolation.listings import Entries, ListedFile
from shapespec.run.kernel import real_paths
from shapespec.run.kernel.patches import Patches

Original = Callable[..., Any]

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MAX_APPEND_COPY = 64 << 20
_scandir = os.scandir
_FileIO = io.FileIO

# Modules that keep `open` under a name of their own.
_OPEN_ALIASES = {"bz2": "_builtin_open", "tarfile": "bltn_open", "tokenize": "_builtin_open"}


def refuse_other_writes(files: Diversion, refuse: Callable[[str], None]) -> None:
    """For the rest of the process, stop what slips past the hooks or comes after the run.

    Python can't remove an audit hook, so this is only for a process that ends with the run.
    """

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if not args[2] & _WRITE_FLAGS or args[2] & os.O_EXCL or _is_stream(args[0]):
                return
            paths = [real_paths.resolve(args[0], follow=True)]
        elif event in ("os.remove", "os.rmdir"):
            paths = [real_paths.resolve(args[0], None if args[1] == -1 else args[1])]
        elif event == "os.rename" and args[2:] == (-1, -1):
            paths = [real_paths.resolve(path) for path in args[:2]]
        else:
            return
        for full in paths:
            if full and files.is_protected(full):
                refuse(full)

    sys.addaudithook(audit)


def _is_stream(path: Any) -> bool:
    """Or a folder, which `tempfile` names in place of the file that it will make there."""
    with suppress(OSError, ValueError, TypeError):
        return not stat.S_ISREG(os.stat(path).st_mode) or os.fsdecode(path).startswith("/dev/")
    return False


def path_for_mode(files: Diversion, path: Any, mode: object) -> Any:
    """The path to open in place of `path`, with a mode as `open` takes it."""
    if not isinstance(mode, str):
        return path
    if "x" in mode:
        return files.for_creating(path)
    if set(mode) & set("wa") or ("+" in mode and _exists(files, path)):
        limit = _MAX_APPEND_COPY if mode in ("a", "at") else None
        return files.for_writing(path, keep="w" not in mode, limit=limit)
    return files.for_reading(path)


def _exists(files: Diversion, path: Any) -> bool:
    """By the real `lstat`: ours would miss a renamed old file, which is hidden at its place."""
    full = files.resolve(path, follow=True)
    return full is not None and real_paths.exists(files.place_of(full))


class FileHooks:
    def __init__(self, files: Diversion) -> None:
        self._files = files

    def install(self, patches: Patches) -> None:
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)
        for names, around in (
            (("open",), self.os_open),
            (("remove", "unlink", "rmdir"), self.delete),
            (("rename", "replace"), self.rename),
            (("stat", "lstat", "access", "readlink", "listxattr", "getxattr"), self._look),
            (("statvfs",), self._look),
            (("chmod", "utime", "setxattr", "chown"), self._change_metadata),
            (("mkdir",), self.make_folder),
            (("chdir",), self._change_folder),
            (("truncate",), self.truncate),
            (("symlink",), self.symlink),
            (("link",), self.hard_link),
            (("listdir",), self._listdir),
            (("scandir",), self._scandir),
        ):
            for name in filter(partial(hasattr, os), names):
                patches.wrap(os, name, around)
        patches.wrap(shutil, "rmtree", self._delete_tree)
        patches.wrap(shutil, "copyfile", self._copy)
        _rebind_in_tempfile(patches)
        patches.set(io, "FileIO", self._raw_file_class(patches))
        for name, alias in _OPEN_ALIASES.items():
            patches.when_imported(name, partial(patches.wrap, name=alias, around=self._open))
        for name in ("sqlite3", "sqlite3.dbapi2"):
            patches.when_imported(name, partial(patches.wrap, name="connect", around=self._connect))
        patches.when_imported("numpy.lib._datasource", partial(self._wrap_numpy, patches))

    def _wrap_numpy(self, patches: Patches, module: ModuleType) -> None:
        openers = module._file_openers._file_openers  # what `savetxt` and `loadtxt` use
        patches.set_item(openers, None, lambda *args, **kwargs: io.open(*args, **kwargs))  # noqa: SIM115, UP020

    def _raw_file_class(self, patches: Patches) -> type:
        files = self._files

        class LikeTheReal(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return (
                    isinstance(instance, _FileIO) if cls is FileIO else cls in type(instance).mro()
                )

        class FileIO(_FileIO, metaclass=LikeTheReal):  # type: ignore[metaclass]
            def __init__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
                is_guarded = io.FileIO is FileIO and patches.apply_here() and "opener" not in kwargs
                path = path_for_mode(files, file, mode) if is_guarded else file
                super().__init__(path, mode, *args, **kwargs)

        return FileIO

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        # An opener ends in `os.open`, with a path of its own.
        path = file if kw.get("opener") else path_for_mode(self._files, file, mode)
        opened = original(path, mode, *args, **kw)
        if path is not file:  # code that renames or reopens `file.name` must get its own path
            raw: Any = getattr(getattr(opened, "buffer", opened), "raw", opened)
            raw.name = os.fspath(file)
        return opened

    def os_open(self, original: Original, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
        files = self._files
        if kw.get("dir_fd") is not None and flags & (_WRITE_FLAGS | os.O_CREAT):
            path = files.resolve(path, kw["dir_fd"])
        if flags & os.O_CREAT and (flags & os.O_EXCL or not _exists(files, path)):
            path = files.for_creating(path, follow=not flags & os.O_EXCL)
        elif flags & _WRITE_FLAGS and _exists(files, path):
            path = files.for_writing(path, keep=not flags & os.O_TRUNC)
        elif kw.get("dir_fd") is None:
            path = files.for_reading(path)
        return original(path, flags, *args, **kw)

    def _connect(self, original: Original, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        uri = urlsplit(name) if name.startswith("file:") else None
        path = unquote(uri.path) if uri else name
        mode = parse_qs(uri.query).get("mode", [""])[-1] if uri else ""
        full = self._files.resolve(path, follow=True)
        if path in ("", ":memory:") or mode == "memory" or full is None:
            return original(database, *args, **kwargs)
        place = self._files.for_reading(full)
        if mode != "ro":
            place = self._files.for_writing(full, keep=True)
            for ending in ("-wal", "-journal"):  # SQLite's own files beside it
                if place == full or os.path.exists(full + ending):
                    self._files.for_writing(full + ending, keep=True)
            if place == full:
                self._files.for_creating(full + "-shm")
        return original(f"file:{quote(place)}?{uri.query}" if uri else place, *args, **kwargs)

    def _look(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
            path = self._files.for_reading(path, follow=follow)
        return original(path, *args, **kwargs)

    def _change_metadata(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        path = self._files.for_reading(path) if kwargs.get("dir_fd") is None else path
        full = real_paths.resolve(path, kwargs.get("dir_fd"), follow=True)
        if full is None or not self._files.is_protected(full):
            original(path, *args, **kwargs)

    def make_folder(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        files = self._files
        full = files.resolve(path, kwargs.get("dir_fd"))
        if full is None or not files.revive(full):
            place = files.for_creating(full or path, is_folder=True)
            is_changed = full is not None and full != real_paths.resolve(path, kwargs.get("dir_fd"))
            original(place if is_changed or place != full else path, *args, **kwargs)
            if full is not None:
                files.show(full)

    def _change_folder(self, original: Original, path: Any) -> None:
        full = self._files.resolve(path, follow=True)
        if full is not None and os.path.isdir(full):
            self._files.show(full, always=True)
        is_supplied = full is not None and self._files.is_supplied(full)
        original(self._files.place_of(full) if full and is_supplied else full or path)

    def truncate(self, original: Original, path: Any, length: int) -> None:
        os.stat(path)
        original(self._files.for_writing(path, keep=length > 0), length)

    def symlink(self, original: Original, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        files = self._files
        link = files.resolve(dst, kwargs.get("dir_fd"))
        assert link is not None
        target = files.resolve(os.path.join(os.path.dirname(link), os.fsdecode(src)), follow=True)
        # A real link to a scratch file would dangle after the run.
        if target and files.is_diverted(target) and not real_paths.exists(files.place_of(link)):
            files.divert(link, follow=False)
        original(src, files.for_creating(link), *args, **kwargs)

    def hard_link(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        files = self._files
        source = files.resolve(src, kwargs.get("src_dir_fd"))
        target = files.resolve(dst, kwargs.get("dst_dir_fd"))
        assert source is not None and target is not None
        if files.is_touched(source) or files.is_diverted(target):
            files.link(source, target)
        else:
            original(source, files.for_creating(target))

    def _copy(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> Any:
        """A copy of a checkpoint without weights must not land among real files."""
        files = self._files
        source = files.resolve(src, follow=True)
        differs = source in files.unsaved and source != files.resolve(dst, follow=True)
        if differs and os.path.isfile(src) and not os.path.isdir(dst):
            files.skip_save(dst)
        return original(src, dst, **kwargs)

    def delete(self, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
        files, is_rmdir = self._files, original.__name__ == "rmdir"
        full = files.resolve(path, dir_fd)
        if full is None:
            original(path, dir_fd=dir_fd)
        elif files.is_diverted(full):
            original(files.scratch(full))
        elif not files.is_touched(full) or not real_paths.exists(full):
            original(full)
            files.record("removed", full)
        elif real_paths.is_folder(full) != is_rmdir:
            code = errno.ENOTDIR if is_rmdir else errno.EISDIR
            raise OSError(code, os.strerror(code), path)
        elif is_rmdir and self._listdir(os.listdir, full):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        else:
            files.hide(full)

    def _delete_tree(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        files = self._files
        full = files.resolve(path, kwargs.get("dir_fd"))
        if full is None or files.is_diverted(full) or not real_paths.is_folder(full):
            original(files.place_of(full) if full else path, *args, **kwargs)
        elif files.is_touched(full):
            files.hide(full)
        else:
            original(full, *args, **kwargs)

    def rename(self, original: Original, src: Any, dst: Any, **folders: int | None) -> None:
        files = self._files
        source = files.resolve(src, folders.get("src_dir_fd"))
        target = files.resolve(dst, folders.get("dst_dir_fd"))
        if source is None or target is None:
            original(src, dst, **folders)
        elif source == target:
            os.lstat(source)
        elif files.is_touched(source) or files.is_touched(target):
            with files.locked():
                files.move(source, target)
        else:
            inside = [path for path, _ in real_paths.walk(source) if path in files.created]
            if not real_paths.exists(target):
                files.record("created", target)
            original(source, target)
            for path in (source, *inside):
                files.record("created", target + path.removeprefix(source))
                files.record("removed", path)

    def _listdir(self, original: Original, path: Any = ".") -> Any:
        self._files.catch_up()
        if not self._files.diverted or not isinstance(path, (str, os.PathLike)):
            return original(path)
        with self._scandir(_scandir, path) as entries:
            return [entry.name for entry in entries]

    def _scandir(self, original: Original, path: Any = ".") -> Any:
        files = self._files
        files.catch_up()
        is_named = files.diverted and isinstance(path, (str, os.PathLike))
        full = files.resolve(path, follow=True) if is_named else None
        if full is None:
            return original(path)
        changed = {os.path.basename(p) for p in list(files.diverted) if os.path.dirname(p) == full}
        if not changed and files.for_reading(path) is path:
            return original(path)
        with original(files.place_of(full)) as entries:
            names = {entry.name for entry in entries} | changed
        present = (n for n in names if real_paths.exists(files.place_of(os.path.join(full, n))))
        return Entries([ListedFile(os.path.join(path, name)) for name in sorted(present)])


def _rebind_in_tempfile(patches: Patches) -> None:
    """A named temporary file is removed by the `os.unlink` that was a method's default."""
    for method in vars(getattr(tempfile, "_TemporaryFileCloser", object)).values():
        if defaults := getattr(method, "__defaults__", None):
            hooked = (os.unlink if getattr(d, "__name__", "") == "unlink" else d for d in defaults)
            patches.set(method, "__defaults__", tuple(hooked))


def allow_renames_across_layers(patches: Patches) -> None:
    """An overlay may refuse to rename an old folder, or to link from one layer into another."""

    def rename(original: Original, src: Any, dst: Any, **folders: int | None) -> None:
        try:
            original(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(fd is not None for fd in folders.values()):
                raise
            is_folder = real_paths.is_folder(src)
            with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(dst))) as folder:
                copy = os.path.join(os.fsdecode(folder), "copy")
                if is_folder:
                    shutil.copytree(src, copy, symlinks=True)
                else:
                    shutil.copy2(src, copy, follow_symlinks=False)
                original(copy, dst)
            shutil.rmtree(src) if is_folder else os.remove(src)

    def link(original: Original, src: Any, dst: Any, **options: Any) -> None:
        try:
            original(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copy2(src, dst)

    patches.wrap(os, "rename", rename)
    patches.wrap(os, "replace", rename)
    patches.wrap(os, "link", link)
