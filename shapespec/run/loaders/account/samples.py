"""Which samples a dataset holds, beneath its subsets and wrappers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapespec import integrations
from shapespec.core.objects import is_instance_of, own_attributes
from shapespec.run.kernel.identities import token_of
from shapespec.run.loaders.account.keys import Keys, key_of
from shapespec.run.loaders.account.orders import Indices, as_indices
from shapespec.run.loaders.account.tables import table_of

_MAX_DEPTH, _MAX_JOINED = 8, 64
_numbers = itertools.count()


class _Root(NamedTuple):
    """A dataset that is made of no other."""

    key: int  # from its contents if it `is_signed`, and so equal for a second copy of it
    is_signed: bool
    length: int
    contents: Keys | None
    names_files: bool = False


@dataclass
class SampleSet:
    """The samples of some roots, one root after the other, and which of them a dataset picks."""

    roots: list[_Root]
    rows: Indices | None = None

    @property
    def signature(self) -> int | None:
        """Equal in any process for the same samples in the same order."""
        if not all(root.is_signed for root in self.roots):
            return None
        return key_of([*(root.key for root in self.roots), key_of(self.rows)])

    @property
    def names_files(self) -> bool:
        return all(root.names_files for root in self.roots)

    def shares_a_root(self, other: SampleSet) -> bool:
        return not {root.key for root in self.roots}.isdisjoint(root.key for root in other.roots)

    def places(self, indices: Indices) -> Keys:
        """Keys that are equal for the same row of the same root."""
        rows = self._rows_of(indices)
        ends = np.cumsum([root.length for root in self.roots])
        which = np.searchsorted(ends, rows, side="right")
        within = rows - np.concatenate([[0], ends])[which]
        starts = np.array([root.key for root in self.roots], np.uint64)
        keys: Keys = starts[which] + within.astype(np.uint64)
        return keys

    def contents(self, indices: Indices) -> Keys | None:
        """Keys that are equal for equal samples, wherever they are kept."""
        known = [root.contents for root in self.roots if root.contents is not None]
        return (
            np.concatenate(known)[self._rows_of(indices)] if len(known) == len(self.roots) else None
        )

    def _rows_of(self, indices: Indices) -> NDArray[Any]:
        return indices if self.rows is None else self.rows[indices]

    def _all_rows(self) -> NDArray[Any]:
        return (
            np.arange(sum(root.length for root in self.roots)) if self.rows is None else self.rows
        )


class SampleSets:
    """Works out each root's keys once."""

    def __init__(self) -> None:
        self._roots: dict[int, _Root] = {}

    def of(self, dataset: Any) -> SampleSet | None:
        try:
            return self._resolve(dataset, 0)
        except Exception:  # the job's own objects may answer anything, and the job goes on
            return None

    def _resolve(self, dataset: Any, depth: int) -> SampleSet:
        if depth < _MAX_DEPTH and (wrapped := unwrapped(dataset)) is not None:
            inner = self._resolve(wrapped[0], depth + 1)
            return (
                inner if wrapped[1] is None else SampleSet(inner.roots, inner._rows_of(wrapped[1]))
            )
        is_joined = is_instance_of(dataset, "torch.utils.data", "ConcatDataset")
        if depth < _MAX_DEPTH and is_joined and len(dataset.datasets) <= _MAX_JOINED:
            return _joined([self._resolve(part, depth + 1) for part in dataset.datasets])
        return SampleSet([self._root_of(dataset)])

    def _root_of(self, dataset: Any) -> _Root:
        length = len(dataset)
        if (table := table_of(dataset, length)) is None:
            is_lasting = hasattr(dataset, "__weakref__")  # or another object may get its token
            own = token_of(dataset) if is_lasting else -next(_numbers)
            return _Root(key_of(own), False, length, None)
        key = key_of([length, key_of(table.sampled())])
        if key not in self._roots:
            contents = table.read(slice(None)) if table.is_small else None
            self._roots[key] = _Root(key, True, length, contents, table.names_files)
        return self._roots[key]


def unwrapped(dataset: Any) -> tuple[Any, Indices | None] | None:
    """The one dataset that this one takes its samples from, and which, unless it takes all."""
    if (answer := integrations.first_answer("picked_rows", dataset)) is not None:
        return answer  # type: ignore[no-any-return]
    if is_instance_of(dataset, "torch.utils.data", "Subset"):
        rows = as_indices(dataset.indices)
        return None if rows is None else (dataset.dataset, rows % max(len(dataset.dataset), 1))
    held = list(own_attributes(dataset).values())
    inner = [value for value in held if _is_dataset(value)]
    if len(inner) != 1:
        return None
    if len(inner[0]) == len(dataset):
        return inner[0], None
    return next(((inner[0], rows) for rows in _picks(held, len(dataset), len(inner[0]))), None)


def _is_dataset(value: object) -> bool:
    is_torch = is_instance_of(value, "torch.utils.data", "Dataset") and hasattr(value, "__len__")
    return is_torch or bool(integrations.first_answer("iterates_by_index", value))


def _picks(held: list[Any], count: int, among: int) -> Iterator[Indices]:
    for rows in map(as_indices, held):
        if rows is not None and 0 < len(rows) == count and 0 <= rows.min() <= rows.max() < among:
            yield from [rows] * (len(np.unique(rows)) == count)  # unlike labels


def _joined(parts: list[SampleSet]) -> SampleSet:
    roots: list[_Root] = []
    rows = []
    for part in parts:
        rows.append(part._all_rows() + sum(root.length for root in roots))
        roots += part.roots
    is_whole = all(part.rows is None for part in parts)
    return SampleSet(roots, None if is_whole else np.concatenate(rows))
