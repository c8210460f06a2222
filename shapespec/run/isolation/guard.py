"""The file guard: old files keep their bytes, and nothing that a dry run made up stays.

It has three levels. In an `overlay` the kernel diverts every write. Under `landlock` Python's
writes are diverted and the kernel refuses the others. `python` is the diversion alone.

One guarded attempt is `new_policy`, then `enter` in the process that will start the job and
`guard_files` in each of its sessions, and at last `conclude` from outside. The files are then as
they were, apart from what was prepared from real data, and another attempt can follow.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from shapespec.core.errors import UnsupportedError, UsageError
from shapespec.report.findings import Report
from shapespec.report.locations import display_path
from shapespec.run.isolation import (
    confinement,
    file_hooks,
    holding,
    journal,
    landlock,
    overlay,
    seccomp,
    settling,
)
from shapespec.run.isolation.data import placing
from shapespec.run.isolation.data.entries import Entry
from shapespec.run.isolation.diversion import Diversion
from shapespec.run.isolation.network.hosts import Host
from shapespec.run.isolation.policy import Caches, Level, NetworkLevel, Policy, top_folders
from shapespec.run.kernel import processes, real_paths
from shapespec.run.kernel.events import Allocation
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Diagnosis, Session, current_session

LEVEL_VARIABLE = "SHAPESPEC_GUARD"
NEW_FOLDERS = "new folders"  # in a report's details, from an attempt to the next

_LEVELS: tuple[Level, ...] = ("overlay", "landlock", "python")
_PROMISES = {
    "overlay": "guarded by an overlay, which diverts the writes of every program",
    "landlock": "guarded by Landlock: Python's writes are diverted, other programs' refused",
    "python": "guarded in Python only, without the kernel's help",
}
_WITHOUT_OVERLAY = ("landlock", "python")
_OF_THE_NETWORK = {
    "kernel": "guarded by the kernel: only reads leave, and other programs and C code are confined",
    "programs": "guarded in Python, and by the kernel for other programs, but not for C code",
    "python": "guarded in Python only: other programs are held back, and C code is not",
}
_OVERLAY_LIMITS = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV, errno.ENOSPC)
_MAX_NAMED = 6
_MAX_SPARED = 100


def levels_to_try() -> tuple[Level, ...]:
    """Best first, from the one that the environment names."""
    wanted = os.environ.get(LEVEL_VARIABLE, "").strip().lower() or _LEVELS[0]
    if wanted not in _LEVELS:
        raise UsageError(f"{LEVEL_VARIABLE} must be one of {', '.join(_LEVELS)}, got {wanted!r}")
    return _LEVELS[_LEVELS.index(wanted) :]


def network_level(*, is_supervised: bool) -> NetworkLevel:
    if levels_to_try() == ("python",) or not seccomp.is_offered():
        return "python"
    return "kernel" if is_supervised else "programs"


def new_policy(
    level: Level,
    *,
    keep_files: bool = False,
    network: NetworkLevel = "python",
    allowed: tuple[Host, ...] = (),
    unreachable: tuple[Host, ...] = (),
    data: tuple[Entry, ...] = (),
) -> Policy:
    folder = os.path.realpath(tempfile.mkdtemp(prefix="shapespec-"))
    inherited = frozenset(processes.sockets_of(os.getpid()))
    policy = Policy(
        folder, level, keep_files, Caches.here(), network, allowed, unreachable, inherited
    )
    return replace(policy, data=data, top_folders=top_folders())


def enter(policy: Policy) -> None:
    """Put this process and all that it starts under the kernel's guard, or raise `OSError`."""
    if policy.level == "overlay":
        for folder in policy.caches.results:  # it needs an overlay inside the real cache
            if any(
                real_paths.is_inside(folder, c)
                for c in filter(os.path.isdir, policy.caches.downloads)
            ):
                _provide(policy, folder)
        overlay.enter_overlay(policy)
    elif policy.level == "landlock":
        for folder in policy.caches.downloads:  # a rule needs a folder that exists
            _provide(policy, folder)
        landlock.restrict_writes([policy.folder, *policy.caches.downloads])
        os.mkdir(_temporary_folder(policy))
        journal.post(policy.folder, "tempdir", tempfile.tempdir)
        os.environ["TMPDIR"] = _temporary_folder(policy)


