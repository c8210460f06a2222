"""The iterator that the user's loop holds during a dry run."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, cast

from shapespec.run.loaders.passes import Pass


class PassIterator:
    """What `iter(loader)` gives. In all but its batches it is the loader's own iterator."""

    def __init__(self, own_pass: Pass) -> None:
        self.__pass = own_pass

    def __iter__(self) -> PassIterator:
        self.__pass.iterate_again()
        return self

    def __next__(self) -> Any:
        return self.__pass.next_batch()

    def __len__(self) -> int:
        return len(cast(Sized, self.__pass.reader.iterator))

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_PassIterator"):  # asked of a copy that is not filled yet
            raise AttributeError(name)
        return getattr(self.__pass.reader.iterator, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__pass.reader.iterator)
