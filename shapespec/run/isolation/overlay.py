"""A private copy of the whole file tree, in which the kernel diverts every program's writes.

In a mount namespace of its own, the process builds a new root in the scratch folder. Each writable
file system is the lower layer of an overlay there, whose upper layer is in the scratch folder too.
Devices, sockets and the libraries' download caches are the real ones.

Without privileges this needs a user namespace, in which a folder that has a mount below it can't
be a lower layer. Such a folder is rebuilt from its entries, and each subfolder gets an overlay.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import struct
from contextlib import suppress
from typing import NamedTuple

from shapespec.run.isolation import linux
from shapespec.run.isolation.data import placing
from shapespec.run.isolation.data.entries import Entry
from shapespec.run.isolation.journal import Journal
from shapespec.run.isolation.policy import Policy
from shapespec.run.kernel.real_paths import is_inside, with_parents

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 13, 1 << 14, 1 << 18
_LOCKED_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount has to repeat
_CAPABILITY_VERSION = 0x20080522
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/run")
_HOLD_USERS_FILES = ("/dev/shm", "/run/media")
_MAX_COPIED_BYTES = 1 << 20
_MAX_LAYERS = 1000  # later folders are read-only, but for the few that are rebuilt


class _Mount(NamedTuple):
    kind: str
    read_only: bool


def enter_overlay(policy: Policy) -> None:
    """Raises `OSError` where the machine can't, and then this process is of no further use."""
    project = os.getcwd()
    unprivileged = _enter_namespace()
    linux.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    tree = _Tree(policy, project, unprivileged)
    tree.build()
    os.chdir(tree.root)
    linux.call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
    os.chdir(project)
    if unprivileged and os.geteuid():  # or the job could ignore the modes of the user's files
        linux.call("capset", struct.pack("II", _CAPABILITY_VERSION, 0), bytes(24))


def is_deletion(facts: os.stat_result) -> bool:
    return stat.S_ISCHR(facts.st_mode) and not facts.st_rdev


def has_mark(place: str, mark: str) -> bool:
    """`origin` is on a copy of an old file, and `opaque` on a folder that was made anew."""
    with suppress(OSError):
        names = os.listxattr(place, follow_symlinks=False)
        return any(name.endswith(f".overlay.{mark}") for name in names)
    return False


def _enter_namespace() -> bool:
    """Whether it took a user namespace, which knows only this user and this group."""
    with suppress(OSError):
        linux.call("unshare", _NEW_MOUNTS)
        with open("/proc/self/uid_map") as file:
            return file.read().split() != ["0", "0", "4294967295"]
    user, group, project = os.geteuid(), os.getegid(), os.stat(".")
    if os.access(".", os.W_OK) and (project.st_uid, project.st_gid) != (user, group):
        raise OSError("an overlay can't copy the files of another user or group")
    linux.call("unshare", _NEW_USER | _NEW_MOUNTS)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return True


def _mounts() -> dict[str, _Mount]:
    found = {}
    with open("/proc/self/mountinfo", "rb") as file:
        for fields in map(bytes.split, file):
            point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
            kind = fields[fields.index(b"-") + 1].decode()
            found[os.fsdecode(point)] = _Mount(kind, b"ro" in fields[5].split(b","))
    return found


