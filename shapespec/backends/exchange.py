"""What one rank records of its communication, and the little that it can learn from others."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from shapespec.report.locations import Location

_POLL_SECONDS = 0.005
_open, _stat, _replace = open, os.stat, os.replace  # bound before the overlay patches them


class Group(NamedTuple):
    ranks: tuple[int, ...]
    serial: int = 0  # tells apart groups of the same ranks


class Event(NamedTuple):
    """One collective, send or receive."""

    name: str
    group: Group
    signature: tuple[Any, ...]  # what the other side must agree on
    text: str  # the same for people
    location: Location
    step: int
    blocks: bool = True
    peer: int | None = None  # of a send or receive; None receives from any rank
    tag: int = 0
    splits: tuple[tuple[int, ...], ...] = ()  # all-to-all: elements sent to and due from each rank

    def __str__(self) -> str:
        return f"{self.name} {self.text}".strip()


class Mailbox:
    """Notes that ranks leave for each other in a private folder.

    Ranks start in order and few at a time, so a rank only ever waits for an earlier one.
    """

    def __init__(self, folder: str, ranks: Sequence[int], rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._earlier = frozenset(ranks[: list(ranks).index(rank)])

    def can_hear(self, rank: int) -> bool:
        return rank in self._earlier

    def post(self, key: str, note: Any) -> None:
        path = self._path(self._rank, key)
        with _open(path + ".part", "wb") as file:
            pickle.dump(note, file)
        _replace(path + ".part", path)

    def collect(self, rank: int, key: str) -> list[Any]:
        """A list of the note, or an empty one if that rank can't or didn't leave it."""
        while self.can_hear(rank):
            ended = _exists(self._path(rank, "ended"))
            if _exists(path := self._path(rank, key)):
                with _open(path, "rb") as file:
                    return [pickle.load(file)]
            if ended:
                break
            time.sleep(_POLL_SECONDS)
        return []

    def _path(self, rank: int, key: str) -> str:
        return os.path.join(self._folder, f"{rank}-{key}")


def _exists(path: str) -> bool:
    try:
        return bool(_stat(path))
    except FileNotFoundError:
        return False
