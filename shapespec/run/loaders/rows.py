"""One pass over a table whose batches are runs of rows, which it gives for a slice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shapespec.run.loaders import odd_samples
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.readers import StreamReader


class RowReader(StreamReader):
    def __init__(self, table: Any, size: int, drops_last: bool, own: Iterator[Any]) -> None:
        self._starts = range(0, len(table) - (size - 1) * drops_last, size)
        super().__init__(own, len(self._starts))
        self.seekable, self.samples, self.batch_size = True, len(table), size
        self._table = self.dataset = table
        self.order = Order(len(table), size)
        self.order.add(range(len(table)))
        self.order.finish(drops_last=drops_last)
        self._wanted: list[int] = []  # the positions of the batches with odd samples

    def seek_odd_samples(self, given: int) -> odd_samples.OddSamples:
        rows, extremes = range(len(self._table)), odd_samples.SampleExtremes(np.asarray)
        odd_samples.scan(lambda chunk: [self._table[row] for row in chunk], rows, extremes)
        found = extremes.result(len(rows), given)
        self._wanted = [row // self._starts.step for row in found.indices]
        return found

    def __next__(self) -> Any:
        following = self.position + 1
        chosen = min([self.choose(following), *(n for n in self._wanted if n >= following)])
        if chosen >= len(self._starts):
            raise StopIteration
        first = self._starts[chosen]
        self.indices = range(first, min(first + self._starts.step, len(self._table)))
        self.position, self.rows = chosen, len(self.indices)
        return self._table[first : first + self.rows]
