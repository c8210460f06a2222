"""Reading single samples of a `DataLoader`'s dataset: to find odd ones, and to spare slow ones."""

from __future__ import annotations

import copy
import multiprocessing
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from shapespec.run.kernel.mailbox import Mailbox
from shapespec.run.kernel.session import Session, current_session
from shapespec.run.loaders import odd_samples
from shapespec.run.loaders.odd_samples import OddSamples, SampleExtremes
from shapespec.run.loaders.readers import length_of
from shapespec.run.loaders.state import seed_globals
from shapespec.run.loaders.torch import private
from shapespec.run.loaders.torch.arrays import as_array
from shapespec.run.loaders.torch.rereading import probe_of
from shapespec.run.torch.engine.host_work import HostWork

BUILD_SECONDS = 8.0  # for all the slow batches of a run; after that they hold repeats
_SLOW_SECONDS = 0.1  # for one batch
_MIN_FRESH = 4
_COMPARED = 14  # samples of two ranks, besides the first and the last
_MAX_COLUMN = 1 << 28


def find_odd_samples(loader: data.DataLoader[Any], given: int, sharers: int) -> OddSamples | None:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    indices: Sequence[int] = range(length_of(loader.dataset) or 0)
    if isinstance(sampler, data.SubsetRandomSampler):
        indices = sampler.indices
    if sharers > 1 and getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__:
        indices = sorted(sampler or ())  # no other sample would come to this rank
    else:
        sharers = 1
    if loader.batch_sampler is None or not len(indices):
        return None
    search = partial(_search, loader.dataset, indices, given, sharers)
    in_memory = type(loader.dataset) in (list, data.TensorDataset)
    mailbox = session.mailbox if (session := current_session()) else None
    if mailbox is not None and not in_memory and _is_all(indices, loader.dataset):
        search = partial(_once_for_all, mailbox, loader.dataset, given, search)
    if in_memory or not loader.num_workers:
        with ExitStack() as undo:
            seed_globals(undo)
            return search()
    if "fork" not in multiprocessing.get_all_start_methods():
        return None
    # Such a dataset may open files on first use, which later workers must not inherit.
    try:
        with torch.random.fork_rng([]):
            (found,) = private.in_one_worker(loader, lambda: [search()])
    except Exception:  # the loader's own workers will say what is wrong
        return None
    return found  # type: ignore[no-any-return]


def _once_for_all(
    mailbox: Mailbox, dataset: Any, given: int, search: Callable[[], OddSamples]
) -> OddSamples:
    """For ranks that hold the same dataset whole, as the stages of a pipeline do."""
    if (probe := probe_of(dataset, _COMPARED)) is None:
        return search()
    return mailbox.once_for_all(f"scan-{probe}-{len(dataset)}-{given}", search)


def _search(dataset: Any, indices: Sequence[int], given: int, sharers: int) -> OddSamples:
    extremes = SampleExtremes(_as_array)
    if not _add_columns(dataset, indices, extremes):
        odd_samples.scan(partial(_listed, HostWork(), dataset), indices, extremes, sharers)
    return extremes.result(len(indices), given)


def _add_columns(dataset: Any, indices: Sequence[int], extremes: SampleExtremes) -> bool:
    """The rows of a `TensorDataset` have one shape, and its integers can be read all at once."""
    rows: Any = slice(None) if _is_all(indices, dataset) else np.asarray(indices)
    while type(dataset) is data.Subset:
        rows, dataset = np.asarray(dataset.indices)[rows], dataset.dataset
    if type(dataset) is not data.TensorDataset:
        return False
    columns = [_as_array(tensor) for tensor in dataset.tensors]
    if any(column is not None and column.size > _MAX_COLUMN for column in columns):
        return False
    for position, column in enumerate(columns):
        if column is not None:
            extremes.add_column((position,), column[rows], indices)
    extremes.read = len(indices)
    return True


def _is_all(indices: Sequence[int], dataset: Any) -> bool:
    return isinstance(indices, range) and indices == range(len(dataset))


def _as_array(value: object) -> NDArray[Any] | None:
    is_integral = isinstance(value, torch.Tensor) and not value.is_floating_point()
    return as_array(value) if is_integral else None


def _listed(work: HostWork, dataset: Any, indices: list[int]) -> Sequence[object]:
    samples = read_samples(work, dataset, indices)
    return samples if isinstance(samples, list) else []


def read_samples(work: HostWork, dataset: Any, indices: list[int]) -> Any:
    """As torch's own fetcher does."""
    if many := getattr(dataset, "__getitems__", None):
        return work.run(many, indices, len(indices))
    return [work.run(dataset.__getitem__, index) for index in indices]


class BuildTime:
    """How long a run has waited for slow batches."""

    def __init__(self, _: Session) -> None:
        self.seconds = 0.0


@dataclass
class SampleReuse:
    """Builds a batch's samples. Once the run's time for that is up, it repeats a few of them.

    It works where the samples are, so each worker has a copy and counts on by itself. Batches keep
    their number, their size and their collator.
    """

    spent: float
    workers: int
    # About the latest batch.
    seconds: float = 0.0
    repeats: int = 0
    _latest: list[Any] = field(default_factory=list)

    @staticmethod
    def suits(dataset: Any) -> bool:
        """A dataset that reads many samples at once may do so much faster than one by one."""
        while type(dataset) is data.Subset:
            dataset = dataset.dataset
        return not getattr(dataset, "__getitems__", None)

    def samples(self, read: Callable[[Any], Any], indices: Sequence[Any]) -> list[Any]:
        began = time.monotonic()
        allowed = max((BUILD_SECONDS - self.spent) / self.workers, _SLOW_SECONDS)
        fresh: list[Any] = []
        if self.spent < 3 * BUILD_SECONDS or not self._latest or self.seconds < _SLOW_SECONDS:
            for index in indices:
                fresh.append(read(index))
                if len(fresh) >= _MIN_FRESH and time.monotonic() - began > allowed:
                    break
            self.seconds = time.monotonic() - began
        self.repeats = len(indices) - len(fresh)
        if self.seconds < _SLOW_SECONDS:
            return fresh
        if fresh:
            self.spent += self.seconds * self.workers
        try:  # a collator may change its samples
            self._latest = copy.deepcopy(fresh[:_MIN_FRESH]) or self._latest
            pool = fresh or self._latest
            return fresh + [copy.deepcopy(pool[n % len(pool)]) for n in range(self.repeats)]
        except Exception:
            self.repeats = 0
            return fresh + [read(index) for index in indices[len(fresh) :]]

    @property
    def waited(self) -> float:
        return self.seconds if self.seconds >= _SLOW_SECONDS else 0.0
