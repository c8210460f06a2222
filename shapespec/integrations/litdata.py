"""litdata's streaming datasets and its loader. Its files are read by `tokens.formats.litdata`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from shapespec.core.objects import is_instance_of


def unwrap_batch(batch: dict[str, object]) -> object:
    """A combined dataset sends its counts along with each batch."""
    return batch.get("__SAMPLES__")


def hands_on_batches(make_iterator: Callable[..., object]) -> bool | None:
    return make_iterator.__module__.startswith("litdata.") or None


def balances_workers(dataset: object) -> bool | None:
    return hasattr(dataset, "get_len") or None


def is_rebuilt_each_pass(name: str) -> bool | None:
    return name.startswith("`_worker_idx") or None


def before_trial_pass(dataset: Any, undo: object) -> None:
    """A pass unmaps the files that it has read, so it gets maps of its own."""
    if is_instance_of(dataset, "litdata", "StreamingDataset"):
        dataset.cache, dataset.item_loader = None, copy.deepcopy(dataset.item_loader)
