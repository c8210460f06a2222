"""Hearing of each `DataLoader` that is built or iterated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from shapespec.run.kernel.patches import Patches
from shapespec.run.loaders.torch import private
from shapespec.run.loaders.torch.reader import Collator, DataLoaderReader


def on_iteration(
    patches: Patches, take_over: Callable[[Any, Callable[[], DataLoaderReader]], Any]
) -> None:
    """`iter(loader)` gives `take_over(loader, open_reader)`, unless that is None."""

    def iterate(original: Callable[[Any], Iterator[Any]], loader: DataLoader[Any]) -> Any:
        if get_worker_info() is None:
            iterator = take_over(loader, partial(DataLoaderReader, loader, original))
            if iterator is not None:
                return iterator
        return original(loader)

    patches.wrap(DataLoader, "__iter__", iterate)


def on_own_iteration(
    patches: Patches, take_over: Callable[[Any, Callable[[], Iterator[Any]]], Iterator[Any]]
) -> None:
    """For a subclass whose `__iter__` makes one of torch's iterators, without `DataLoader`'s."""
    watched: set[type] = {DataLoader}

    def iterate(original: Callable[[Any], Iterator[Any]], loader: DataLoader[Any]) -> Any:
        made = [original(loader)]
        if get_worker_info() is not None or not private.is_own_iterator(made[0]):
            return made[0]
        return take_over(loader, lambda: made.pop() if made else original(loader))

    def watch(loader: DataLoader[Any]) -> None:
        owner = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
        if owner not in watched:
            watched.add(owner)
            patches.wrap(owner, "__iter__", iterate)

    on_loader_built(patches, watch)


def watch_fetches(patches: Patches) -> None:
    private.let_collators_fetch(patches, Collator)


def on_loader_built(patches: Patches, hear: Callable[[DataLoader[Any]], object]) -> None:
    def init(original: Callable[..., None], built: Any, /, *args: object, **kwargs: object) -> None:
        original(built, *args, **kwargs)
        hear(built)

    patches.wrap(DataLoader, "__init__", init)
