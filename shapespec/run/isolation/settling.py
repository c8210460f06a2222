"""Deciding which of the files that a job made stay, and removing the others.

When the first abstract array is made, every new file gets a fingerprint. A file that still has it
in the end was prepared from real data, and stays. So does what is in a library's download cache.
"""

from __future__ import annotations

import hashlib
import io
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from shapespec.run.isolation import journal, overlay
from shapespec.run.isolation.diversion import Diversion
from shapespec.run.isolation.policy import Policy
from shapespec.run.kernel import real_paths
from shapespec.run.kernel.real_paths import is_inside, with_parents

_PREPARED = "prepared"
_CLOCK_TICK_NS = 20_000_000  # file times are no finer than the kernel's tick
HEAD_BYTES = 1 << 20
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|step|epoch)[-_]\d+")
_open, _lstat, _listdir = io.open, os.lstat, os.listdir  # before any patch


class _Fingerprint(NamedTuple):
    size: int
    modified: int
    digest: str | None  # of a file in use, since a write through a memory map leaves no time


@dataclass
class Settled:
    kept: list[str] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # new ones that hold what was kept
    spared: dict[str, str] = field(default_factory=dict)  # old files, and what the job did to them


def note_prepared(policy: Policy) -> None:
    """Take the fingerprints, unless another process of the run was first."""
    with journal.Journal(policy.folder).locked():
        if real_paths.exists(os.path.join(policy.folder, _PREPARED)):
            return
        prints, in_use = {}, _files_in_use()
        for path, place in _written(policy).items():
            with suppress(OSError):
                if stat.S_ISDIR((facts := _lstat(place)).st_mode) or policy.caches.holds(path):
                    continue
                access = in_use.get(path, in_use.get(place)) if in_use else None
                digest = None if access is None else _digest(place)
                # A stream that is still open is a log, and a blank file awaits its contents.
                if access != os.O_WRONLY and digest != "":
                    prints[path] = _Fingerprint(facts.st_size, facts.st_mtime_ns, digest)
        if any(time.time_ns() - each.modified < _CLOCK_TICK_NS for each in prints.values()):
            time.sleep(_CLOCK_TICK_NS / 1e9)
        journal.post(policy.folder, _PREPARED, prints)


def note_weightless(policy: Policy, data: bytes) -> None:
    """No file that starts with these bytes stays, whatever the policy."""
    head = data[:HEAD_BYTES]
    journal.Journal(policy.folder).add("weightless", len(head), hashlib.sha256(head).hexdigest())


def is_checkpoint_folder(path: str) -> bool:
    return bool(_CHECKPOINT_FOLDER.fullmatch(os.path.basename(path)))


def settle(policy: Policy, *, was_cut_off: bool) -> Settled:
    """Call this from outside the guard, when no process of the job is left."""
    files = Diversion(policy)
    files.catch_up()
    really_made = set() if policy.level == "overlay" else files.created
    for path in sorted(files.shown | set(filter(files.is_diverted, really_made)), reverse=True):
        with suppress(OSError):
            if real_paths.is_folder(path):
                os.rmdir(path)
            elif path in really_made or real_paths.link_target(path) == files.scratch(path):
                os.remove(path)
    written = _written(policy)
    new = {p: place for p, place in written.items() if place == p or not real_paths.exists(p)}
    settled = Settled(spared=_spared(policy, written))
    staying = _Choice(policy, files, settled.spared, was_cut_off).among(new)
    for path in sorted(staying):
        if new[path] != path and not _bring_out(new[path], path):
            staying.discard(path)
    remove_all(path for path in new.keys() - staying if new[path] == path)
    parents = {parent for path in new for parent in with_parents(os.path.dirname(path))}
    settled.folders = sorted(staying & parents, reverse=True)
    for path in sorted(new.keys() - parents):
        if "__pycache__" not in path.split(os.sep):
            is_there = path in staying or (new[path] == path and real_paths.exists(path))
            (settled.kept if is_there else settled.discarded).append(path)
    return settled


def remove_all(paths: Iterable[str]) -> None:
    """A folder stays if it still holds anything, whoever wrote that."""
    for path in sorted(paths, reverse=True):
        with suppress(OSError):
            os.rmdir(path) if real_paths.is_folder(path) else os.remove(path)


