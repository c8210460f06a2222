"""The private API of torch's `DataLoader` that we rely on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from shapespec import integrations
from shapespec.run.kernel.patches import Patches


def copy_of(loader: DataLoader[Any], indices: object, collate: Callable[[Any], Any]) -> Any:
    """A copy that takes other indices, keeps their order and has workers of its own."""
    copy = object.__new__(type(loader))
    source = "sampler" if loader.batch_sampler is None else "batch_sampler"
    changes = {"collate_fn": collate, "persistent_workers": False, "in_order": True}
    vars(copy).update(vars(loader), **changes, **{source: indices}, _iterator=None)
    return copy


def plain_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """What a `DataLoader` with the same settings would be iterated by."""
    return DataLoader._get_iterator(loader)


def is_own_iterator(iterator: object) -> bool:
    return issubclass(type(iterator), _BaseDataLoaderIter)


def in_one_worker(loader: DataLoader[Any], work: Callable[[], list[Any]]) -> list[Any]:
    """Call `work` in a forked worker that is set up as the loader's own are."""
    alone = DataLoader(
        loader.dataset,
        batch_sampler=[[]],
        num_workers=1,
        collate_fn=_Work(work),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context="fork",
    )
    iterator = alone._get_iterator()
    try:
        return list(next(iterator))
    finally:
        stop_workers(iterator)


class _Work:
    def __init__(self, work: Callable[[], list[Any]]) -> None:
        self._work = work

    def __call__(self, _: object) -> list[Any]:
        return self._work()

    def fetch(self, dataset: object, indices: object) -> list[Any]:
        return self._work()


def let_collators_fetch(patches: Patches, cls: type) -> None:
    """A collator of this class gets `fetch(dataset, indices)`; on None, torch reads the samples."""

    def fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        collator: Any = fetcher.collate_fn
        ours = isinstance(collator, (cls, _Work)) and fetcher.auto_collation
        batch = collator.fetch(fetcher.dataset, indices) if ours else None
        return original(fetcher, indices) if batch is None else batch

    patches.wrap(_MapDatasetFetcher, "fetch", fetch)


def hands_on_batches(loader: DataLoader[Any]) -> bool:
    """Whether a loader's iterator gives what `collate_fn` returned, and does nothing with it."""
    maker = type(loader)._get_iterator
    return maker is DataLoader._get_iterator or bool(
        integrations.first_answer("hands_on_batches", maker)
    )


def stop_workers(iterator: object) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def reraiser() -> Callable[[], None]:
    """In a worker: raises the error being handled in the main process, the way torch does."""
    worker = get_worker_info()
    return ExceptionWrapper(where=f"in DataLoader worker process {worker and worker.id}").reraise
