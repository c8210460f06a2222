"""Hearing of each grain dataset or loader that the user's code iterates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from shapespec.run.isolation.patches import Patches
from shapespec.run.loaders.frames import outside_frames
from shapespec.run.loaders.readers import (
    IndexReader,
    Reader,
    StreamReader,
    grain_batches,
    is_indexed,
)


def on_iteration(
    patches: Patches, grain: Any, take_over: Callable[[Any, Callable[[], Reader]], Any]
) -> None:
    """`iter(dataset)` gives `take_over(dataset, open_reader)`, unless that is None."""

    def iterate(original: Callable[[Any], Iterator[Any]], dataset: Any) -> Any:
        def open_reader() -> Reader:
            batches = grain_batches(dataset)
            reader = IndexReader(batches) if is_indexed(batches) else StreamReader(iter(()), None)
            reader.iterator = original(dataset)
            return reader

        # The stages of a pipeline iterate each other, also from threads of their own.
        caller = next(outside_frames(), None)
        if caller is None or caller.f_globals.get("__name__", "").startswith("grain."):
            return original(dataset)
        iterator = take_over(dataset, open_reader)
        return original(dataset) if iterator is None else iterator

    classes = [grain.IterDataset]
    for cls in classes:  # each stage has an `__iter__` of its own
        classes += [child for child in cls.__subclasses__() if child not in classes]
    for cls in (grain.MapDataset, grain.DataLoader, *classes[1:]):
        if "__iter__" in vars(cls):
            patches.wrap(cls, "__iter__", iterate)
