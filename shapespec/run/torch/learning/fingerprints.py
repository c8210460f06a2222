"""A number for each tensor that is the same on two ranks if its values would be.

Exact data is hashed. Anything else gets a hash of the operator and of its inputs' fingerprints,
and of the generator's state if it is random. A collective that leaves the same on every rank gives
one that its group shares. What can't be told is None, and so is all that is made of it. Floats
among the arguments are left out, since they may have been drawn. This is on for the first steps of
a job with several ranks.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from shapespec.report.locations import user_location
from shapespec.run.kernel.events import Group
from shapespec.run.kernel.learning import Inputs
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator
from shapespec.run.torch.engine.planning import Plan
from shapespec.run.torch.engine.runtime import NewWeight, ValueRead, current, thread
from shapespec.run.torch.engine.tensor import (
    is_dense,
    state_of,
    tensors_in,
    values_of,
)
from shapespec.run.torch.learning.draws import Generators
from shapespec.run.torch.private import aten

_SAMPLED = 2048  # elements of exact data
_SAME_ON_ALL = "all_reduce", "all_gather", "broadcast"
_MOVING = aten.copy, aten._to_copy, aten.clone, aten.cat
_MAX_LOGGED = 3  # numbers in a collective that may be metrics


class _Entry(NamedTuple):
    value: int | None
    writes: int = 0
    reduced_over: Group | None = None
    is_from_reduced: bool = False  # as a norm of reduced gradients is
    may_be_garbage: bool = False  # a new parameter, which `torch.empty` may have made


_UNKNOWN = _Entry(None)


class Fingerprints:
    """Fits `shapespec.run.torch.engine.runtime.Follower`. It expects torch functions to be off."""

    def __init__(self, session: Session) -> None:
        self.is_on = session.world_size > 1
        self.has_own_batch: bool | None = None
        self.inputs: Inputs | None = None
        self._everything = 0
        self.in_forward = False  # between a step and the next backward pass
        self.exchanges_activations = self.has_read_reduced = False
        self.declared: dict[int, Group] = {}  # by the id of a weight
        self._generators = session.extension(Generators)
        self._entries: WeakKeyDictionary[Block, _Entry] = WeakKeyDictionary()
        self._collectives: Counter[Group] = Counter()
        if self.is_on:
            current.run.followers.append(self)
            session.events.on(ValueRead, lambda read: self._note_read(read.tensor))
            session.events.on(NewWeight, lambda new: self._note_new_weight(*new))

    def switch_off(self) -> None:
        if self.is_on:
            self.is_on = False
            current.run.followers.remove(self)
            self._entries.clear()

    def begin_step(self) -> None:
        self.has_own_batch, self.inputs, self.in_forward = None, None, True
        self._everything = self._generators.largest = 0

    def of(self, tensor: torch.Tensor) -> int | None:
        return self._entry(tensor).value

    def reduced_over(self, tensor: torch.Tensor) -> Group | None:
        return self._entry(tensor).reduced_over

    def forget(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in filter(is_dense, tensors):
            self._entries.pop(state_of(tensor)[1], None)

    def note_collective(self, kind: str, group: Group, outputs: Sequence[torch.Tensor]) -> None:
        """`kind` is as "all_reduce", and `outputs` hold its result."""
        if not self.is_on or len(group.ranks) == 1:
            return
        if kind in _SAME_ON_ALL:
            self._collectives[group] += 1
        for index, tensor in enumerate(filter(is_dense, outputs)):
            is_weight = state_of(tensor)[1].is_weight
            if self.in_forward and tensor.is_floating_point() and not is_weight:
                self.exchanges_activations |= tensor.numel() > _MAX_LOGGED or tensor.requires_grad
            value = hash((group, self._collectives[group], index))
            is_whole = kind in _SAME_ON_ALL and _covers(tensor)
            reduced = group if kind == "all_reduce" else None
            self._set(tensor, _Entry(value, 0, reduced, tensor.dim() > 0) if is_whole else _UNKNOWN)

    def note_sent(self, group: Group, inputs: Sequence[torch.Tensor]) -> None:
        if self.is_on and self.in_forward and len(group.ranks) > 1:
            large = (x for x in filter(is_dense, inputs) if x.numel() > _MAX_LOGGED)
            if any(state_of(x)[1].origin and x.is_floating_point() for x in large):
                self.has_own_batch = False

    def _note_read(self, tensor: torch.Tensor) -> None:
        if self.is_on and not self.in_forward:
            self.has_read_reduced |= self._entry(tensor).is_from_reduced

    def _note_new_weight(self, data: torch.Tensor, block: Block) -> None:
        if self.is_on and is_dense(data) and not data.is_meta and state_of(data)[1].known:
            self._entries[block] = _Entry(_hash_of_values(data), block.writes, may_be_garbage=True)

    def __call__(
        self,
        operator: Operator,
        plan: Plan,
        tensors: list[torch.Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> Callable[[object], None] | None:
        if operator.is_view or operator.reshapes_in_place:
            return None
        if operator.is_multi_tensor:
            return self._follow_lists(operator, plan, tensors, args, kwargs)
        if not thread.in_autograd:
            self._note_input(tensors)
        is_filled = operator.is_random and len(tensors) == 1 and bool(plan.written)
        replaces = (operator.rules.overwrites or is_filled) and _covers(tensors[0])
        read = [] if operator.ignores_values else tensors[int(replaces) :]
        salt = self._generators.state_for(plan.device, kwargs) if operator.is_random else 0
        entry = self._combined(operator, read, salt)
        written = [tensors[position] for position in plan.written]
        if any(not _covers(x) for x in written) and (
            entry.reduced_over or any(self._entry(x).may_be_garbage for x in written)
        ):
            entry = _UNKNOWN

        def note(result: object) -> None:
            for index, tensor in enumerate([*tensors_in(result), *written]):
                self._set(tensor, _numbered(entry, index))

        return note

    def _follow_lists(
        self,
        operator: Operator,
        plan: Plan,
        tensors: list[torch.Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> Callable[[object], None]:
        """Each place in the lists is an operation of its own."""
        given = [*args, *kwargs.values()]
        lists = [x for x in given if isinstance(x, list) and x and isinstance(x[0], torch.Tensor)]
        shared = [x for x in given if isinstance(x, torch.Tensor)]
        written = {id(tensors[position]) for position in plan.written}
        columns = list(zip(*lists, strict=False))
        entries = [
            self._combined(operator, [*column[operator.rules.overwrites :], *shared], 0)
            if all(_covers(x) for x in column if id(x) in written)
            else _UNKNOWN
            for column in columns
        ]

        def note(result: object) -> None:
            made = list(tensors_in(result))
            for place, (column, entry) in enumerate(zip(columns, entries, strict=True)):
                outputs = [*(x for x in column if id(x) in written), *made[place : place + 1]]
                for index, tensor in enumerate(outputs):
                    self._set(tensor, _numbered(entry, index))

        return note

    def _note_input(self, tensors: list[torch.Tensor]) -> None:
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
            return
        for tensor in (x for x in tensors if not x.requires_grad and is_dense(x)):
            block = state_of(tensor)[1]
            if self.has_own_batch is None and block.origin:
                self.has_own_batch = 2 * tensor.numel() > math.prod(block.origin.shape)
            if block.known and not tensor.is_meta and tensor.numel() > 1:
                self._note_exact_input(_hash_of_values(tensor), tensor.numel())

    def _note_exact_input(self, value: int, size: int) -> None:
        self._everything = hash((self._everything, value))
        if size > self._generators.largest:
            self.inputs = self.inputs or Inputs(user_location(), 0, 0)
            self.inputs = self.inputs._replace(data=hash((self.inputs.data, value)))
        if self.inputs is not None:
            self.inputs = self.inputs._replace(everything=self._everything)

    def _combined(self, operator: Operator, read: Sequence[torch.Tensor], salt: int) -> _Entry:
        entries = [self._entry(tensor) for tensor in read]
        values = [entry.value for entry in entries]
        if None in values:
            return _UNKNOWN
        passes_on = operator.is_pointwise or operator.is_multi_tensor or operator.base in _MOVING
        groups = (e.reduced_over for e, x in zip(entries, read, strict=True) if x.dim())
        reduced = next(filter(None, groups), None) if passes_on else None
        pairs = zip(entries, read, strict=True)
        unknown = [entry for entry, tensor in pairs if not state_of(tensor)[1].known]
        is_shared = bool(unknown) and all(entry.is_from_reduced for entry in unknown)
        return _Entry(hash((_number_of(operator.overload), salt, *values)), 0, reduced, is_shared)

    def _entry(self, tensor: torch.Tensor) -> _Entry:
        if not is_dense(tensor) or tensor.is_meta:
            return _UNKNOWN
        geometry, block, offset = state_of(tensor)
        if block.known:
            return _Entry(_hash_of_values(tensor))
        entry = self._entries.get(block, _UNKNOWN)
        if entry.value is None or entry.writes != block.writes:
            return _UNKNOWN
        return entry._replace(value=hash((entry.value, offset, geometry.shape)))

    def _set(self, tensor: torch.Tensor, entry: _Entry) -> None:
        if is_dense(tensor) and not tensor.is_meta:
            block = state_of(tensor)[1]
            self._entries[block] = entry._replace(writes=block.writes, may_be_garbage=False)


def _numbered(entry: _Entry, index: int) -> _Entry:
    return entry if entry.value is None else entry._replace(value=hash((entry.value, index)))


@cache
def _number_of(name: str) -> int:
    """`hash` of a string differs from process to process."""
    return zlib.crc32(name.encode())


def _covers(tensor: torch.Tensor) -> bool:
    geometry, block, _ = state_of(tensor)
    return geometry.is_dense and geometry.nbytes >= block.nbytes


def _hash_of_values(tensor: torch.Tensor) -> int:
    with private.plain_torch():
        flat = values_of(tensor).detach().resolve_conj().resolve_neg().flatten()
        sample = flat[:: len(flat) // _SAMPLED | 1]
        data = torch.empty_like(sample, memory_format=torch.contiguous_format).copy_(sample)
        return zlib.crc32(data.view(torch.uint8).numpy().tobytes()) if len(data) else 0