def conclude(policy: Policy, report: Report, *, was_cut_off: bool) -> None:
    """Keep or discard each new file, say so in the report, and remove the scratch folder."""
    try:
        settled = settling.settle(policy, was_cut_off=was_cut_off)
        programs = list(dict.fromkeys(p for (p,) in journal.entries_of(policy.folder, "program")))
        holding.publish(policy.folder, report)
        for (folder,) in reversed(journal.entries_of(policy.folder, "provided")):
            with suppress(OSError):
                os.rmdir(folder)
    finally:
        remove_scratch(policy.folder)
    programs = programs if policy.level in _WITHOUT_OVERLAY else []
    report.details[NEW_FOLDERS] = settled.folders
    report.details["files"] = {"kept": settled.kept, "discarded": settled.discarded}
    report.details["guard"] = {
        "level": policy.level,
        "network": policy.network,
        "programs": programs,
    }
    report.sections["network"] = [_OF_THE_NETWORK[policy.network]]
    list_kept_files(report, settled.kept)
    if programs:
        report.assumptions.insert(0, f"these programs {_limit_of(policy)}: {'; '.join(programs)}")
    report.assumptions += [
        f"{display_path(path)} was kept as it is; a real run would have {fate} it"
        for path, fate in list(settled.spared.items())[:_MAX_SPARED]
    ]


def _limit_of(policy: Policy) -> str:
    if policy.level == "landlock":
        return "could not write outside the temporary folder"
    if policy.network == "python":
        return "ran unguarded, and may have changed your files"
    return "saw the old files as they were before the run"


def list_kept_files(report: Report, kept: list[str]) -> None:
    """One attempt's report has to name what earlier attempts have kept, too."""
    files, level = report.details["files"], report.details["guard"]["level"]
    files["kept"] = sorted(set(kept))
    lines = [_PROMISES[level]] if level in _PROMISES else []
    lines += _named("kept", files["kept"]) + _named("discarded", files["discarded"])
    report.sections["files"] = lines