class _Choice:
    def __init__(
        self, policy: Policy, files: Diversion, spared: dict[str, str], was_cut_off: bool
    ) -> None:
        self._policy, self._files, self._spared = policy, files, spared
        self._prepared: dict[str, _Fingerprint] | None = None  # None: all is real
        if policy.discards:
            # A job that was cut off while it prepared may have left half a file.
            fallback: list[dict[str, _Fingerprint]] = [{}] if was_cut_off else []
            self._prepared = next(iter(journal.read(policy.folder, _PREPARED) + fallback), None)
            # What was prepared from a sample must not be taken for the real data's.
            self._prepared = {} if policy.data else self._prepared
        self._weightless = {tuple(e) for e in journal.entries_of(policy.folder, "weightless")}
        self._moved: set[tuple[int, int]] | None = None

    def among(self, new: dict[str, str]) -> set[str]:
        folders = {path for path, place in new.items() if real_paths.is_folder(place)}
        weightless = {path for path in new.keys() - folders if self._is_weightless(new[path])}
        weightless |= self._files.unsaved
        # A later run would resume from such a folder, and find no weights in it.
        hollow = {os.path.dirname(path) for path in weightless} & folders
        hollow = set(filter(is_checkpoint_folder, hollow))
        doomed = weightless | hollow | self._made_by_late_code()
        keeps_empty = self._keeps_empty_folders()
        staying = {
            path
            for path, place in new.items()
            if doomed.isdisjoint(with_parents(path))
            and (keeps_empty if path in folders else self._keeps_file(path, place))
        }
        staying |= {parent for path in staying for parent in with_parents(path) if parent in new}
        for path in list(staying):
            if (target := real_paths.link_target(new[path])) is not None:
                target = os.path.normpath(os.path.join(os.path.dirname(path), target))
                if target in new and target not in staying:
                    staying.discard(path)
        return staying

    def _made_by_late_code(self) -> set[str]:
        """They go in an unguarded run too."""
        policy = self._policy
        if policy.level != "off" or policy.keep_files:
            return set()
        entries = dropwhile(lambda entry: entry[0] != "late", journal.Journal(policy.folder).news())
        made = {facts[0] for kind, *facts in entries if kind in ("created", "diverted")}
        return {path for path in made if not policy.caches.holds(path)}

    def _keeps_empty_folders(self) -> bool:
        may_be_old_one_renamed = any(map(real_paths.is_folder, self._spared))
        return self._prepared is None and not may_be_old_one_renamed

    def _keeps_file(self, path: str, place: str) -> bool:
        try:
            facts = _lstat(place)
            if place != path and self._is_old_file_renamed(path, place, facts):
                return False
            if self._prepared is None or self._policy.caches.holds(path):
                return True
            before = self._prepared.get(path)
            if before is None or before[:2] != (facts.st_size, facts.st_mtime_ns):
                return False
            return before.digest is None or before.digest == _digest(place)
        except OSError:
            return False

    def _is_old_file_renamed(self, path: str, place: str, facts: os.stat_result) -> bool:
        """The old one is still where it was, and the real run will want to rename it."""
        if self._files.alias_target(place) or path in self._files.copied:
            return True
        if self._policy.level == "overlay" and overlay.has_mark(place, "origin"):
            return True
        if self._moved is None:  # `mv` copies where it can't rename, and keeps the time
            self._moved = set()
            for old in (old for old, fate in self._spared.items() if fate != "overwritten"):
                with suppress(OSError):
                    everything = [_lstat(old), *(each for _, each in real_paths.walk(old))]
                    self._moved.update((each.st_size, each.st_mtime_ns) for each in everything)
        return (facts.st_size, facts.st_mtime_ns) in self._moved

    def _is_weightless(self, place: str) -> bool:
        with suppress(OSError):
            if self._weightless and stat.S_ISREG(_lstat(place).st_mode):
                with _open(place, "rb") as file:
                    head = file.read(HEAD_BYTES)
                return any(
                    hashlib.sha256(head[:size]).hexdigest() == digest
                    for size, digest in self._weightless
                )
        return False


