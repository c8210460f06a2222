"""torchdata: `StatefulDataLoader` and the `Loader` of `torchdata.nodes`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shapespec.run.kernel.checkpoints import PlaceNotKept
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.watch import LoaderWatch


def install(session: Session) -> None:
    patches, watch = session.patches, session.find(LoaderWatch)
    if watch is None:
        return

    def iterate_stateful(original: Callable[[Any], Iterator[Any]], loader: Any) -> Any:
        """Where its place in the data matters, its own iterator keeps that."""
        from shapespec.run.loaders.torch.private import plain_iterator
        from shapespec.run.loaders.torch.reader import DataLoaderReader

        if loader.next_iter_state is not None or session.budget.is_whole:
            return watch.open_stream(loader, partial(original, loader))
        session.events.emit(PlaceNotKept())
        reader = partial(DataLoaderReader, loader, plain_iterator, is_plain=True)
        return watch.open(loader, reader) or original(loader)

    def iterate_nodes(original: Callable[[Any], Iterator[Any]], loader: Any) -> Any:
        if not session.budget.is_whole:
            session.events.emit(PlaceNotKept())
        return watch.open_stream(loader, partial(original, loader))

    patches.when_imported(
        "torchdata.stateful_dataloader.stateful_dataloader",
        lambda module: patches.wrap(module.StatefulDataLoader, "__iter__", iterate_stateful),
    )
    patches.when_imported(
        "torchdata.nodes.loader",
        lambda module: patches.wrap(module.Loader, "__iter__", iterate_nodes),
    )
