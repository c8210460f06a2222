"""Which samples a dataset holds, beneath its subsets and wrappers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapespec.core.objects import is_instance_of
from shapespec.run.kernel.identities import token_of
from shapespec.run.loaders.account.keys import Keys, key_of
from shapespec.run.loaders.account.orders import Indices
from shapespec.run.loaders.account.tables import table_of
from shapespec.run.loaders.account.wrappers import unwrapped

_MAX_DEPTH, _MAX_JOINED = 8, 64
_numbers = itertools.count()


class _Root(NamedTuple):
    """A dataset that is made of no other."""

    key: int  # from its contents if it `is_signed`, and so equal for a second copy of it
    is_signed: bool
    length: int
    contents: Keys | None
    is_telling: bool = False  # equal contents are copies, and no chance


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
    def is_telling(self) -> bool:
        return all(root.is_telling for root in self.roots)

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
        self._known: dict[tuple[int, int], SampleSet] = {}

    def of(self, dataset: Any) -> SampleSet | None:
        try:
            if not hasattr(dataset, "__weakref__"):  # another object may get its token
                return self._resolve(dataset, 0)
            if (key := (token_of(dataset), len(dataset))) not in self._known:
                self._known[key] = self._resolve(dataset, 0)
            return self._known[key]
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
            own = token_of(dataset) if hasattr(dataset, "__weakref__") else -next(_numbers)
            return _Root(key_of(own), False, length, None)
        key = key_of([length, key_of(table.sampled())])
        if key not in self._roots:
            contents = table.read(slice(None)) if table.is_small else None
            self._roots[key] = _Root(key, True, length, contents, table.is_telling)
        return self._roots[key]


def _joined(parts: list[SampleSet]) -> SampleSet:
    roots: list[_Root] = []
    rows = []
    for part in parts:
        rows.append(part._all_rows() + sum(root.length for root in roots))
        roots += part.roots
    is_whole = all(part.rows is None for part in parts)
    return SampleSet(roots, None if is_whole else np.concatenate(rows))