def _written(policy: Policy) -> dict[str, str]:
    """Each path that the job has made or changed and that it still sees, and where it really is."""
    files = Diversion(policy)
    files.catch_up()
    found = {
        path: place for path, place, facts in _in_layers(policy) if not overlay.is_deletion(facts)
    }
    for path in files.created if policy.level != "overlay" else ():
        is_ours = is_inside(path, policy.folder)  # as after a rename in the scratch folder
        if real_paths.exists(path) and not (is_ours or files.is_diverted(path)):
            found.setdefault(path, path)
    if policy.level == "off":  # an unguarded run may have listed only the folder
        for folder in filter(is_checkpoint_folder, list(found)):
            found |= {
                path: path for path, _ in real_paths.walk(folder) if not files.is_diverted(path)
            }
    root = files.scratch(os.sep).rstrip(os.sep)
    for place, _ in real_paths.walk(root):
        if files.is_diverted(path := place.removeprefix(root)):
            found[path] = place
    return {path: place for path, place in found.items() if not files.is_supplied(path)}


def _in_layers(policy: Policy) -> Iterator[tuple[str, str, os.stat_result]]:
    for real, upper in (
        journal.entries_of(policy.folder, "layer") if policy.level == "overlay" else ()
    ):
        for place, facts in real_paths.walk(upper):
            if not is_inside(
                path := real.rstrip(os.sep) + place.removeprefix(upper), policy.folder
            ):
                yield path, place, facts


def _spared(policy: Policy, written: dict[str, str]) -> dict[str, str]:
    spared: dict[str, str] = {}
    supplied = journal.entries_of(policy.folder, "supplied")
    for path, fate in journal.entries_of(policy.folder, "spared"):
        spared.setdefault(path, fate)
    for path, place, facts in _in_layers(policy):
        if not real_paths.exists(path) or policy.caches.holds(path) or path.endswith(".lock"):
            continue
        if any(is_inside(path, each) for (each,) in supplied):
            continue
        if not stat.S_ISDIR(facts.st_mode):
            spared[path] = "deleted" if overlay.is_deletion(facts) else "overwritten"
        elif overlay.has_mark(place, "opaque") and not overlay.has_mark(place, "origin"):
            with suppress(OSError):
                gone = (os.path.join(path, name) for name in _listdir(path))
                spared |= {old: "deleted" for old in gone if old not in written}
    return spared


def _bring_out(place: str, path: str) -> bool:
    """Put a file from the scratch folder where the job made it, and never over another."""
    parent = os.path.dirname(path)
    partial = os.path.join(parent, f".shapespec-{os.getpid()}")
    if os.path.realpath(parent) != parent:  # the job had replaced a link by a folder
        return False
    try:
        if real_paths.is_folder(place):
            os.mkdir(path, stat.S_IMODE(_lstat(place).st_mode))
        elif (target := real_paths.link_target(place)) is not None:
            os.symlink(target, path)
        elif not stat.S_ISREG(_lstat(place).st_mode):
            return False
        else:
            try:
                os.link(place, path)
            except OSError:  # another device, or one without links
                shutil.copy2(place, partial)
                if real_paths.exists(path):
                    raise
                os.rename(partial, path)
    except OSError:
        with suppress(OSError):
            os.remove(partial)
        return False
    return True


def _files_in_use() -> dict[str, int]:
    """The files that this process has open for writing, with `O_WRONLY` or `O_RDWR`."""
    in_use: dict[str, int] = {}
    with suppress(OSError), _open("/proc/self/maps", "rb") as maps:
        for fields in (line.rstrip(b"\n").split(maxsplit=5) for line in maps):
            if fields[1] == b"rw-s" and fields[5:]:
                in_use[os.fsdecode(fields[5])] = os.O_RDWR
    with suppress(OSError, ImportError):
        from fcntl import F_GETFL, fcntl

        for descriptor in map(int, _listdir("/dev/fd")):
            with suppress(OSError):
                if access := fcntl(descriptor, F_GETFL) & os.O_ACCMODE:
                    in_use[real_paths.path_of(descriptor)] = access
    return in_use


def _digest(place: str) -> str:
    """Empty for a file that holds nothing but zeros after its header."""
    digest, is_blank, start = hashlib.sha256(), True, 128  # the header of a `.npy`
    with _open(place, "rb") as file:
        is_npy = file.read(6) == b"\x93NUMPY"
        file.seek(0)
        while chunk := file.read(HEAD_BYTES):
            digest.update(chunk)
            is_blank = is_blank and not chunk[start * is_npy :].strip(b"\0")
            start = 0
    return "" if is_blank else digest.hexdigest()
