"""Which of the scanned batches a training loop gets to see."""

from __future__ import annotations

from collections.abc import Iterable

from shapespec.run.loaders.readers import Item, samples_among
from shapespec.run.loaders.summary import Extreme, Novelty

_MAX_NEW_SPECS = 16  # padding to the longest sample makes almost every batch new
_MAX_HELD = 32
_MAX_EXTREMES = 64
RANK_PERIOD = 13


def longest_whole_pass(steps: int, ranks: int) -> int:
    """A loader of up to this many batches is not shortened."""
    return steps if ranks == 1 else max(steps, RANK_PERIOD + 3)


def rank_count(length: int, whole: int) -> int:
    """How many batches a rank gets. One more in the loader is one more here, but for a wrap.

    No bounded count can keep growing with the length; where it wraps the counts still differ.
    """
    if length <= whole:
        return length
    return whole - RANK_PERIOD + 1 + (length - whole - 1) % RANK_PERIOD


class BatchSelection:
    """Holds the batches with an odd sample, a new spec or a range's end, some spare, the last."""

    def __init__(self, spares: int, full: bool, odd_samples: Iterable[int] = ()) -> None:
        self._odd_samples = set(odd_samples)
        self._odd: list[Item] = []
        self.last: Item | None = None
        self.spares: list[Item] = []
        self._spares_wanted, self._full = spares, full
        self._novel: list[Item] = []
        self._extremes: dict[Extreme, Item] = {}

    def offer(self, item: Item, novelty: Novelty) -> None:
        self.last = item
        if len(self.spares) < self._spares_wanted:
            self.spares.append(item)
        if found := self._odd_samples and samples_among(item.indices, self._odd_samples):
            self._odd_samples -= found
            self._odd.append(item)
        has_room = self._full or len(self._novel) < _MAX_NEW_SPECS
        if (novelty.new_spec and has_room) or (novelty.new_kind and len(self._novel) < _MAX_HELD):
            self._novel.append(item)
        for extreme in novelty.extremes:  # a later, wider batch takes the place of an earlier one
            if extreme in self._extremes or len(self._extremes) < _MAX_EXTREMES:
                self._extremes[extreme] = item

    def overflow(self) -> list[Item]:
        """Batches to give before the scan is over, so that a full scan holds only a few."""
        if not self._full or len(self._novel) <= _MAX_HELD:
            return []
        early, self._novel = self._novel[:-1], self._novel[-1:]
        given = {item.position for item in early}
        self._extremes = {k: v for k, v in self._extremes.items() if v.position not in given}
        self._odd = [item for item in self._odd if item.position not in given]
        return early

    def chosen(self, count: int | None = None) -> list[Item]:
        """In the epoch's order, ending with the last one read; exactly `count`, if there are."""
        if self.last is None:
            return []
        pool = [*self._odd, *self._extremes.values(), *self._novel, *(self.spares if count else ())]
        items = {item.position: item for item in pool if item.position != self.last.position}
        kept = list(items)[: count and count - 1]
        return [*(items[position] for position in sorted(kept)), self.last]
