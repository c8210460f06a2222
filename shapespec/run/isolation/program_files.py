"""Diverting the writes of other programs, where only Python would guard the files.

`confinement` brings each call that changes a file. We make the change as the hooks in Python would,
so old files keep their bytes and new ones are listed. A program still reads the old files.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from shapespec.run.isolation.diversion import Diversion
from shapespec.run.isolation.file_hooks import FileHooks
from shapespec.run.isolation.policy import Policy
from shapespec.run.isolation.roster import Roster
from shapespec.run.isolation.seccomp import SystemCall
from shapespec.run.kernel import real_paths

# The positions of each call's paths. In the calls named `...at`, a folder comes before each.
_PATHS = {
    **dict.fromkeys(("open", "creat", "truncate", "unlink", "rmdir", "mkdir", "chmod"), (0,)),
    **dict.fromkeys(("openat", "unlinkat", "mkdirat", "fchmodat", "symlink"), (1,)),
    **{"rename": (0, 1), "link": (0, 1), "symlinkat": (2,)},
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (1, 3)),
}
CALLS = tuple(_PATHS)

_WORKING_FOLDER, _REMOVES_FOLDER = -100, 0x200
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# The real ones, bound before any patch.
_open, _unlink, _rmdir, _replace = os.open, os.unlink, os.rmdir, os.replace
_mkdir, _link, _symlink, _truncate = os.mkdir, os.link, os.symlink, os.truncate


class ProgramFiles:
    def __init__(self, policy: Policy, roster: Roster) -> None:
        self._files, self._roster = Diversion(policy), roster
        self._hooks = FileHooks(self._files)

    def answer(self, call: SystemCall) -> int | None:
        files, hooks = self._files, self._hooks
        files.protects = files.protects or self._roster.is_late
        paths = [_path(call, position) for position in _PATHS[call.name]]
        if not files.protects or any(map(real_paths.names_a_stream, paths)):
            return None
        kind = call.name.removesuffix("2").removesuffix("at")
        following = call.arguments[_PATHS[call.name][-1] + 1]
        if kind in ("open", "cre"):
            return self._open(call, paths[0], _NEW_FILE if kind == "cre" else following)
        if kind in ("chmod", "fchmod"):
            return 0 if files.is_protected(files.resolve(paths[0], follow=True) or "") else None
        if call.name == "renameat2" and following:
            raise OSError(errno.EINVAL, "as on a file system without flags, so it tries without")
        removes_folder = kind == "rmdir" or (
            call.name == "unlinkat" and following & _REMOVES_FOLDER
        )
        changes: dict[str, Callable[[], object]] = {
            "truncate": lambda: hooks.truncate(_truncate, paths[0], following),
            "unlink": lambda: hooks.delete(_rmdir if removes_folder else _unlink, paths[0]),
            "rmdir": lambda: hooks.delete(_rmdir, paths[0]),
            "rename": lambda: hooks.rename(_replace, *paths),
            "mkdir": lambda: hooks.make_folder(_mkdir, paths[0], following & 0o7777),
            "link": lambda: hooks.hard_link(_link, *paths),
            "symlink": lambda: hooks.symlink(_symlink, call.text(call.arguments[0]), paths[0]),
        }
        changes[kind]()
        return 0

    def _open(self, call: SystemCall, path: str, flags: int) -> int | None:
        flags &= 0xFFFFFFFF
        place = self._hooks.os_open(lambda place, _: place, path, flags)
        if real_paths.resolve(place, follow=True) == real_paths.resolve(path, follow=True):
            return None
        descriptor = _open(place, flags, 0o666)
        try:
            return call.hand_over(descriptor, flags)
        finally:
            os.close(descriptor)


def _path(call: SystemCall, position: int) -> str:
    has_folder = call.name != "creat" and call.name.removesuffix("2").endswith("at")
    folder = call.signed(position - 1) if has_folder else _WORKING_FOLDER
    if os.path.isabs(path := call.text(call.arguments[position])):
        return path
    link = "cwd" if folder == _WORKING_FOLDER else f"fd/{folder}"
    return os.path.join(real_paths.link_target(f"/proc/{call.thread}/{link}") or "/dev", path)
