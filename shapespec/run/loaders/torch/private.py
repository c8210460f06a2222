"""The private API of torch's `DataLoader` that we rely on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info

from shapespec import integrations


def copy_of(loader: DataLoader[Any], indices: object, collate: Callable[[Any], Any]) -> Any:
    """A copy that takes other indices, keeps their order and has workers of its own."""
    copy = object.__new__(type(loader))
    source = "sampler" if loader.batch_sampler is None else "batch_sampler"
    changes = {"collate_fn": collate, "persistent_workers": False, "in_order": True}
    vars(copy).update(vars(loader), **changes, **{source: indices}, _iterator=None)
    return copy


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
