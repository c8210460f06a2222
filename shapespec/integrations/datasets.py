"""Hugging Face's datasets."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from shapespec.core.errors import SpecValueError
from shapespec.core.objects import is_instance_of
from shapespec.integrations._arrow_types import columns_of

if TYPE_CHECKING:
    from shapespec.run.kernel.session import Session

_MAX_BYTES = 1 << 28


def install(session: Session) -> None:
    from shapespec.report.locations import user_location
    from shapespec.run.kernel.learning import Shuffle

    def begin(original: Callable[..., object], shuffled: Any) -> object:
        """A stream's order follows from its generator, which `set_epoch` changes."""
        state = repr(shuffled.generator.bit_generator.state)
        session.events.emit(Shuffle(user_location(), state, shuffled.buffer_size))
        return original(shuffled)

    def watch(module: Any) -> None:
        for name in ("__iter__", "_iter_arrow"):
            if hasattr(cls := getattr(module, "BufferShuffledExamplesIterable", None), name):
                session.patches.wrap(cls, name, begin)

    session.patches.when_imported("datasets.iterable_dataset", watch)
    _watch_batches(session)


def _watch_batches(session: Session) -> None:
    """`Dataset.iter()` is a loader, once the job has a model. Before that it prepares data."""
    from shapespec.report.locations import is_user_file
    from shapespec.run.isolation.guard import files_of
    from shapespec.run.job.frames import outside_frames
    from shapespec.run.loaders.readers import StreamReader
    from shapespec.run.loaders.rows import RowReader
    from shapespec.run.loaders.watch import LoaderWatch

    if (loaders := session.find(LoaderWatch)) is None:
        return

    def iterate(
        original: Callable[..., Any], dataset: Any, batch_size: int, drop_last_batch: bool = False
    ) -> Any:
        def open_reader() -> StreamReader:
            own = original(dataset, batch_size, drop_last_batch)
            if not iterates_by_index(dataset):
                return StreamReader(own, None)
            return RowReader(dataset, batch_size, drop_last_batch, own)

        is_users = is_user_file(next(outside_frames()).f_code.co_filename)
        has_model = files_of(session).has_abstract_arrays
        taken = loaders.open(dataset, open_reader) if is_users and has_model else None
        return taken or original(dataset, batch_size, drop_last_batch)

    def watch(name: str, module: Any) -> None:
        session.patches.wrap(getattr(module, name), "iter", iterate)

    session.patches.when_imported("datasets.arrow_dataset", partial(watch, "Dataset"))
    session.patches.when_imported("datasets.iterable_dataset", partial(watch, "IterableDataset"))


def spec_of(value: Any) -> object:
    """Of a dataset, a stream or their features."""
    features = getattr(value, "features", value)
    if features is None:
        raise SpecValueError("this stream declares no features; give them with cast()")
    if not hasattr(features, "arrow_schema"):
        return None
    return columns_of(features.arrow_schema, getattr(value, "num_rows", None))


def picked_rows(dataset: Any) -> tuple[object, Any] | None:
    """A split, a shuffle or a selection keeps the whole table, and a list of its rows."""
    if not iterates_by_index(dataset):
        return None
    picked = dataset._indices
    return dataset.data, None if picked is None else picked.column(0).to_numpy().astype("int64")


def columns_as_arrays(table: Any) -> list[Any] | None:
    """Those of texts and of lists. A list becomes a view, and a text a new string."""
    if not is_instance_of(table, "datasets.table", "Table") or table.nbytes > _MAX_BYTES:
        return None
    kinds = sys.modules["pyarrow"].types
    tests = kinds.is_list, kinds.is_large_list, kinds.is_fixed_size_list, kinds.is_string
    return [each.to_numpy() for each in table.columns if any(test(each.type) for test in tests)]


def iterates_by_index(loader: object) -> bool | None:
    return is_instance_of(loader, "datasets", "Dataset") or None
