"""What a dry run has learnt about its loaders."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from shapespec.report.locations import Location
from shapespec.run.job.frames import Stack
from shapespec.run.kernel.events import Query
from shapespec.run.kernel.session import Diagnosis, Session
from shapespec.run.loaders.batch_checks import ValueSigns
from shapespec.run.loaders.odd_samples import OddSamples
from shapespec.run.loaders.reading_loops import ReadingLoop
from shapespec.run.loaders.summary import Summary

_MAX_CUTS = 32


@dataclass(eq=False)
class Record:
    """One loader, or all that one line builds alike, as when each epoch gets a new one."""

    name: str
    location: Location  # where it was first iterated
    length: int | None
    batch_size: int | None
    summary: Summary = field(default_factory=Summary)
    signs: ValueSigns = field(default_factory=ValueSigns)
    remarked: set[object] = field(default_factory=set)
    passes: int = 0
    given: int = 0
    read: int = 0  # in the pass that read the most
    last_batch: str = "not reached"
    odd_samples: OddSamples | None = None
    repeats: int = 0  # samples that stood in for ones that are slow to build
    scanned: bool = False
    trained: bool = False
    after_training: bool = False  # unlike a loader that only computes statistics beforehand

    def coverage(self) -> dict[str, Any]:
        counts = {"length": self.length, "read": self.read, "last_batch": self.last_batch}
        coverage: dict[str, Any] = {**counts, "given": self.given, "passes": self.passes}
        if (odd := self.odd_samples) is not None:
            coverage["samples"] = {"total": odd.total, "read": odd.read, "odd": list(odd.indices)}
        return coverage | ({"repeated_samples": self.repeats} if self.repeats else {})


@dataclass(eq=False)
class Cut:
    """A pass whose loop did not get every batch."""

    record: Record
    stack: Stack  # of the user's frames, when the loop asked for a batch
    site: ReadingLoop | None
    samples: int | None
    given: int = 0
    rows: int = 0
    ended: bool = False  # its last batch has been given
    is_over: bool = False  # and its loop has asked for another


class Shortened(NamedTuple):
    """An event: it has just turned out that a pass will not give all of its batches."""

    cut: Cut


@dataclass
class GoesWhole(Query[bool]):
    """A shortened pass that trains nears its end. Is it to have its true length after all?"""

    own: Any


@dataclass
class Records:
    session: Session
    cuts: deque[Cut] = field(default_factory=lambda: deque(maxlen=_MAX_CUTS))
    trained_from: set[Stack] = field(default_factory=set)
    final_batches: int = 0  # how often a shortened pass has given its last batch
    running: WeakSet[Any] = field(default_factory=WeakSet)  # the passes that have not ended

    def warn(self, found: Diagnosis, location: Location) -> None:
        message = found.message or ""
        self.session.add(
            "warning", found.code, message, notes=found.notes, help=found.help, location=location
        )
