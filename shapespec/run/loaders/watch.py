"""Watching every loader in a dry run."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from shapespec.report.locations import Location, user_location
from shapespec.run.job import frames
from shapespec.run.kernel.events import Backward, Batch, Conclude, Ended, Step
from shapespec.run.kernel.reading import is_reading, reading
from shapespec.run.kernel.session import Diagnosis, Session
from shapespec.run.loaders import batch_checks
from shapespec.run.loaders.describe import loader_data, loader_lines
from shapespec.run.loaders.errors import worker_error
from shapespec.run.loaders.iterators import PassIterator
from shapespec.run.loaders.passes import Pass
from shapespec.run.loaders.readers import Reader, StreamReader, length_of
from shapespec.run.loaders.records import Record, Records
from shapespec.run.loaders.reuse import ReuseWatch

_MAX_RECORDS = 64
_MAKER = re.compile(r"(?:get_)?((?:train|val|eval|test|predict)_dataloader)")


def install(session: Session) -> None:
    watch, patches = LoaderWatch(session), session.patches
    patches.when_imported("torch", watch.hook_torch)
    session.provide(watch)
    for event in (Batch, Backward, Step):
        session.events.on(event, lambda _: watch.reuse.look())
    patches.callback(watch.close)
    # Or the collector may end a loader from within its own pinning thread, which torch can't do.
    session.events.on(Ended, lambda _: watch.close() if get_ident() == session.owner[1] else None)
    # Ahead of the engines', which would put any failed operation down to the user.
    session.explain_with(worker_error)
    session.events.at(Conclude, watch.finish)


@dataclass
class _Known:
    """One loader object."""

    loader: Callable[[], Any]
    stack: frames.Stack  # where it was built, or else first iterated
    location: Location
    passes_before: int = 0  # over all loaders, when this one was built
    record: Record | None = None
    passes: int = 0
    latest_pass: int = 0


class LoaderWatch:
    """Takes over each pass of a loader: an integration hands it one through `open`."""

    def __init__(self, session: Session) -> None:
        self.records = session.extension(Records)
        self._session = session
        self._known: dict[int, _Known] = {}
        self._by_key: dict[tuple[Any, ...], Record] = {}
        self._persistent: dict[Record, _Known] = {}
        self._readers: weakref.WeakKeyDictionary[Reader, int] = weakref.WeakKeyDictionary()
        self.reuse = ReuseWatch()
        self._passes = 0

    def hook_torch(self, _: object) -> None:
        from shapespec.run.loaders.torch import hooks

        patches = self._session.patches
        hooks.on_iteration(patches, self.open)
        hooks.watch_fetches(patches)
        hooks.on_loader_built(patches, self._remember)
        hooks.on_own_iteration(patches, self.open_stream)

    def _remember(self, loader: object) -> _Known:
        key, everything = id(loader), self._known
        reference = weakref.ref(loader, lambda _: everything.pop(key, None))
        known = _Known(reference, frames.current_stack(), user_location(), self._passes)
        everything[key] = known
        return known

    def open(self, loader: object, open_reader: Callable[[], Reader]) -> PassIterator | None:
        if is_reading():
            return None

        def tracked() -> Reader:
            with reading():
                reader = open_reader()
            self._readers[reader] = os.getpid()
            return reader

        reader = tracked()
        known = self._known.get(id(loader)) or self._remember(loader)
        record = known.record = known.record or self._record_for(loader, known, reader)
        self._passes += 1
        known.passes, known.latest_pass = known.passes + 1, self._passes
        if getattr(loader, "persistent_workers", False) and known.passes == 1:
            self._check_rebuilt(known, record)
        return PassIterator(Pass(self.records, record, reader, tracked))

    def open_stream(self, loader: object, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """For a loader that can only be read in order, through the iterators that `start` gives."""
        return self.open(loader, lambda: StreamReader(start(), length_of(loader))) or start()

    def _record_for(self, loader: object, known: _Known, reader: Reader) -> Record:
        makers = (_MAKER.fullmatch(code.co_name) for code, _ in known.stack)
        name = frames.name_of(loader) or next((found[1] for found in makers if found), None)
        if name is None:
            file, line = known.location
            name = f"the loader at {Location(file, line).brief}" if file else "a loader"
        dataset = getattr(loader, "dataset", None)
        key = (known.stack, name, reader.length, type(dataset), length_of(dataset))
        if key not in self._by_key:
            namesakes = sum(other[1] == name for other in self._by_key)
            label = f"{name} #{namesakes + 1}" if namesakes else name
            record = Record(label, user_location(), reader.length, reader.batch_size)
            if len(self._by_key) == _MAX_RECORDS:
                record.scanned = True
                return record
            self._by_key[key] = record
        return self._by_key[key]

    def _check_rebuilt(self, known: _Known, record: Record) -> None:
        before, self._persistent[record] = self._persistent.get(record), known
        if before is not None and before.passes == 1 and before.latest_pass <= known.passes_before:
            found = Diagnosis(
                "workers-rebuilt",
                f"{record.name} has persistent workers but is built anew for each epoch, so they "
                "start again every time",
                help="build the loader once, before the epoch loop",
            )
            self.records.warn(found, known.location)

    def finish(self) -> None:
        self.close()
        records, report = list(self._by_key.values()), self._session.report
        for name, where in self.reuse.used_up():
            self.records.warn(batch_checks.used_up(name), where)
        for record in records:
            for found in record.signs.token_widths():
                self.records.warn(found, record.location)
            if record.after_training and not record.trained:
                self._compare(record, [other for other in records if other.trained])
        listed = [
            loader_data(r.name, r.summary, r.batch_size, r.coverage())
            | {**r.location._asdict(), "trained": r.trained}
            for r in records
        ]
        listed += self._session.traced_loaders[:_MAX_RECORDS]
        report.details["loaders"] = listed
        report.sections["loaders"] = [line for data in listed for line in loader_lines(data)]

    def _compare(self, other: Record, training: list[Record]) -> None:
        verdicts = {
            train.name: batch_checks.disagreements(
                train.summary, other.summary, (train.batch_size, other.batch_size)
            )
            for train in training
        }
        if [] in verdicts.values():
            return
        for name, differences in verdicts.items():
            if differences:
                found = Diagnosis(
                    "loader-mismatch",
                    f"{name} and {other.name} disagree: {differences[0]}",
                    tuple(differences[1:4]),
                    "prepare both in the same way, apart from augmentation",
                )
                self.records.warn(found, other.location)

    def close(self) -> None:
        for reader, owner in list(self._readers.items()):
            if owner == os.getpid():  # a forked rank inherits the list, but not the workers
                reader.close()
        self._readers.clear()
