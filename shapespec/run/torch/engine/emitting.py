"""Telling the analyses of operations, and carrying their pending findings along with the data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from shapespec.run.kernel.bus import OperationListener
from shapespec.run.kernel.events import Kind, Operand, Operation, Pending, Shape
from shapespec.run.torch import private
from shapespec.run.torch.engine.operands import describe_operands
from shapespec.run.torch.engine.operators import Operator, declare
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    block_of,
    ensure_block,
    is_known,
    is_plain,
    layout_without_repeats,
    state_of,
    tensors_in,
    values_of,
)
from shapespec.run.torch.private import aten

declare(aten.add, kind=Kind.ADD)
declare(aten.sub, aten.rsub, kind=Kind.SUBTRACT)
declare(aten.mul, kind=Kind.MULTIPLY)
declare(aten.div, kind=Kind.DIVIDE)
declare(aten.eq, kind=Kind.MATCH)
declare(aten.sum, aten.mean, kind=Kind.SUM)
declare(aten._softmax, aten._safe_softmax, kind=Kind.SOFTMAX)
declare(aten.tril, aten.triu, kind=Kind.TRIANGLE)
declare(aten.bmm, aten.baddbmm, kind=Kind.BATCHED_MATMUL)
declare(aten.convolution, kind=Kind.CONVOLUTION)
declare(aten.embedding, kind=Kind.EMBEDDING)
declare(aten.nll_loss_forward, aten.nll_loss2d_forward, kind=Kind.CLASS_LOSS)


class TensorOperand:
    """A tensor as an event's `Operand`. It expects torch functions to be off."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def is_float(self) -> bool:
        return self.tensor.is_floating_point()

    @property
    def is_exact(self) -> bool:
        return is_known(self.tensor)

    @property
    def is_trained(self) -> bool:
        return self.tensor.requires_grad

    @property
    def has_added_axis(self) -> bool:
        base = private.base_of(self.tensor)
        return base is not None and (base.dim() < self.tensor.dim() or self._is_turned(base))

    def _is_turned(self, base: torch.Tensor) -> bool:
        return base.numel() == self.tensor.numel() and base.shape[-1] != 1

    def shares_memory(self, other: Operand) -> bool:
        block = block_of(self.tensor)
        return isinstance(other, TensorOperand) and block is block_of(other.tensor)

    def values(self, *, repeats: bool = True, limit: int | None = None) -> NDArray[Any] | None:
        tensor = self.tensor
        readable = isinstance(tensor, AbstractTensor) or (is_plain(tensor) and not tensor.is_meta)
        if not readable or not self.is_exact:
            return None
        geometry = state_of(tensor)[0]
        geometry = geometry if repeats else layout_without_repeats(geometry)
        if limit is not None and geometry.numel > limit:
            return None
        with private.plain_torch():
            values = values_of(tensor).detach().as_strided(geometry.shape, geometry.strides)
            is_narrow = self.is_float and values.element_size() < 4  # NumPy lacks most of those
            return (values.float() if is_narrow else values.clone()).numpy()

    def describe(self) -> tuple[str, ...]:
        return describe_operands([self.tensor])


def emit_call(
    kind: Kind, values: Iterable[object], result: object = None, **options: object
) -> None:
    """For a function that is many operators. Values that are no tensors are left out."""
    tensors = [value for value in values if isinstance(value, torch.Tensor) and not value.is_nested]
    with private.plain_torch():
        _tell(_listeners(kind, tensors), kind, tensors, result, options)


def emit_operation(kind: Kind, plan: object, tensors: list[torch.Tensor], result: object) -> None:
    """Calls with the same plan have the same shapes, and so the same listeners."""
    listeners = current.run.listeners.get(plan)
    if listeners is None:
        listeners = current.run.listeners[plan] = _listeners(kind, tensors)
    if listeners:
        _tell(listeners, kind, tensors, result, {})


def follow(
    pending: Pending, operator: Operator, tensors: list[torch.Tensor], result: object
) -> None:
    """An operator has read data that a finding is pending on."""
    kind = operator.rules.kind
    if pending.confirmed_by is Kind.TRAINING:
        if not any(tensor.requires_grad for tensor in tensors):
            attach(pending, result)
        elif torch.is_grad_enabled():
            current.run.session.add_finding(pending.finding)
    elif kind is pending.confirmed_by and kind is not None:
        if kind is not Kind.SUM or all(x.numel() == 1 for x in tensors_in(result)):
            current.run.session.add_finding(pending.finding)
    elif operator.is_pointwise or operator.base in (aten._to_copy, aten.clone):
        attach(pending, result)


def _listeners(kind: Kind, tensors: Sequence[torch.Tensor]) -> list[OperationListener]:
    return current.run.session.events.listeners_for(kind, [tuple(x.shape) for x in tensors])


def _tell(
    listeners: list[OperationListener],
    kind: Kind,
    tensors: list[torch.Tensor],
    result: object,
    options: dict[str, object],
) -> None:
    operation = Operation(kind, [TensorOperand(tensor) for tensor in tensors], options)
    for listener in listeners:
        if (pending := listener(operation)) is not None:
            attach(pending, result)


def attach(pending: Pending, result: object) -> None:
    for tensor in tensors_in(result):
        if isinstance(tensor, AbstractTensor) or (
            is_plain(tensor) and tensor.layout is torch.strided
        ):
            ensure_block(tensor).pending = pending
