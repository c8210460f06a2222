"""Finding the few samples of a dataset that are unlike the rest, within a bounded time.

Each field of a sample is measured: its length on each axis and, for integers and masks, its least
and greatest value. A sample is odd if few others reach its end of one of these ranges. That covers
the longest, the shortest and the empty one, extreme ids, and masks that are all true or all false.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SECONDS = 3.0  # of CPU time, so that a busy machine reads as much as an idle one
_TRIAL_SECONDS = 0.15
_WORTHWHILE = 2000  # samples in the whole time; below that the scan of batches reads as many
_MIN_SHARE = 0.01
_CHUNK = 64
_MAX_ODD = 12
_MAX_DEPTH, _MAX_PARTS, _MAX_MEASURES, _MAX_VALUES = 4, 32, 512, 1 << 16
_COMMON = 5  # a sample that the loop's other batches hold this often needs no batch of its own

Where = tuple[Hashable, ...]
Measure = tuple[Where, int]
AsArray = Callable[[Any], NDArray[Any] | None]  # for a framework's tensor


class OddSamples(NamedTuple):
    indices: tuple[int, ...]  # the rarest first
    read: int
    total: int


@dataclasses.dataclass(slots=True)
class _End:
    value: int
    index: int
    count: int = 1


class SampleExtremes:
    """The samples at both ends of each measure."""

    def __init__(self, as_array: AsArray) -> None:
        self.read = 0
        self.failed: list[int] = []
        self._as_array = as_array
        self._ends: dict[Where, tuple[_End, _End]] = {}

    def add(self, index: int, sample: object) -> None:
        self.read += 1
        for where, value in self._measures(sample, ()):
            self._note(where, value, index)

    def add_column(self, where: Where, column: NDArray[Any], indices: Sequence[int]) -> None:
        """One integer field of many samples at once, a row for each."""
        rows = column.reshape(len(column), -1)
        if rows.size:
            for name, values in (("least", rows.min(axis=1)), ("most", rows.max(axis=1))):
                for row in (int(values.argmin()), int(values.argmax())):
                    count = int((values == values[row]).sum())
                    self._note((*where, name), int(values[row]), indices[row], count)

    def result(self, total: int, given: int) -> OddSamples:
        """`given` is how many samples the loop gets anyway."""
        ends = sorted((end for pair in self._ends.values() for end in pair), key=lambda e: e.count)
        most = min(_COMMON * self.read / max(given, 1), self.read / 4)
        rare = [end.index for end in ends if end.count <= most]
        return OddSamples((*dict.fromkeys([*self.failed[:1], *rare]),)[:_MAX_ODD], self.read, total)

    def _note(self, where: Where, value: int, index: int, count: int = 1) -> None:
        ends = self._ends.get(where)
        if ends is None:
            if len(self._ends) < _MAX_MEASURES:
                self._ends[where] = _End(value, index, count), _End(value, index, count)
            return
        low, high = ends
        if value < low.value:
            low.value, low.index, low.count = value, index, count
        elif value == low.value:
            low.count += count
        if value > high.value:
            high.value, high.index, high.count = value, index, count
        elif value == high.value:
            high.count += count

    def _measures(self, value: Any, where: Where) -> Iterator[Measure]:
        if value is None or isinstance(value, float):
            yield (*where, type(value).__name__), 0  # rare if few samples have this measure at all
        elif isinstance(value, (int, np.integer, np.bool_)):
            yield where, int(value)
        elif isinstance(value, (str, bytes)):
            yield (*where, "length"), len(value)
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            yield from self._measures_of_array(value, where)
        elif len(where) >= _MAX_DEPTH:
            return
        elif isinstance(value, (list, tuple)):
            yield from self._measures_of_sequence(value, where)
        elif isinstance(value, Mapping) or hasattr(value, "__dict__"):
            fields = value if isinstance(value, Mapping) else vars(value)
            yield (*where, "length"), len(fields)
            for key, _ in zip(fields, range(_MAX_PARTS), strict=False):
                yield from self._measures(fields[key], (*where, key))

    def _measures_of_array(self, array: Any, where: Where) -> Iterator[Measure]:
        values = array if isinstance(array, np.ndarray) else self._as_array(array)
        shape = array.shape if values is None else values.shape
        for axis, size in enumerate(shape):
            yield (*where, len(shape), axis), size
        if values is not None and values.dtype.kind in "biu" and 0 < values.size <= _MAX_VALUES:
            yield (*where, "least"), int(values.min())
            yield (*where, "most"), int(values.max())

    def _measures_of_sequence(self, items: Sequence[Any], where: Where) -> Iterator[Measure]:
        yield (*where, "length"), len(items)
        if where and items and set(map(type, items)) <= {int, bool}:
            yield (*where, "least"), min(items)
            yield (*where, "most"), max(items)
        else:  # the fields of a record, or else items of one kind
            is_record = isinstance(items, tuple) or not where
            for position, item in enumerate(items[:_MAX_PARTS]):
                yield from self._measures(item, (*where, position if is_record else "item"))


def scan(
    fetch: Callable[[list[int]], Sequence[object]],
    indices: Sequence[int],
    extremes: SampleExtremes,
    sharers: int = 1,
) -> None:
    """Measure as many samples as the time allows, in stretches from all parts of the data.

    `sharers` is how many ranks divide the data, and so the time, between them.
    """
    seconds = SECONDS / sharers
    began, wall = time.thread_time(), time.monotonic()
    for chunk in _chunks(indices):
        try:
            samples = fetch(chunk)
        except Exception:
            samples = []
        if len(samples) == len(chunk):
            for index, sample in zip(chunk, samples, strict=True):
                extremes.add(index, sample)
        elif not _add_singly(fetch, chunk, extremes):
            return
        spent = max(time.thread_time() - began, (time.monotonic() - wall) / 2)
        reach = extremes.read * seconds / max(spent, 1e-6)
        if spent > seconds and 2 * reach < len(indices):  # what is over half done is finished
            return
        useful = max(min(_WORTHWHILE / sharers, len(indices)), _MIN_SHARE * len(indices))
        if spent > _TRIAL_SECONDS and reach < useful:
            return


def _add_singly(
    fetch: Callable[[list[int]], Sequence[object]], chunk: list[int], extremes: SampleExtremes
) -> bool:
    """A sample that can't be read is odd too. False if most are so: then they aren't for us."""
    for index in chunk:
        try:
            (sample,) = fetch([index])
        except Exception:
            extremes.failed.append(index)
        else:
            extremes.add(index, sample)
    return len(extremes.failed) <= max(extremes.read // 2, 1)


def _chunks(indices: Sequence[int]) -> Iterator[list[int]]:
    """Every index once. The first few come singly, as one may take long."""
    head = min(len(indices), _CHUNK // 4)
    yield from ([int(indices[position])] for position in range(head))
    count = -(-(len(indices) - head) // _CHUNK)
    stride = int(count * 0.618) or 1
    while math.gcd(stride, count) > 1:
        stride += 1
    for number in range(count):
        start = head + number * stride % count * _CHUNK
        yield list(map(int, indices[start : start + _CHUNK]))
