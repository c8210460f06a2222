"""Which processes belong to a run, and how far it has got, as its journal tells any of them."""

from __future__ import annotations

import os
from collections.abc import Iterator

from shapespec.report.locations import Location
from shapespec.run.isolation.journal import Entry, Journal
from shapespec.run.isolation.network.hosts import Host
from shapespec.run.kernel import processes


class Roster:
    def __init__(self, folder: str) -> None:
        self._folder, self._journal = folder, Journal(folder)
        self._phases: set[str] = set()
        self._guarded: set[int] = set()  # they run the guards in Python
        self._parents: set[int] = set()  # all that descends from them is the job's
        self._bound: list[Host] = []
        self.programs: dict[int, tuple[Location, str]] = {}  # the line that started each, and how
        self.refused: list[Entry] = []  # by the kernel: the process and its parents, and the host
        self.connected: list[Entry] = []  # before the kernel began to: the inode and the host

    def catch_up(self) -> Roster:
        with self._journal.thread_lock():
            for kind, *facts in self._journal.news():
                if kind in ("abstract", "late", "command"):
                    self._phases.add(kind)
                elif kind in ("guarded", "child"):
                    self._guarded.add(facts[0])
                elif kind == "unguarded":
                    self._guarded.discard(facts[0])
                elif kind == "started":
                    self.programs[facts[0]] = Location(*facts[1]), facts[2]
                elif kind == "bound":
                    self._bound.append(Host(*facts))
                elif kind in ("refused", "connected"):
                    getattr(self, kind).append(facts)
                if kind in ("supervisor", "child", "started"):
                    self._parents.add(facts[0])
        return self

    @property
    def has_abstract_arrays(self) -> bool:
        return bool(self.catch_up()._phases - {"command"})

    def may_reach_out(self, pid: int) -> bool:
        """A job may download until it makes a tensor. A command's programs might submit it."""
        is_program = "command" in self.catch_up()._phases and not self.is_guarded(pid)
        return not (self.has_abstract_arrays or is_program)

    @property
    def is_late(self) -> bool:
        return "late" in self.catch_up()._phases

    def is_guarded(self, pid: int) -> bool:
        return pid in self.catch_up()._guarded

    def has_bound(self, host: Host) -> bool:
        """For systems that don't say who listens."""
        bound = self.catch_up()._bound
        return host in bound or any(host.port and host.port == each.port for each in bound)

    def has(self, pid: int) -> bool:
        """One that a shell left in the background has a new parent, and still our environment."""
        if self.is_guarded(pid):
            return True
        mark = os.fsencode(self._folder)
        return any(
            each in self._parents or mark in processes.proc_file(each, "environ")
            for each in processes.lineage(pid)
        )

    def pids(self) -> Iterator[int]:
        return filter(self.has, processes.running())

    def programs_around(self, pid: int) -> list[int]:
        """A process and its parents, as far as the Python process that started the outermost."""
        found = [pid]
        for parent in processes.lineage(pid)[1:]:
            if self.is_guarded(found[-1]) or self.is_guarded(parent):
                break
            found.append(parent)
        return found
