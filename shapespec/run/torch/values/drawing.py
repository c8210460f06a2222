"""Real values for any dense tensor: its exact ones, or drawn ones that agree with all before."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import torch

from shapespec.core.errors import InconclusiveError
from shapespec.run.kernel.events import Bounds
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.emitting import TensorOperand
from shapespec.run.torch.engine.layouts import contiguous, is_integral, layout_like
from shapespec.run.torch.engine.runtime import ValueRead, current
from shapespec.run.torch.engine.tensor import AbstractTensor, is_known, values_of, wrap
from shapespec.run.torch.private import aten
from shapespec.run.torch.values import recording, records
from shapespec.run.torch.values.records import TensorNode, View
from shapespec.run.torch.values.twins import Twins
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import Data, Recipe
from shapespec.run.values.numpy_files import NumpyFiles
from shapespec.run.values.stand_ins import LARGE_MODEL, MIN_STAND_IN, StandIns

_COPYING = aten._to_copy, aten.clone, aten.copy, aten.clamp  # the last ends `trunc_normal_`
_NUMPY_FLOATS = {torch.float16: "f2", torch.float32: "f4", torch.float64: "f8"}
_FINGERPRINTED = 1024


def install_drawing(session: Session) -> None:
    draws = session.extension(Draws)
    draws.readers.append(_exact_values)
    session.extension(NumpyFiles)
    if session.world_size > 1:
        draws.data_seed = _data_seed


def cannot_know(message: str, help: str | None = None) -> NoReturn:
    """Give up on a value that can't be drawn."""
    error = InconclusiveError(message)
    if not current.run.reads_values:
        raise error
    current.run.session.give_up(error, help)


def draw(tensor: torch.Tensor, how: str | None, *, is_size: bool = False) -> torch.Tensor:
    """A real tensor on the host. `how` names the job's request, such as ".item()"."""
    with private.plain_torch():
        if is_known(tensor):
            return values_of(tensor)
        if not current.run.reads_values:
            help = "keep the shape fixed, as torch.where(mask, x, 0) does" if is_size else ""
            cannot_know(f"{how} needs the values of an abstract tensor{help and '; '}{help}")
        current.run.session.events.emit(ValueRead(tensor))
        view = recording.view_of_contents(tensor)
        node = _node_for(view)
        current.run.session.extension(Draws).answer(node, how, is_size=is_size)
        value: torch.Tensor = node.value
        return value


def values_that_were_set(tensor: AbstractTensor) -> torch.Tensor | None:
    """Those of a small weight that the job has set. They go into a checkpoint, as constants do."""
    node = tensor.abstract_state[1].node
    is_small = node is not None and 0 < node.geometry.numel <= recording.MAX_LOADED
    return draw(tensor, None).clone() if node and is_small and node.is_set else None


def stand_in_for(tensor: torch.Tensor) -> Data | None:
    """For a weight of a large model or a copy of one, as NumPy's array. It takes no memory."""
    if tensor.numel() < MIN_STAND_IN or tensor.dtype not in _NUMPY_FLOATS:
        return None
    view, run = recording.view_of_contents(tensor), current.run
    node = view.node
    while node.call is not None and node.call.operator.base in _COPYING:
        node = node.call.views[int(node.call.operator.base is aten.copy)].node
    is_open = node.is_weight and node.call is None and node.value is None
    if not is_open or sum(each.numel() for each in run.trainables.values()) <= LARGE_MODEL:
        return None
    run.session.events.emit(ValueRead(tensor))
    run.session.assume(".numpy() needed unknown values, which were drawn at random")
    stand_ins = run.session.extension(StandIns)
    node.look = node.look or stand_ins.new_look(node.source().sign > 0)
    return stand_ins.make(view.geometry.shape, np.dtype(_NUMPY_FLOATS[tensor.dtype]), node.look)


def reachable(tensor: torch.Tensor, allowed: range, ignored: int | None) -> Bounds | None:
    """A range outside `allowed` that an unknown integer tensor does take, if there is one."""
    with private.plain_torch():
        node = _node_for(recording.view_of_contents(tensor))
        return current.run.session.extension(Draws).reachable(node, allowed, ignored)


def are_taken_as_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether a self-test passes that compares two ways to compute one thing."""
    session = current.run.session
    if is_known(first) or is_known(second) or not current.run.reads_values:
        return False
    with private.plain_torch():
        nodes = (recording.view_of_contents(tensor).node for tensor in (first, second))
        if not session.extension(Twins).may_be_equal(*nodes):
            return False
    return session.extension(Draws).guess(True, "two results from one input were taken to be close")


def as_drawn(values: torch.Tensor, device: torch.device) -> AbstractTensor:
    """An unknown tensor that has been drawn as these values."""
    geometry = layout_like(values, device)
    if not geometry.is_dense:
        geometry = contiguous(geometry.shape, geometry.dtype, device)
    block = Block(geometry.nbytes, device)
    block.node = TensorNode(geometry)
    block.node.value = records.laid_out(values, geometry)
    if is_integral(values.dtype) and values.numel():
        low, high = values.long().aminmax()
        block.bounds = Bounds(int(low), int(high))
    return wrap(geometry, block)


class _Viewed(TensorNode):
    """Just the elements that a tensor shows of its block."""

    __slots__ = ("_view",)

    def __init__(self, view: View) -> None:
        super().__init__(view.geometry)
        self._view = view

    def recipe(self) -> Recipe:
        return Recipe([self._view.node], self._read)

    def _read(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        return records.read(self._view, values[0])

    def without_nan(self, value: torch.Tensor) -> torch.Tensor:
        return value


def _node_for(view: View) -> TensorNode:
    return _Viewed(records.narrowed(view))


def _exact_values(value: object) -> Data | None:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    return TensorOperand(value).values(limit=1 << 22)


def _data_seed() -> int:
    """Ranks that feed their models the same data get the same draws, and others different ones."""
    seed = 0
    with private.plain_torch():
        for data in current.run.inputs:
            flat = records.read(data, data.node.value).flatten()[:_FINGERPRINTED]
            seed = zlib.crc32(flat.contiguous().view(torch.uint8).numpy().tobytes(), seed)
    return seed
