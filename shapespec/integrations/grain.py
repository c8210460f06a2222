"""grain: its datasets are loaders, and a `MapDataset` can be read at any position."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from shapespec.core.objects import is_instance_of
from shapespec.run.job.frames import outside_frames
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.readers import (
    IndexReader,
    Reader,
    StreamReader,
    batches_of,
    is_indexed,
    length_of,
)
from shapespec.run.loaders.watch import LoaderWatch


def iterates_by_index(loader: object) -> bool | None:
    return is_instance_of(loader, "grain", "MapDataset") or None


marks_gaps_with_none = iterates_by_index  # as `filter` does


def indexed_source(loader: Any) -> object:
    """The dataset that `to_iter_dataset()` was called on, if that was a pipeline's last step."""
    prefetches = type(loader).__name__ == "PrefetchIterDataset"
    if prefetches and is_instance_of(loader, "grain", "IterDataset"):
        return loader.parents[0] if is_indexed(loader.parents[0]) else None
    return None


def _order_of(batches: Any) -> Order | None:
    """Of a pipeline that ends in batching: it takes all that it is given, but for a remainder."""
    if type(batches).__name__ != "BatchMapDataset" or not length_of(batches.parents[0]):
        return None
    order = Order(len(batches.parents[0]), batches._batch_size)
    order.add(range(order.size))
    order.finish(drops_last=batches._drop_remainder)
    return order


def install(session: Session) -> None:
    grain, patches, loaders = sys.modules["grain"], session.patches, session.find(LoaderWatch)
    if loaders is None:
        return

    def iterate(original: Callable[[Any], Iterator[Any]], dataset: object) -> Any:
        def open_reader() -> Reader:
            batches = batches_of(dataset)
            reader = IndexReader(batches) if is_indexed(batches) else StreamReader(iter(()), None)
            reader.iterator, reader.order = original(dataset), _order_of(batches)
            return reader

        # The stages of a pipeline iterate each other, also from threads of their own.
        caller = next(outside_frames(), None)
        if caller is None or caller.f_globals.get("__name__", "").startswith("grain."):
            return original(dataset)
        iterator = loaders.open(dataset, open_reader)
        return original(dataset) if iterator is None else iterator

    classes = [grain.IterDataset]
    for cls in classes:  # each stage has an `__iter__` of its own
        classes += [child for child in cls.__subclasses__() if child not in classes]
    for cls in (grain.MapDataset, grain.DataLoader, *classes[1:]):
        if "__iter__" in vars(cls):
            patches.wrap(cls, "__iter__", iterate)
