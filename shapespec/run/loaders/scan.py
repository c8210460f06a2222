"""Reading a bounded, seeded, spread-out sample of the rest of an epoch, and its last batch."""

from __future__ import annotations

import math
import random
import time
from bisect import bisect_left
from collections.abc import Iterator

from shapespec.run.loaders.readers import Item, Reader, take

MAX_BATCHES, MIN_BATCHES, MAX_SAMPLES = 128, 16, 2048
STREAM_BATCHES = 512  # of a stream whose end is not known
MAX_WALKED_SAMPLES = 20_000  # of a stream whose last batch could be inferred instead


def spread(start: int, stop: int, count: int) -> list[int]:
    """One position from each of `count` equal stretches, and the last."""
    span = stop - start
    if span <= count + 1:
        return list(range(start, stop))
    if not count:
        return [stop - 1]
    # Not a fixed stride, which would keep missing a fault that recurs with a period.
    draw = random.Random(0).randrange
    edges = [start + (span - 1) * k // count for k in range(count + 1)]
    return [*map(draw, edges, edges[1:]), stop - 1]


class Scan(Iterator[Item]):
    """Goes on from where `reader` stands. It survives an error in a batch, as loaders do.

    `count` overrides the size of the sample. Nothing at or past `stop` is read. `seconds` bounds
    the reading of streams, and with `hurry` also thins out the sample of a slow loader.
    """

    def __init__(
        self,
        reader: Reader,
        *,
        full: bool = False,
        count: int | None = None,
        stop: int | None = None,
        seconds: float = math.inf,
        hurry: bool = False,
    ) -> None:
        self.reached_end = False
        self._reader, self._full, self._hurry = reader, full, hurry
        self._start, self._stop = reader.position + 1, stop
        self._seconds, self._began = math.inf if full else seconds, time.monotonic()
        self._read = 0
        fitting = min(max(MAX_SAMPLES // (reader.batch_size or 1), MIN_BATCHES), MAX_BATCHES)
        self._count = fitting if count is None else count
        self._stream_count = STREAM_BATCHES if count is None else count
        if reader.seekable and not full:
            end = min(reader.length or 0, math.inf if stop is None else stop)
            own = min(max(self._count // reader.sharers, MIN_BATCHES), self._count)
            reader.choose = _Route(spread(self._start, int(end), own), self._time_share())

    def __next__(self) -> Item:
        if self.reached_end or self._has_read_enough():
            raise StopIteration
        try:
            item = take(self._reader)
        except StopIteration:
            self.reached_end = True
            raise
        self._read += 1
        return item

    def _time_share(self) -> float:
        return self._seconds if self._hurry else math.inf

    def _has_read_enough(self) -> bool:
        reader, elapsed = self._reader, time.monotonic() - self._began
        following = reader.position + 1
        if self._stop is not None and following >= self._stop:
            return True
        if self._full:
            return False
        late = elapsed > self._seconds
        if reader.length is None or following > reader.length:  # or it outlasts its `len()`
            return late or self._read >= self._stream_count + self._count * reader.seekable
        if reader.seekable or following == reader.length:
            return False
        left = reader.length - following
        if reader.can_infer_last and self._stop is None:
            far = left * (reader.batch_size or 1) > MAX_WALKED_SAMPLES or not self._count
            if late or (far and self._read >= self._count):
                last = reader.length - 1
                reader.choose = lambda position: max(position, last)
            return False
        # Only walking leads to the last batch. Give up as soon as it is clearly out of reach.
        hopeless = elapsed * left > 2 * min(self._seconds, 60) * self._read or not self._count
        return late or (self._read >= self._count and hopeless)


class _Route:
    """Answers a reader's `choose`. It runs ahead of the scan when there are workers."""

    def __init__(self, positions: list[int], seconds: float) -> None:
        self._positions, self._seconds, self._began = positions, seconds, time.monotonic()

    def __call__(self, position: int) -> int:
        index = bisect_left(self._positions, position)
        if index == len(self._positions):
            return position
        # The second half of the time is shared out evenly; in the first, nothing is left out.
        share = min(2 * (time.monotonic() - self._began) / self._seconds - 1, 1.0)
        return self._positions[max(index, int(share * (len(self._positions) - 1)))]
