"""Hugging Face's datasets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shapespec.run.loaders.readers import is_instance_of

if TYPE_CHECKING:
    from shapespec.run.session import Session


def install(session: Session) -> None:
    from shapespec.report.locations import user_location
    from shapespec.run.learning import Shuffle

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


def iterates_by_index(loader: object) -> bool | None:
    return is_instance_of(loader, "datasets", "Dataset") or None
