"""One pass over a `DataLoader`, through its own workers, in which batches can be passed over."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate, get_worker_info

from shapespec.core.errors import InconclusiveError
from shapespec.core.trees import Path
from shapespec.report.locations import error_location
from shapespec.run.loaders.readers import length_of
from shapespec.run.loaders.torch import private
from shapespec.run.loaders.torch.collation import Remark, explain_failure, surprises
from shapespec.run.loaders.torch.indices import IndexFeed, Ticket
from shapespec.run.session import Diagnosis, current_session, diagnosed, diagnosis_of


@dataclass
class _Label:
    rows: int | None
    remarks: list[Remark] = field(default_factory=list)
    failure: Remark | Diagnosis | None = None
    error: Exception | None = None  # in the main process
    reraise: Callable[[], None] | None = None  # from a worker


class _Parcel(NamedTuple):
    """A named tuple, because torch looks inside those when it pins memory."""

    batch: Any
    label: _Label


@dataclass
class _Collator:
    """Runs where the samples are, which may be a worker, and sends back what it saw."""

    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: object) -> _Parcel:
        listed = list(samples) if self.batched and isinstance(samples, list) else []
        label = _Label(len(listed) or None)
        if get_worker_info() is not None and (session := current_session()):
            session.budget.note_progress()  # of the worker's own copy, which never sees a step
        try:
            batch = self.collate(samples)
        except (StopIteration, InconclusiveError):
            raise
        except Exception as error:
            location = error_location(error) if error_location(error).file else None
            known = diagnosis_of(error)
            if known is None or known.code in ("shape-mismatch", "dtype-mismatch"):
                label.failure = explain_failure(listed, error, location)
            else:
                label.failure = replace(known, location=known.location or location)
            if get_worker_info() is None:
                label.error = error
            else:
                label.reraise = private.reraiser()
            return _Parcel(None, label)
        if listed:
            label.remarks = surprises(listed, batch, self.collate is default_collate)
        return _Parcel(batch, label)


class DataLoaderReader:
    """Fits `shapespec.run.loaders.readers.Reader`."""

    def __init__(self, loader: DataLoader[Any], start: Callable[[Any], Iterator[Any]]) -> None:
        self.choose: Callable[[int], int] = int
        this = weakref.proxy(self)  # without a cycle, workers end as soon as a loop is left
        self._feed = feed = IndexFeed(loader, lambda position: this.choose(position))
        self.length, self.seekable = feed.length, feed.seekable
        self.can_infer_last = feed.can_infer_last
        self.samples = length_of(loader.dataset)
        self.batch_size: int | None = getattr(loader.batch_sampler, "batch_size", None)
        self.position, self.inferred = -1, False
        self.rows: int | None = None
        self.remarks: list[tuple[Path, Diagnosis]] = []
        self._streamed = 0
        collator = loader.collate_fn
        if private.hands_on_batches(loader):
            collator = _Collator(collator, loader.batch_sampler is not None)
        self.iterator = start(private.copy_of(loader, feed, collator))

    def __next__(self) -> Any:
        try:
            parcel = next(self.iterator)
        except StopIteration:
            raise
        except Exception:
            if self._feed.tickets:
                self.position = self._feed.tickets.popleft().position
            raise
        # A subclass's iterator may take its indices from elsewhere.
        tickets = self._feed.tickets
        ticket = tickets.popleft() if tickets else Ticket(self.position + 1, None)
        batch, label = parcel if isinstance(parcel, _Parcel) else (parcel, _Label(None))
        self.position, self.inferred, self.rows = ticket.position, ticket.inferred, label.rows
        names = self._sample_names(ticket, label.rows or 0)
        self.remarks = [(remark.path, remark.about(names)) for remark in label.remarks]
        if label.failure is not None:
            _raise_failure(label, names)
        return batch

    def close(self) -> None:
        private.stop_workers(self.iterator)

    def _sample_names(self, ticket: Ticket, rows: int) -> Sequence[Any]:
        self._streamed += rows
        if self._feed.is_stream or length_of(ticket.indices) != rows:
            return range(self._streamed - rows, self._streamed)
        names: Sequence[Any] = ticket.indices
        return names


def _raise_failure(label: _Label, names: Sequence[Any]) -> None:
    failure = label.failure.about(names) if isinstance(label.failure, Remark) else label.failure
    assert failure is not None
    try:
        if label.reraise is not None:
            label.reraise()
        if label.error is not None:
            raise label.error
    except Exception as error:
        label.error = None
        diagnosed(error, failure)
        raise
