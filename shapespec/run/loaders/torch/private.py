"""The private API of torch's `DataLoader` and of Lightning's loops that we rely on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info

from shapespec.run.isolation.patches import Patches


def shadow_of(loader: DataLoader[Any], indices: Any, collate: Callable[[Any], Any]) -> Any:
    """A copy that takes other indices, keeps their order and has workers of its own."""
    shadow = object.__new__(type(loader))
    source = "sampler" if loader.batch_sampler is None else "batch_sampler"
    changes = {"collate_fn": collate, "persistent_workers": False, "in_order": True}
    vars(shadow).update(vars(loader), **changes, **{source: indices}, _iterator=None)
    return shadow


def hands_on_batches(loader: DataLoader[Any]) -> bool:
    """Whether a loader's iterator gives what `collate_fn` returned, and does nothing with it."""
    maker = type(loader)._get_iterator
    return maker is DataLoader._get_iterator or maker.__module__.startswith("litdata.")


def stop_workers(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def reraiser() -> Callable[[], None]:
    """In a worker: raises the error being handled in the main process, the way torch does."""
    worker = get_worker_info()
    return ExceptionWrapper(where=f"in DataLoader worker process {worker and worker.id}").reraise


def end_lightning_epochs(patches: Patches, cut_short: Callable[[], int]) -> None:
    """Lightning finds an epoch's end by counting. Tell it when `cut_short()` has gone up."""
    ended: set[int] = set()

    def fetch(original: Callable[[Any], Any], fetcher: Any) -> Any:
        before = cut_short()
        batch = original(fetcher)
        ended.discard(id(fetcher))
        # Evaluation reads its loaders in sequence, and moves on by itself.
        if (
            cut_short() > before
            and fetcher.length
            and fetcher.combined_loader._mode != "sequential"
        ):
            fetcher.done = True
            ended.add(id(fetcher))
        return batch

    def should_validate(original: Callable[..., bool], loop: Any, data_fetcher: Any) -> bool:
        at_end = id(data_fetcher) in ended and loop._should_check_val_epoch()
        return bool(original(loop, data_fetcher) or at_end)

    def patch(owner: str, name: str, around: Callable[..., Any], module: Any) -> None:
        if hasattr(getattr(module, owner, None), name):
            patches.wrap(getattr(module, owner), name, around)

    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.when_imported(
            f"{package}.loops.fetchers", partial(patch, "_DataFetcher", "__next__", fetch)
        )
        patches.when_imported(
            f"{package}.loops.training_epoch_loop",
            partial(patch, "_TrainingEpochLoop", "_should_check_val_fx", should_validate),
        )
