"""Which rows of another dataset a subset or a wrapper takes."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from shapespec import integrations
from shapespec.core.objects import is_instance_of, own_attributes
from shapespec.run.loaders.account.orders import Indices, as_indices
from shapespec.run.loaders.state import seed_globals

_SAMPLED, _MAX_ASKED = 16, 100_000


def unwrapped(dataset: Any) -> tuple[Any, Indices | None] | None:
    """The one dataset that this one takes its samples from, and which, unless it takes all."""
    if (answer := integrations.first_answer("picked_rows", dataset)) is not None:
        return answer  # type: ignore[no-any-return]
    if is_instance_of(dataset, "torch.utils.data", "Subset"):
        rows = as_indices(dataset.indices)
        return None if rows is None else (dataset.dataset, rows % max(len(dataset.dataset), 1))
    held = [(name, value) for name, value in own_attributes(dataset).items() if _is_dataset(value)]
    if len(held) != 1 or not len(dataset):
        return None
    with ExitStack() as undo:
        seed_globals(undo)
        try:
            return held[0][1], _observed_rows(dataset, *held[0])
        except Exception:  # it does more than pick rows
            return None


def _is_dataset(value: object) -> bool:
    is_torch = is_instance_of(value, "torch.utils.data", "Dataset") and hasattr(value, "__len__")
    return is_torch or bool(integrations.first_answer("iterates_by_index", value))


class _Asked(BaseException):
    """Not an `Exception`, as it has to pass through the wrapper's handlers."""


class _StandIn:
    """Ends a read at the moment when the wrapper asks for a sample, so that none is decoded."""

    def __init__(self, inner: Any) -> None:
        self.__inner = inner

    def __getitem__(self, row: Any) -> None:
        raise _Asked(row)

    def __len__(self) -> int:
        return len(self.__inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__inner, name)


def _observed_rows(dataset: Any, name: str, inner: Any) -> Indices | None:
    twin: Any = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), **{name: _StandIn(inner)})

    def ask(indices: Iterable[int]) -> Indices:
        rows = []
        for index in indices:
            try:
                twin[index]
            except _Asked as asked:
                rows.append(operator.index(asked.args[0]))
            else:
                raise LookupError
        return np.array([row % len(inner) for row in rows], np.int64)

    length = len(dataset)
    some = sorted(random.Random(0).sample(range(length), min(length, _SAMPLED)))
    rows = ask(some)
    if not np.array_equal(rows, ask(some)):
        raise LookupError
    if len(offsets := set(rows - some)) == 1 and 0 <= min(offsets) <= len(inner) - length:
        return None if length == len(inner) else np.arange(length) + offsets.pop()
    # Several samples of one row, such as patches of an image, are not the same sample.
    if length > _MAX_ASKED or len(np.unique(rows := ask(range(length)))) < length:
        raise LookupError
    return rows