class _Tree:
    def __init__(self, policy: Policy, project: str, unprivileged: bool) -> None:
        self.root = os.path.join(policy.folder, "root")
        self._policy, self._project, self._unprivileged = policy, project, unprivileged
        self._mounts = _mounts()
        self._layers = 0
        self._upper_of: dict[str, str] = {}
        # Without redirects, renaming an old folder fails as if across devices.
        self._options = "userxattr" if unprivileged else "redirect_dir=on,metacopy=off,index=off"

    def build(self) -> None:
        os.mkdir(self.root)
        self._mirror("/")
        caches = self._policy.caches
        for folder in sorted(filter(os.path.isdir, {*caches.downloads, *caches.results})):
            if folder in caches.downloads and folder not in caches.results:
                self._bind(folder)
            elif any(is_inside(folder, download) for download in caches.downloads):
                self._mirror(folder)
        self._bind(self._policy.folder, recursive=False)
        if not self._upper_of:
            raise OSError("no overlay could be mounted")
        for entry in self._policy.data:
            self._place(entry)

    def _place(self, entry: Entry) -> None:
        """Show what `--data` gives. The job's changes to it are seen by the job alone."""
        target, source = self.root + entry.path, entry.source
        is_folder = isinstance(source, str) and os.path.isdir(source)
        if self._policy.caches.holds(entry.path) or self._stays_real(entry.path):
            raise OSError("the mount point would be a real file")
        Journal(self._policy.folder).add("supplied", placing.outermost_new(entry.path))
        os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
        if not os.path.exists(target):
            open(target, "x").close()
        if not isinstance(source, str):
            self._bind(entry.path, source=placing.made_file(entry, self._policy))
        elif is_folder:
            self._overlay(entry.path, source)
        else:  # from the new root, where it is guarded like any old file
            is_real = self._policy.caches.holds(source)
            self._bind(entry.path, source=self.root + source, read_only=is_real)

    def _mirror(self, path: str) -> None:
        """Show a real file or folder, and all mounts below it, in the new root."""
        below = [point for point in self._mounts if point != path and is_inside(point, path)]
        if self._stays_real(path):
            self._bind(path)
            below = [point for point in below if not self._stays_real(point)]
        elif not os.path.isdir(path):
            self._bind(path, read_only=os.path.isfile(path))
        elif below and self._unprivileged:
            self._rebuild(path)
            return
        else:
            self._overlay_or_refuse(path)
        for point in below:
            is_outermost = not any(other != point and is_inside(point, other) for other in below)
            if is_outermost and os.path.exists(self.root + point):
                self._mirror(point)

    def _stays_real(self, path: str) -> bool:
        mount = self._mounts.get(next((p for p in with_parents(path) if p in self._mounts), "/"))
        if mount is not None and (mount.read_only or mount.kind == "autofs"):
            return True
        is_system = any(is_inside(path, folder) for folder in _SYSTEM_FOLDERS)
        holds_files = any(is_inside(path, folder) for folder in _HOLD_USERS_FILES)
        is_project = path in self._mounts and is_inside(self._project, path)
        return is_system and not holds_files and not is_project

    def _overlay_or_refuse(self, path: str) -> None:
        try:
            if len(self._upper_of) >= _MAX_LAYERS:
                raise OSError("too many folders")
            self._overlay(path, path)
        except OSError:
            if is_inside(self._project, path):
                raise
            self._bind(path, read_only=True)

    def _rebuild(self, folder: str) -> None:
        """Small files are copied. Large ones are shown read-only."""
        lower = self._new_folder("lower")
        mounted = []
        for entry in os.scandir(folder):
            copy = os.path.join(lower, entry.name)
            with suppress(OSError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), copy)
                elif entry.is_dir():
                    os.mkdir(copy)
                    mounted.append(entry.path)
                elif entry.is_file() and entry.stat().st_size <= _MAX_COPIED_BYTES:
                    shutil.copy2(entry, copy)
                else:
                    open(copy, "x").close()
                    mounted.append(entry.path)
        self._overlay(folder, lower)
        # The project comes first, in case the layers run out.
        for path in sorted(mounted, key=lambda path: not is_inside(self._project, path)):
            try:
                if os.access(path, os.R_OK):
                    self._mirror(path)
                else:
                    self._bind(path)  # its owner's modes hold as they would
            except FileNotFoundError:
                if os.path.exists(path):  # and else another program has just removed it
                    raise

    def _overlay(self, path: str, lower: str) -> None:
        upper, work = self._new_folder("upper"), self._new_folder("work")
        if self._unprivileged:
            self._make_way_to_project(path, upper)
        with suppress(OSError):
            facts = os.stat(path)
            os.chmod(upper, stat.S_IMODE(facts.st_mode) | stat.S_IRWXU)
            os.chown(upper, facts.st_uid, facts.st_gid)
        layers = {"lowerdir": lower, "upperdir": upper, "workdir": work}
        named = (f"{key}={_escaped(value)}" for key, value in layers.items())
        # `volatile` spares the unmount a sync of the whole disk.
        options = ",".join([*named, self._options, "volatile"])
        linux.call("mount", "overlay", self.root + path, "overlay", 0, options)
        self._upper_of[path] = upper
        Journal(self._policy.folder).add("layer", path, upper)

    def _make_way_to_project(self, path: str, upper: str) -> None:
        """The kernel can't copy up the folders on the way that belong to other users."""
        for folder in (self._project, os.path.realpath(os.path.expanduser("~"))):
            way = [p for p in with_parents(folder) if p != path and is_inside(p, path)]
            if os.path.isdir(folder) and self._mounts.keys().isdisjoint(way):
                os.makedirs(
                    os.path.join(upper, os.path.relpath(way[0], path)) if way else upper,
                    exist_ok=True,
                )

    def _bind(
        self, path: str, *, source: str = "", read_only: bool = False, recursive: bool = True
    ) -> None:
        target = self.root + path
        linux.call("mount", source or path, target, None, _BIND | _RECURSIVE * recursive, None)
        if read_only:
            flags = _REMOUNT | _BIND | _READ_ONLY | os.statvfs(target).f_flag & _LOCKED_FLAGS
            linux.call("mount", None, target, None, flags, None)

    def _new_folder(self, kind: str) -> str:
        self._layers += 1
        folder = os.path.join(self._policy.folder, "layers", f"{kind}{self._layers}")
        os.makedirs(folder)
        return folder


def _escaped(path: str) -> str:
    return re.sub(r"([\\,:])", r"\\\1", path)
