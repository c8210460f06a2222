"""What one rank can learn from the others while they run."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Sequence
from typing import Any

from shapespec.run.isolation import real_paths

ENDED = "ended"
_WAITING = "waiting"
_POLL_SECONDS = 0.01
_open, _replace = open, os.replace  # bound before the overlay patches them


class Mailbox:
    """Notes that ranks leave for each other in a private folder.

    A rank that waits says so, which lets the launcher start another, or tell it to give up.
    """

    def __init__(self, folder: str, ranks: Sequence[int], rank: int) -> None:
        self._folder, self._ranks, self._rank = folder, frozenset(ranks), rank

    def post(self, key: str, note: Any = None) -> None:
        path = self._path(self._rank, key)
        with _open(path + ".part", "wb") as file:
            pickle.dump(note, file)
        _replace(path + ".part", path)

    def collect(self, rank: int, key: str) -> list[Any]:
        """A list of the note, or an empty one if that rank can't or didn't leave it."""
        if rank not in self._ranks or rank == self._rank:
            return []
        if self._is_pending(rank, key):
            self.post(_WAITING, (rank, key))
            while self._is_pending(rank, key):
                time.sleep(_POLL_SECONDS)
        return self._read(rank, key)

    def awaited(self) -> tuple[int, str] | None:
        """For the launcher: the rank and note that this rank is waiting for."""
        return next((at for at in self._read(self._rank, _WAITING) if self._is_pending(*at)), None)

    def give_up_on(self, rank: int, key: str) -> None:
        self.post(f"without-{rank}-{key}")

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
