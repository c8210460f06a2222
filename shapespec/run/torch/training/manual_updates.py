"""The steps of a job that has no optimizer, and updates its weights by hand.

The first write to a tensor that the last backward pass has reached begins a step. A module's own
writes, such as an embedding's `max_norm`, do not.
"""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakSet

import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import block_of
from shapespec.run.torch.training.leaves import leaves_behind


class ManualUpdates:
    def __init__(self) -> None:
        self._reached: WeakSet[Block] = WeakSet()

    def note_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        if not current.run.session.budget.has_optimizer:
            with private.DisableTorchFunction():
                blocks = (block_of(leaf) for leaf, _ in leaves_behind(outputs))
                self._reached.update(filter(None, blocks))
            current.run.on_write = self._note_write

    def _note_write(self, block: Block | None) -> None:
        if block in self._reached and thread.module is None and thread.backward_device is None:
            run = current.run
            run.on_write = None
            self._reached.clear()
            if not run.session.budget.has_optimizer:
                run.session.budget.begin_step()
