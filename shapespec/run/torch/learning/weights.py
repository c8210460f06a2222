"""One trainable tensor, and what becomes of its gradient between backward passes and steps.

A *mark* names a tensor's contents: its block, and how often that was written. Marks are taken
before and after each backward pass and each step. One that differs after a pass means that the
pass reached the weight; one that differs before a pass or a step means that the job itself has
cleared or changed the gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch

from shapespec.report.locations import Location
from shapespec.run.kernel.events import Shape
from shapespec.run.kernel.learning import Gradient, Model, Replication
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.tensor import AbstractTensor, ensure_block, is_plain
from shapespec.run.torch.learning.models import Models, WeightPath
from shapespec.run.torch.private import aten
from shapespec.run.torch.sparse.tensor import is_sparse, parts_of

Mark = tuple[int, int]
_ZEROING = aten.zero, aten.fill


def block_in(tensor: torch.Tensor) -> Block | None:
    """Also of a wrapper, such as a DTensor, and of a sparse tensor."""
    if isinstance(tensor, AbstractTensor):
        return tensor.abstract_state[1]
    if is_sparse(tensor):
        return block_in(parts_of(tensor).values)
    if is_plain(tensor):
        return ensure_block(tensor) if tensor.layout is torch.strided else None
    return next(map(block_in, private.inner_tensors(tensor)), None)


def _mark(tensor: torch.Tensor | None, *, unless_zero: bool = True) -> Mark | None:
    block = None if tensor is None else block_in(tensor)
    if block is None or (unless_zero and block.written_by in _ZEROING):
        return None
    return block.address, block.writes


class TrackedWeight:
    """Fits `shapespec.run.kernel.learning.Weight`. Its methods expect torch functions to be off."""

    def __init__(self, tensor: torch.Tensor, models: Models, since: int) -> None:
        self.tensor, self.since = weakref.ref(tensor), since
        self.shape: Shape = tuple(tensor.shape)
        self.is_held = self.was_reached = False
        self.distance: int | None = None
        self.cut_at: Location | None = None
        self.replication: Replication | None = None
        self.unused_from: Hashable | None = None  # the pass whose gradient no step has used yet
        block = block_in(tensor)
        self.was_loaded = block is not None and block.written_by is aten.copy
        self._models, self._first = models, _mark(tensor, unless_zero=False)
        self._gradient: Mark | None = None
        self._holds_used = False
        self._dropped_from: Hashable | None = None

    @property
    def name(self) -> str:
        return self._place.name if self._place else f"a tensor of shape {list(self.shape)}"

    @property
    def model(self) -> Model | None:
        return self._place.model if self._place else None

    @property
    def is_in_a_module(self) -> bool:
        return self._place is not None

    @property
    def is_in_evaluation_mode(self) -> bool:
        owner = self._place.owner() if self._place else None
        return owner is not None and not owner.training

    @property
    def has_changed(self) -> bool:
        with private.DisableTorchFunction():
            return _mark(self.tensor(), unless_zero=False) != self._first

    @property
    def _place(self) -> WeightPath | None:
        tensor = self.tensor()
        return None if tensor is None else self._models.place_of(tensor)

    def before_backward(self, tensor: torch.Tensor) -> None:
        mark = _mark(tensor.grad)
        if mark != self._gradient:
            self._gradient, self._holds_used = mark, False
            if mark is None:
                self._dropped_from, self.unused_from = self.unused_from, None

    def after_backward(self, tensor: torch.Tensor, site: Hashable) -> bool:
        """Whether the pass has reached it."""
        mark = _mark(tensor.grad)
        if mark is None or mark == self._gradient:
            return False
        self._gradient, self.unused_from, self.was_reached = mark, site, True
        return True

    def note_other_step(self) -> None:
        """The pass was another optimizer's, as a generator's is for a discriminator."""
        self.unused_from = self._dropped_from = None

    def gradient_for_step(self, tensor: torch.Tensor) -> Gradient:
        mark = _mark(tensor.grad)
        if mark is None:
            return Gradient.NONE if self.unused_from is None else Gradient.CLEARED
        self.was_reached = True
        if self.unused_from is None or self._gradient is None or mark[0] != self._gradient[0]:
            return Gradient.FRESH
        if self._holds_used:
            return Gradient.STALE
        was_gathered = mark != self._gradient and _last_writer(tensor.grad) in (aten.add, aten.copy)
        is_partial = self._dropped_from == self.unused_from and not was_gathered
        return Gradient.PARTIAL if is_partial else Gradient.FRESH

    def after_step(self, tensor: torch.Tensor) -> None:
        self._gradient = _mark(tensor.grad)
        self._holds_used = self._gradient is not None
        self.unused_from = self._dropped_from = None


def _last_writer(tensor: torch.Tensor | None) -> object:
    block = None if tensor is None else block_in(tensor)
    return block and block.written_by
