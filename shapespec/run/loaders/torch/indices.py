"""Feeding a `DataLoader` the indices of chosen batches, and passing over the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from shapespec import integrations
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.readers import length_of, samples_among

# Up to here, running through a sampler takes a few seconds at most.
_MAX_WALKED_INDICES = 50_000_000
_MAX_WALKED_DRAWS = 200_000  # with replacement, torch draws only 32 indices a call
_MAX_WALKED_BATCHES = 5_000_000
_MIN_SLICED_SHUFFLE = 100_000
_READ_AHEAD = 1 << 16
_ENDLESS_SAMPLES = 10**9  # a `num_samples` this large is a way to say "forever"
_TRUE_TO_LENGTH = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Ticket(NamedTuple):
    position: int
    indices: Any
    inferred: bool = False


class IndexFeed:
    """Stands in for a loader's sampler. `choose(p)` is the position to read when `p` is next."""

    def __init__(
        self, loader: data.DataLoader[Any], choose: Callable[[int], int], order: Order | None
    ) -> None:
        self._order = order or Order(0, is_lost=True)
        self.tickets: deque[Ticket] = deque()  # one for each batch that was ordered
        self.length = length_of(loader)
        self.is_stream = isinstance(loader.dataset, data.IterableDataset)
        self.wanted: set[int] = set()  # samples whose batches are not passed over
        self._choose = choose
        source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._source = source
        self._plain = type(self._source) is data.BatchSampler
        self.samples: int | None = None
        if self._plain:
            self.samples = length_of(loader.dataset if self.is_stream else self._source.sampler)
        self.seekable = not self.is_stream and self._is_walkable()
        # Each worker ends a stream with a short batch, unless they share the samples out.
        one_tail = (
            not self.is_stream
            or loader.num_workers <= 1
            or bool(integrations.first_answer("balances_workers", loader.dataset))
        )
        self.can_infer_last = not self.seekable and bool(self.samples) and one_tail
        if not self.is_stream and not self.seekable and (self.samples or 0) >= _ENDLESS_SAMPLES:
            self.can_infer_last = False

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        if not self.seekable:
            tickets = self._in_order()
        elif self._plain and isinstance(self._source.sampler, _TRUE_TO_LENGTH):
            tickets = self._skipping_indices()
        else:
            tickets = self._skipping_batches()
        for ticket in tickets:
            self.tickets.append(ticket)
            yield ticket.indices

    def _is_walkable(self) -> bool:
        if self.length is None:
            return False
        sampler = self._source.sampler if self._plain else self._source
        indices = self.samples or self.length
        if type(sampler) is data.SequentialSampler and self._plain:
            return True
        if isinstance(sampler, data.RandomSampler) and sampler.replacement:
            return indices <= _MAX_WALKED_DRAWS
        if self._plain and isinstance(sampler, _TRUE_TO_LENGTH):
            return indices <= max(_MAX_WALKED_INDICES, length_of(_data_of(sampler)) or 0)
        return self.length <= _MAX_WALKED_BATCHES and indices <= _MAX_WALKED_INDICES

    def _in_order(self) -> Iterator[Ticket]:
        for position, indices in enumerate(self._recorded(self._source, self.length)):
            chosen = self._choose(position)
            if chosen > position and self.samples:
                rows = None if self._source.drop_last else self.samples % len(indices) or None
                yield Ticket(chosen, indices[:rows], inferred=True)
                return
            yield Ticket(position, indices)

    def _recorded(
        self, parts: Iterable[Any], count: int | None, drops_last: bool = False
    ) -> Iterator[Any]:
        """A loop that knows the `count` of its batches may never ask for the end."""
        for number, indices in enumerate(parts, 1):
            self._order.add(indices)
            if number == count:
                self._order.finish(drops_last=drops_last)
            yield indices
        self._order.finish(drops_last=drops_last)

    def _skipping_indices(self) -> Iterator[Ticket]:
        sampler, size = self._source.sampler, self._source.batch_size
        order = _order_of(sampler)
        own, position = iter(sampler), 0
        # A subclass may hold each index back until the loop has trained on the one before.
        ahead = _READ_AHEAD if type(sampler) in _TRUE_TO_LENGTH else size
        parts = iter(lambda: list(islice(own, ahead)), []) if order is None else [order]
        recorded = self._recorded(parts, -(-len(sampler) // ahead), self._source.drop_last)
        stream = chain.from_iterable(recorded if order is None else [*recorded])
        while True:
            chosen = self._choose(position)
            if order is not None:
                chosen = self._first_wanted(order, position * size, chosen * size) // size
                indices = list(map(int, order[chosen * size : (chosen + 1) * size]))
            elif self.wanted:
                batches = iter(lambda: list(islice(stream, size)), [])
                chosen, indices = self._walk(batches, position, chosen) or (chosen, [])
            else:
                skipped = (chosen - position) * size
                indices = list(islice(stream, skipped, skipped + size))
            if not indices or (self._source.drop_last and len(indices) < size):
                return
            yield Ticket(chosen, indices)
            position = chosen + 1

    def _skipping_batches(self) -> Iterator[Ticket]:
        """A custom sampler may be shorter than its `len()`; its true last batch still comes."""
        stream, position = self._recorded(self._source, self.length), 0
        while reached := self._walk(stream, position, self._choose(position)):
            yield Ticket(*reached)
            position = reached[0] + 1

    def _walk(self, batches: Iterator[Any], position: int, chosen: int) -> tuple[int, Any] | None:
        """The chosen batch, or an earlier one that has a wanted sample or is the last."""
        reached = None
        for reached in enumerate(islice(batches, chosen - position + 1), position):
            if self.wanted and (found := samples_among(reached[1], self.wanted)):
                self.wanted -= found
                break
        return reached

    def _first_wanted(self, order: Any, start: int, stop: int) -> int:
        if isinstance(order, range):
            return min((index for index in self.wanted if start <= index < stop), default=stop)
        found = (
            np.flatnonzero(np.isin(order[start:stop], [*self.wanted])).tolist()
            if self.wanted
            else []
        )
        return start + int(found[0]) if found else stop


def _order_of(sampler: Any) -> Any:
    """A sampler's whole order where it can be sliced, which spares making an int of each index."""
    if type(sampler) is data.SequentialSampler:
        return range(len(sampler))
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    if not is_shuffle or not _MIN_SLICED_SHUFFLE <= len(sampler) == len(sampler.data_source):
        return None
    generator = sampler.generator
    if generator is None:  # seeded as the sampler seeds its own, so the order is the same
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return torch.randperm(len(sampler), generator=generator).numpy()


def _data_of(sampler: object) -> object:
    return getattr(sampler, "data_source", getattr(sampler, "dataset", None))
