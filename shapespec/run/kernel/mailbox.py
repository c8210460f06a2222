"""What one rank can learn from the others while they run."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

from shapespec.run.kernel import processes, real_paths

T = TypeVar("T")

ENDED = "ended"
RANKS_STARTED = "SHAPESPEC_RANKS_STARTED"  # a variable: only the first so many will ever join
MAX_TOGETHER = 64  # ranks that are alive at once, as they must be to agree on late code
_WAITING = "waiting"
_JOINED = "joined"
_MEETING = "meeting-"
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.1  # seconds
_JOIN_SECONDS = 60.0  # it may have to import torch on a busy machine
_INSISTINGS = 20
_open, _replace, _remove = open, os.replace, os.remove  # bound before the file hooks patch them


class Mailbox:
    """Notes that ranks leave for each other in a private folder.

    A rank that waits says so, which lets the launcher start another, or tell it to give up.
    """

    world: str | None = None  # see `SelfStartedMailbox`

    def __init__(self, folder: str, ranks: Sequence[int], rank: int) -> None:
        self._folder, self.ranks, self._rank = folder, frozenset(ranks), rank

    def post(self, key: str, note: Any = None) -> None:
        path = self._path(self._rank, key)
        with _open(path + ".part", "wb") as file:
            pickle.dump(note, file)
        _replace(path + ".part", path)

    def collect(self, rank: int, key: str) -> list[Any]:
        """A list of the note, or an empty one if that rank can't or didn't leave it."""
        if rank not in self.ranks or rank == self._rank:
            return []
        if self._is_pending(rank, key):
            self.post(_WAITING, (rank, key))
            began = time.monotonic()
            while self._is_pending(rank, key):
                # A long wait is polled seldom, or many ranks would keep the cores busy with it.
                time.sleep(min(_SHORTEST_POLL + (time.monotonic() - began) / 8, _LONGEST_POLL))
                self._check_on(rank, key)
        return self._read(rank, key)

    def once_for_all(self, key: str, work: Callable[[], T]) -> T:
        """The result of work that waits for no rank, from any other rank that has begun it."""
        for rank in sorted(self.ranks):
            if self._read(rank, f"begun-{key}"):
                for result in self._read(rank, key) or self.collect(rank, key):
                    return cast(T, result)
        self.post(f"begun-{key}")
        self.post(key, result := work())
        return result

    def meet(self, ranks: Sequence[int], name: str) -> None:
        """Wait until these have come here too, if all can be alive at once."""
        if len(self.ranks) <= MAX_TOGETHER:
            self.post(key := _MEETING + name)
            for rank in reversed(ranks):  # the last starts last, so there is only one long wait
                self.collect(rank, key)

    def insist(self, rank: int, key: str) -> list[Any]:
        """Like `collect`, but when all ranks wait for each other, the others give up first."""
        for _ in range(_INSISTINGS):
            if (note := self.collect(rank, key)) or real_paths.exists(self._path(rank, ENDED)):
                return note or self._read(rank, key)
            _remove(self._path(self._rank, f"without-{rank}-{key}"))
        return []

    def awaited(self) -> tuple[int, str] | None:
        """For the launcher: the rank and note that this rank is waiting for."""
        return next((at for at in self._read(self._rank, _WAITING) if self._is_pending(*at)), None)

    def give_up_on(self, rank: int, key: str) -> None:
        self.post(f"without-{rank}-{key}")

    def _check_on(self, rank: int, key: str) -> None:
        """The launcher does this for the ranks that it has started."""

    def _is_pending(self, rank: int, key: str) -> bool:
        endings = (rank, key), (rank, ENDED), (self._rank, f"without-{rank}-{key}")
        return not any(real_paths.exists(self._path(*ending)) for ending in endings)

    def _read(self, rank: int, key: str) -> list[Any]:
        try:
            with _open(self._path(rank, key), "rb") as file:
                return [pickle.load(file)]
        except FileNotFoundError:
            return []

    def _path(self, rank: int, key: str) -> str:
        return os.path.join(self._folder, f"{rank}-{key}")


def first_to_give_up(awaited: Mapping[int, tuple[int, str]]) -> Collection[int]:
    """Of ranks that all wait for each other. One at a meeting loses nothing by going on."""
    return [rank for rank, (_, key) in awaited.items() if key.startswith(_MEETING)] or awaited


class SelfStartedMailbox(Mailbox):
    """For ranks that a job starts as its own children. No launcher watches them wait."""

    def __init__(self, folder: str, world_size: int, rank: int) -> None:
        started = min(world_size, int(os.environ.get(RANKS_STARTED, world_size)))
        super().__init__(folder, range(started if started > 1 else world_size), rank)
        self.world, self._started = folder, time.monotonic()
        self.post(_JOINED, os.getpid())

    def _check_on(self, rank: int, key: str) -> None:
        if joined := self._read(rank, _JOINED):
            is_hopeless = not processes.is_alive(joined[0]) or self._is_in_a_circle()
        else:
            is_hopeless = time.monotonic() - self._started > _JOIN_SECONDS
        if is_hopeless and self._is_pending(rank, key):
            self.give_up_on(rank, key)

    def _is_in_a_circle(self) -> bool:
        rank, circle = self._rank, {}
        while rank not in circle and (note := self._awaited_by(rank)):
            circle[rank], rank = note, note[0]
        # A second look, as a rank may have posted and then blocked during the first.
        is_closed = rank == self._rank and all(self._awaited_by(r) == n for r, n in circle.items())
        return is_closed and self._rank in first_to_give_up(circle)

    def _awaited_by(self, rank: int) -> tuple[int, str] | None:
        return Mailbox(self._folder, (), rank).awaited()
