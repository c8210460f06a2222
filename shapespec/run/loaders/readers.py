"""One pass over a loader of any kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple, Protocol

from shapespec import integrations
from shapespec.core.trees import Path
from shapespec.run.kernel.events import BatchSource
from shapespec.run.kernel.reading import reading
from shapespec.run.kernel.session import Diagnosis
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.odd_samples import OddSamples

_ENDLESS_LENGTH = 2**48  # a repeated dataset may have the length `sys.maxsize`, less batching


class Reader(Protocol):
    iterator: Iterator[Any]  # the loader's own
    length: int | None  # in batches
    samples: int | None
    batch_size: int | None
    dataset: object
    order: Order | None  # of an indexed dataset; it fills as the sampler is walked
    sharers: int  # the running ranks that each get a part of the samples
    seekable: bool
    can_infer_last: bool  # a batch of the last one's size can be made from earlier samples
    choose: Callable[[int], int]  # from the next position to the one that is to be read

    # About the batch that was read last.
    position: int
    rows: int | None
    inferred: bool
    remarks: list[tuple[Path, Diagnosis]]
    indices: Sequence[Any] | None  # of its samples in the dataset
    source: BatchSource | None
    repeats: int  # samples that stand in for ones that are slow to build

    def __next__(self) -> Any: ...

    def seek_odd_samples(self, given: int) -> OddSamples | None:
        """Scan the dataset, and from now on pass over no batch that has one of its odd samples."""

    def close(self) -> None: ...


class Item(NamedTuple):
    position: int
    batch: Any
    rows: int | None
    inferred: bool
    remarks: list[tuple[Path, Diagnosis]]
    indices: Sequence[Any] | None = None
    repeats: int = 0
    source: BatchSource | None = None


def take(reader: Reader) -> Item:
    with reading():
        batch = next(reader)
    facts = reader.rows, reader.inferred, reader.remarks, reader.indices, reader.repeats
    return Item(reader.position, batch, *facts, reader.source)


def samples_among(indices: Any, wanted: Set[int]) -> Set[int]:
    """A sampler may give anything at all for a batch's indices."""
    try:
        return wanted & set(indices.tolist() if hasattr(indices, "tolist") else indices)
    except TypeError:
        return frozenset()


def length_of(loader: Any) -> int | None:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError, OverflowError, AttributeError):
        return None
    return length if length < _ENDLESS_LENGTH else None


def is_indexed(loader: object) -> bool:
    """Whether iterating gives `loader[0]`, `loader[1]` and so on, to a known length."""
    if length_of(loader) is None or not hasattr(loader, "__getitem__"):
        return False
    return (
        isinstance(loader, Sequence)
        or not hasattr(loader, "__iter__")
        or bool(integrations.first_answer("iterates_by_index", loader))
    )


def batches_of(loader: object) -> Any:
    """What to read in place of a loader that only iterates an indexed dataset of batches."""
    source = integrations.first_answer("indexed_source", loader)
    return loader if source is None else source


class StreamReader:
    """Reads an iterator, which can only go on to its next batch."""

    def __init__(self, iterator: Iterator[Any], length: int | None) -> None:
        self.iterator = iterator
        self.length = length
        self.samples: int | None = None
        self.dataset: object = None
        self.order: Order | None = None
        self.batch_size: int | None = None
        self.seekable = self.can_infer_last = self.inferred = False
        self.choose: Callable[[int], int] = int
        self.position = -1
        self.rows: int | None = None
        self.remarks: list[tuple[Path, Diagnosis]] = []
        self.indices: Sequence[Any] | None = None
        self.repeats, self.sharers = 0, 1
        self.source: BatchSource | None = None

    def seek_odd_samples(self, given: int) -> OddSamples | None:
        return None

    def __next__(self) -> Any:
        batch = next(self.iterator)
        self.position += 1
        return batch

    def close(self) -> None:
        if hasattr(self.iterator, "close"):
            self.iterator.close()


class IndexReader(StreamReader):
    """Reads a sequence of batches at any position."""

    def __init__(self, batches: Any) -> None:
        super().__init__(iter(()), len(batches))
        self.seekable = True
        self._batches = batches
        self._filtered = bool(integrations.first_answer("marks_gaps_with_none", batches))

    def __next__(self) -> Any:
        while (position := self.choose(self.position + 1)) < (self.length or 0):
            self.position = position
            batch = self._batches[position]
            if batch is not None or not self._filtered:
                return batch
        raise StopIteration
