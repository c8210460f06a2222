"""MosaicML's `StreamingDataset`. Its files are read by `tokens.formats.mds`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from shapespec.core.objects import is_instance_of


def before_trial_pass(dataset: Any, undo: ExitStack[Any]) -> None:
    """A pass counts up the epoch in shared memory, and ends the threads of the pass before it."""
    if not is_instance_of(dataset, "streaming.base.dataset", "StreamingDataset"):
        return
    state = vars(dataset)  # which is put back after `end_threads`

    def end_threads() -> None:
        if "_iterator" in state:
            state["_iterator"].exit()
        if "_executor" in state:
            state["_executor"].shutdown()

    for name in ("_iterator", "_executor", "_event"):
        state.pop(name, None)
    undo.callback(setattr, dataset, "next_epoch", dataset.next_epoch)
    undo.callback(end_threads)
