"""Hugging Face's datasets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shapespec.core.errors import SpecValueError
from shapespec.integrations._arrow_types import columns_of

if TYPE_CHECKING:
    from shapespec.run.kernel.session import Session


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


def spec_of(value: Any) -> object:
    """Of a dataset, a stream or their features."""
    features = getattr(value, "features", value)
    if features is None:
        raise SpecValueError("this stream declares no features; give them with cast()")
    if not hasattr(features, "arrow_schema"):
        return None
    return columns_of(features.arrow_schema, getattr(value, "num_rows", None))


def iterates_by_index(loader: object) -> bool | None:
    from shapespec.run.loaders.readers import is_instance_of

    return is_instance_of(loader, "datasets", "Dataset") or None