def remove_scratch(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for path, facts in real_paths.walk(folder):  # what is left is in folders that can't be written
        if stat.S_ISDIR(facts.st_mode):
            os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


class Files:
    """One process's part of the guard. The engines and the integrations ask it where to write."""

    def __init__(self, policy: Policy, patches: Patches) -> None:
        self.policy, self._patches = policy, patches
        self._diversion: Diversion | None = None
        self.has_abstract_arrays = False  # this process has made one
        self.saves = 0  # of checkpoints without weights
        self.on_save: list[Callable[[str | os.PathLike[str]], None]] = []
        self._temporary: list[str] = []

    def note_temporary_folder(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Late code of an unguarded run must still be able to remove it."""
        folder = original(*args, **kwargs)
        self._temporary.append(os.path.realpath(os.fsdecode(folder)))
        return folder

    def diversion(self) -> Diversion:
        """Python sees it from the first call on. An overlay or an unguarded run may never ask."""
        if self._diversion is None:
            self._diversion = Diversion(self.policy)
            file_hooks.FileHooks(self._diversion).install(self._patches)
        return self._diversion

    def share(self) -> None:
        """Other processes write too, so look where they divert to."""
        if not (self.policy.level == "overlay" and self.policy.discards):
            self.diversion()

    def path_for(self, path: Any, mode: object) -> Any:
        """What code in C or Rust is to open in place of `path`. `mode` is as for `open`."""
        if set(str(mode)) & set("wax+"):
            sys.audit("shapespec.write", path)  # Python's own event does not cover such code
        if self._diversion is None or not self._patches.apply_here():
            return path
        return file_hooks.path_for_mode(self._diversion, path, mode)

    def divert_argument(self, owner: object, name: str, position: int, keyword: str) -> None:
        """Guard a writer in C or Rust, which takes its path at this position or by this name."""

        def write(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if keyword in kwargs:
                kwargs[keyword] = self.path_for(kwargs[keyword], "w")
            elif position < len(args):
                args = *args[:position], self.path_for(args[position], "w"), *args[position + 1 :]
            return original(*args, **kwargs)

        self._patches.wrap(owner, name, write)

    def note_save(self, path: str | os.PathLike[str]) -> None:
        for listener in self.on_save:
            listener(path)

    def place_for_unsaved(self, path: str | os.PathLike[str], *, is_folder: bool = False) -> str:
        """Where to write a checkpoint without weights: the job finds it, and nobody later."""
        sys.audit("shapespec.write", path)
        self.saves += 1
        self.note_save(path)
        if not self.policy.discards:
            return self.diversion().skip_save(path)
        self.end_preparation()
        return os.fspath(path if is_folder else self.path_for(path, "w"))

    def stand_in(self, path: str, made: str) -> None:
        """Show the job a file from the scratch folder at this path, in place of real weights.

        Neither it nor a copy stays, nor anything that the job may compute from it.
        """
        with open(made, "rb") as file:
            settling.note_weightless(self.policy, file.read(settling.HEAD_BYTES))
        if self.policy.discards:
            settling.note_prepared(self.policy)
        full = self.diversion().resolve(path)
        assert full is not None
        if self.policy.level == "overlay" and not self.policy.caches.holds(full):
            # Through the overlay, where all programs of the job see it and nobody else does.
            self.diversion().record("supplied", full)
            _copy_sparsely(made, full)
        else:
            self.diversion().supply(full, made)

    def is_stand_in(self, path: str) -> bool:
        files = self.diversion()
        return files.resolve(path) in files.supplied and os.path.exists(path)

    def notice_unsaved(self, data: bytes, name: object = None) -> None:
        """The job gets these bytes in place of a checkpoint, to write to a file of its choice."""
        self.saves += 1
        self.end_preparation()
        settling.note_weightless(self.policy, data)
        if self.policy.level == "off":
            if isinstance(name, str) and not self.diversion().protects:
                self.diversion().record("created", os.path.realpath(name))
            self.diversion().protects = True

    def guard_from_now_on(self) -> None:
        """For late code, also in an unguarded run."""
        if self.policy.level == "off":
            for folder in filter(real_paths.is_folder, self._temporary):
                self.diversion().record("created", folder)
            self.diversion().protects = True
        journal.Journal(self.policy.folder).add("late")

    def end_preparation(self, _: object = None) -> None:
        """From now on, what the job writes may be made up."""
        if not self.has_abstract_arrays:
            self.has_abstract_arrays = True
            journal.Journal(self.policy.folder).add("abstract", os.getpid())
            if self.policy.network != "python":
                confinement.cut_connections(self.policy)
            if self.policy.discards:
                settling.note_prepared(self.policy)


def guard_files(session: Session, policy: Policy, *, owns_process: bool = False) -> Files:
    """In a process that ends with the run, the guard outlasts the session and its exit hooks."""
    if policy.data and policy.level != "overlay":
        placing.divert_entries(policy)
    patches = Patches() if owns_process else session.patches
    patches.around_import_actions = session.patches.around_import_actions
    files = session.provide(Files(session.provide(policy), patches))
    session.events.on(Allocation, files.end_preparation)
    session.explain_with(partial(_blame_the_guard, policy))
    if policy.level == "overlay":
        file_hooks.allow_renames_across_layers(patches)
    if policy.level == "landlock":
        (tempfile.tempdir,) = journal.read(policy.folder, "tempdir")
        patches.wrap(tempfile, "mkdtemp", partial(_make_temporary_folder, policy))
    if policy.level == "off":
        patches.wrap(tempfile, "mkdtemp", files.note_temporary_folder)
    if journal.entries_of(policy.folder, "diverted"):  # as by the process that started this one
        files.diversion()
    if policy.level != "off" or owns_process:
        files.share()
    else:
        patches.wrap(os, "mkdir", partial(_list_new_folder, policy))
    if owns_process and policy.level in _WITHOUT_OVERLAY:
        file_hooks.refuse_other_writes(files.diversion(), _refuse)
    return files


def files_of(session: Session, level: Level = "off", allowed: tuple[Host, ...] = ()) -> Files:
    """A session outside a dry run, as that of `eval_shape`, gets a guard when it first asks."""
    if (files := session.find(Files)) is None:
        policy, owner = new_policy(level, keep_files=True, allowed=allowed), os.getpid()
        if level != "off":
            policy = replace(policy, network=network_level(is_supervised=False))

        @session.patches.callback
        def _() -> None:
            if os.getpid() == owner:  # and not a forked child that unwinds
                conclude(policy, Report(), was_cut_off=False)

        return guard_files(session, policy)
    return files


def _provide(policy: Policy, folder: str) -> None:
    """Make a cache's folder, which goes again if it stays empty."""
    for path in reversed(list(real_paths.with_parents(folder))):
        with suppress(OSError):
            os.mkdir(path)
            journal.Journal(policy.folder).add("provided", path)


def _copy_sparsely(source: str, target: str) -> None:
    """Holes stay holes, and the target appears whole."""
    with open(source, "rb", 0) as old, open(part := f"{target}.{os.getpid()}", "wb") as new:
        size, end = os.fstat(old.fileno()).st_size, 0
        with suppress(OSError):  # there is no more data
            while True:
                new.seek(start := old.seek(end, os.SEEK_DATA))
                end = old.seek(start, os.SEEK_HOLE)
                new.write(os.pread(old.fileno(), end - start, start))
        new.truncate(size)
    os.replace(part, target)


def _temporary_folder(policy: Policy) -> str:
    return os.path.join(policy.folder, "tmp")


def _make_temporary_folder(
    policy: Policy,
    original: Callable[..., Any],
    suffix: Any = None,
    prefix: Any = None,
    dir: Any = None,
) -> Any:
    """Where other programs may write too."""
    is_text = not isinstance(suffix, bytes) and not isinstance(prefix, bytes)
    return original(suffix, prefix, _temporary_folder(policy) if dir is None and is_text else dir)


def _list_new_folder(
    policy: Policy, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any
) -> None:
    """Even an unguarded run must leave no checkpoint folder without its weights."""
    original(path, *args, **kwargs)
    if settling.is_checkpoint_folder(full := real_paths.resolve(path, kwargs.get("dir_fd")) or ""):
        journal.Journal(policy.folder).add("created", full)


def _refuse(full: str) -> None:
    message = f"{full} was there before the run, and this write to it can't be diverted"
    if (session := current_session()) is not None:
        session.give_up(UnsupportedError(message), "move the file away, or pass --allow-overwrite")
    raise PermissionError(errno.EACCES, message)


def _blame_the_guard(policy: Policy, error: BaseException) -> Diagnosis | None:
    if policy.level == "overlay":
        is_ours = isinstance(error, OSError) and error.errno in _OVERLAY_LIMITS
        help = f"point TMPDIR to a disk with room, or set {LEVEL_VARIABLE}=python"
    elif policy.level == "landlock":
        follows_a_program = isinstance(
            error, (subprocess.CalledProcessError, FileNotFoundError, AssertionError)
        ) and bool(journal.entries_of(policy.folder, "program"))
        is_refusal = any(text in str(error) for text in ("Permission denied", "unable to open"))
        is_ours = follows_a_program or is_refusal
        help = f"run that step by itself first, or set {LEVEL_VARIABLE}=python"
    else:
        return None
    message = f"{type(error).__name__}: {error}, which may come from the file guard"
    return Diagnosis("unsupported", message, help=help) if is_ours else None


def _named(fate: str, paths: list[str]) -> list[str]:
    names = [display_path(path) for path in paths[:_MAX_NAMED]]
    more = f" and {len(paths) - len(names):,} more, which --json lists" * (len(paths) > len(names))
    return [f"{fate}: {', '.join(names)}{more}"] if paths else []
