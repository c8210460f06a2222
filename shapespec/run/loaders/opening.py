"""A reader for whatever `trace_loader` is given."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from shapespec.core.objects import is_instance_of
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.reading import reading
from shapespec.run.kernel.session import current_session, diagnosis_of
from shapespec.run.loaders.readers import (
    IndexReader,
    Item,
    Reader,
    StreamReader,
    batches_of,
    is_indexed,
    length_of,
    take,
)


def open_for_trace(loader: object, undo: Patches, fail: Callable[[Exception, int], None]) -> Reader:
    """`fail` hears of each batch that fails without ending the pass; `undo` closes the reader."""
    loader = batches_of(loader)
    if is_indexed(loader):
        return IndexReader(loader)
    reader = _OuterReader(loader, undo, fail)
    with reading():
        reader.iterator = iter(loader)
    if reader.iterator is not loader and not _is_held_by(loader, reader.iterator):
        undo.callback(reader.close)
    return reader


def _is_held_by(loader: object, iterator: object) -> bool:
    return any(value is iterator for value in getattr(loader, "__dict__", {}).values())


class _OuterReader(StreamReader):
    """Reads any iterable, and steers the `DataLoader` that it is or that it wraps one for one."""

    def __init__(
        self, loader: object, undo: Patches, fail: Callable[[Exception, int], None]
    ) -> None:
        super().__init__(iter(()), length_of(loader))
        self._undo, self._fail = undo, fail
        self._thread = threading.get_ident()
        self._is_data_loader = is_instance_of(loader, "torch.utils.data", "DataLoader")
        self._steered: Reader | None = None
        self._fetched: deque[Item] = deque(maxlen=64)
        self._busy = False
        if "torch" in sys.modules:
            from shapespec.run.loaders.torch.hooks import on_iteration, watch_fetches

            on_iteration(undo, self._take_over)
            if current_session() is None:
                watch_fetches(undo)

    def __next__(self) -> Any:
        if self._steered is None and not self._fetched:
            batch = super().__next__()
            if not self._fetched:
                return batch
        else:
            try:
                batch = next(self.iterator)
            except StopIteration:
                self.position = self._steered.position if self._steered else self.position
                raise
        if self._fetched:
            item = self._fetched.popleft()
            self.position, _, self.rows, self.inferred, self.remarks, *_, self.source = item
        else:
            self.position += 1
        return batch

    def _take_over(self, loader: object, open_reader: Callable[[], Reader]) -> Iterator[Any] | None:
        if self._busy or threading.get_ident() != self._thread:
            return None
        self._busy = True
        try:
            with reading():
                inner = open_reader()
        finally:
            self._busy = False
        self._undo.callback(inner.close)
        mirrors = inner.length == self.length and (self._is_data_loader or inner.length is not None)
        if self._steered is None and self.position < 0 and mirrors:
            self._steered, inner.choose = inner, lambda position: self.choose(position)
            self.seekable, self.can_infer_last = inner.seekable, inner.can_infer_last
            self.sharers = inner.sharers
            self.samples, self.batch_size = inner.samples, inner.batch_size
            self.order = inner.order
        return self._batches_of(inner)

    def _batches_of(self, inner: Reader) -> Iterator[Any]:
        while True:
            self._busy = True
            try:
                item = take(inner)
            except StopIteration:
                return
            except Exception as error:
                if inner is not self._steered:
                    raise
                if not inner.seekable and diagnosis_of(error) is None:
                    raise  # the error has ended the dataset's generator
                self._fail(error, inner.position)
                continue
            finally:
                self._busy = False
            if inner is self._steered:
                self._fetched.append(item._replace(batch=None))
            yield item.batch
