"""Telling the analyses when known whole numbers get a dtype that is too narrow for them."""

from __future__ import annotations

import torch

from shapespec.run.kernel.learning import Narrowed
from shapespec.run.torch.engine.emitting import attach
from shapespec.run.torch.engine.layouts import dtype_text
from shapespec.run.torch.engine.operators import Args, Operator
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import is_dense, is_known, values_of
from shapespec.run.torch.private import aten

# A product casts its integer operand to the dtype of the other.
NARROWING = frozenset({aten._to_copy, aten.copy, aten.arange, aten.mul})
_EXACT_UP_TO = {torch.bfloat16: 1 << 8, torch.float16: 1 << 11, torch.float32: 1 << 24}
_EXACT_UP_TO |= {torch.uint8: 1 << 8, torch.int8: 1 << 8, torch.int16: 1 << 16}
_SOURCES = torch.int64, torch.int32, torch.float32, torch.float64
_MIN_SIZE, _MAX_SIZE, _SAMPLED = 16, 1 << 23, 64


def emit_narrowing(
    operator: Operator, tensors: list[torch.Tensor], args: Args, result: object
) -> None:
    if not isinstance(result, torch.Tensor) or (limit := _EXACT_UP_TO.get(result.dtype)) is None:
        return
    if operator.base is aten.arange:
        is_whole = result.numel() > limit and all(type(x) is int for x in args)
        source = torch.arange(*args) if is_whole else None
    else:
        is_product = operator.base is aten.mul
        given = (x for x in tensors if not (is_product and x.is_floating_point()))
        source = next((x for x in given if x.dtype in _SOURCES and x.dtype != result.dtype), None)
    if source is None or not _MIN_SIZE <= source.numel() <= _MAX_SIZE or source.is_meta:
        return
    if not is_dense(source) or not is_known(source):
        return
    values = values_of(source).detach()
    if values.is_floating_point() and values.flatten()[-_SAMPLED:].frac().any():
        return
    current.run.host_checks += 1
    if values.abs().max() > limit and not (values.is_floating_point() and values.frac().any()):
        after = values.to(result.dtype).double().numpy()
        event = Narrowed(values.clone().numpy(), after, dtype_text(result.dtype))
        if pending := current.run.session.events.emit(event):
            attach(pending, result)
