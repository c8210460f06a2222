"""One pass over a `DataLoader`, through its own workers, in which batches can be passed over."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate, get_worker_info

from shapespec.core.errors import InconclusiveError
from shapespec.core.trees import Path
from shapespec.report.locations import error_location
from shapespec.run.kernel.events import BatchSource
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.session import (
    Diagnosis,
    Session,
    current_session,
    diagnosed,
    diagnosis_of,
)
from shapespec.run.loaders.odd_samples import OddSamples
from shapespec.run.loaders.readers import length_of
from shapespec.run.loaders.state import generators_of
from shapespec.run.loaders.torch import private, rereading, samplers
from shapespec.run.loaders.torch.collation import Remark, explain_failure, surprises
from shapespec.run.loaders.torch.indices import IndexFeed, Ticket
from shapespec.run.loaders.torch.samples import (
    BuildTime,
    SampleReuse,
    find_odd_samples,
    read_samples,
)
from shapespec.run.torch.engine.host_work import HostWork

_MAX_REREAD = 32


@dataclass
class _Label:
    rows: int | None
    remarks: list[Remark] = field(default_factory=list)
    failure: Remark | Diagnosis | None = None
    error: Exception | None = None  # in the main process
    seconds: float = 0.0  # that its samples took, if they were slow
    repeats: int = 0  # samples that are copies of others
    draws: dict[str, int] = field(default_factory=dict)
    reraise: Callable[[], None] | None = None  # from a worker
    worker: int = 0
    probe: int | None = None


class _Parcel(NamedTuple):
    """A named tuple, because torch looks inside those when it pins memory."""

    batch: Any
    label: _Label


@dataclass
class Collator:
    """Runs where the samples are, which may be a worker, and sends back what it saw."""

    collate: Callable[[Any], Any]
    batched: bool
    reuse: SampleReuse | None = None
    work: HostWork | None = None

    watched: int = 0  # for how many more batches the generators are looked at
    _generators: dict[str, tuple[Callable[[], int], int]] = field(default_factory=dict)
    rereads: bool = False  # its next batch's first sample
    _change: Remark | None = None
    _probe: int | None = None

    def fetch(self, dataset: Any, indices: Any) -> _Parcel | None:
        if self.rereads and not _worker_id() and isinstance(indices, list) and indices:
            self.rereads, self._change = False, rereading.change_by_reading(dataset, indices[0])
            if (session := current_session()) and session.world_size > 1:
                self._probe = rereading.probe_of(dataset)
        if self.watched:
            self.watched -= 1
            self._generators = {name: (read, read()) for name, read in generators_of(dataset)}
        if self.work is None or not isinstance(indices, list):
            return None
        if self.reuse is None:
            return self(read_samples(self.work, dataset, indices))
        parcel = self(self.reuse.samples(partial(self.work.run, dataset.__getitem__), indices))
        parcel.label.seconds, parcel.label.repeats = self.reuse.waited, self.reuse.repeats
        return parcel

    def __call__(self, samples: object) -> _Parcel:
        listed = list(samples) if self.batched and isinstance(samples, list) else []
        label = _Label(len(listed) or None, worker=_worker_id(), probe=self._probe)
        generators, self._generators = self._generators, {}
        for name, (read, before) in generators.items():
            if (after := read()) != before:
                label.draws[name] = hash((before, after))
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
            label.remarks += filter(None, [self._change])
            self._change = None
        return _Parcel(batch, label)


def _worker_id() -> int:
    return worker.id if (worker := get_worker_info()) else 0


class DataLoaderReader:
    """Fits `shapespec.run.loaders.readers.Reader`."""

    def __init__(
        self,
        loader: DataLoader[Any],
        start: Callable[[Any], Iterator[Any]],
        *,
        is_plain: bool = False,
    ) -> None:
        """`is_plain` says that `start` gives torch's iterator, whatever the loader's class."""
        self.choose: Callable[[int], int] = int
        this = weakref.proxy(self)  # without a cycle, workers end as soon as a loop is left
        nested = samplers.samplers_of(loader)
        self.dataset: object = loader.dataset
        self.order = samplers.empty_order(loader, nested)
        self._feed = feed = IndexFeed(loader, lambda position: this.choose(position), self.order)
        self.length, self.seekable = feed.length, feed.seekable
        self.can_infer_last = feed.can_infer_last
        self.samples = length_of(loader.dataset)
        self.batch_size: int | None = getattr(loader.batch_sampler, "batch_size", None)
        self.position, self.inferred = -1, False
        self.rows: int | None = None
        self.remarks: list[tuple[Path, Diagnosis]] = []
        self.indices: Sequence[Any] | None = None
        self.repeats = self._streamed = 0
        self._loader = loader
        collator = loader.collate_fn
        if is_plain or private.hands_on_batches(loader):
            collator = Collator(collator, loader.batch_sampler is not None, self._reuse())
            session = current_session()
            collator.work = HostWork() if session and not session.full else None
            collator.rereads = session is None or session.extension(_Reread).is_new(loader.dataset)
            collator.watched = 2 * bool(
                session and (session.world_size > 1 or loader.num_workers > 1)
            )
        self.source: BatchSource | None = None
        intent = samplers.shuffles(nested), samplers.replicas(nested) > 1
        mailbox = session.mailbox if (session := current_session()) else None
        self.sharers = min(samplers.replicas(nested), len(mailbox.ranks)) if mailbox else 1
        self._facts = token_of(loader.dataset), *intent, loader.num_workers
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
        self.indices, self.repeats = None if self._feed.is_stream else ticket.indices, label.repeats
        self.source = BatchSource(
            *self._facts, _plain(self.indices), label.draws, label.worker, label.probe
        )
        if label.seconds and (session := current_session()):
            session.extension(BuildTime).seconds += label.seconds
        self.remarks = [(remark.path, remark.about(names)) for remark in label.remarks]
        if label.failure is not None:
            _raise_failure(label, names)
        return batch

    def close(self) -> None:
        private.stop_workers(self.iterator)

    def seek_odd_samples(self, given: int) -> OddSamples | None:
        found = find_odd_samples(self._loader, given, self.sharers) if self.seekable else None
        if found is not None:
            self._feed.wanted.update(found.indices)
        return found

    def _reuse(self) -> SampleReuse | None:
        session, loader = current_session(), self._loader
        if session is None or session.full or not SampleReuse.suits(loader.dataset):
            return None
        return SampleReuse(session.extension(BuildTime).seconds, max(loader.num_workers, 1))

    def _sample_names(self, ticket: Ticket, rows: int) -> Sequence[Any]:
        self._streamed += rows
        if self._feed.is_stream or length_of(ticket.indices) != rows:
            return range(self._streamed - rows, self._streamed)
        names: Sequence[Any] = ticket.indices
        return names


class _Reread:
    """The datasets of a run of which a sample has been read twice."""

    def __init__(self, _: Session) -> None:
        self._tokens: set[int] = set()

    def is_new(self, dataset: object) -> bool:
        is_new = token_of(dataset) not in self._tokens and len(self._tokens) < _MAX_REREAD
        self._tokens.add(token_of(dataset))
        return is_new


def _plain(indices: Any) -> tuple[int, ...] | None:
    if indices is None:
        return None
    return tuple(indices) if type(indices) is list and set(map(type, indices)) == {int} else ()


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
