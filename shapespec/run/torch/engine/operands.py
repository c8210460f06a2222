"""Describing the tensors in a finding: their specs, their ranges and the batch they came from."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from shapespec.core.errors import ShapeSpecError
from shapespec.core.trees import format_path, leaves_with_paths
from shapespec.report.locations import user_frame
from shapespec.run.job.frames import locals_of
from shapespec.run.kernel.events import BatchOrigin, Evidence
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Origin
from shapespec.run.torch.engine.layouts import dtype_text
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    block_of,
    bounds_of,
    device_of,
    ensure_block,
    is_plain,
)

_MAX_OPERANDS = 4
_MAX_TAGGED = 256


def tag_batch(batch: object, origin: BatchOrigin) -> None:
    try:
        leaves = leaves_with_paths(batch)
    except ShapeSpecError:  # a cyclic batch only goes without names
        return
    with private.DisableTorchFunction():
        for path, leaf in leaves[:_MAX_TAGGED]:
            if isinstance(leaf, torch.Tensor) and _is_describable(leaf):
                block = ensure_block(leaf)
                field = format_path(path, "batch")
                # Fields that are views of one array can't be told apart by their storage.
                shared = block.origin is not None and block.origin.batch is origin
                block.origin = Origin("batch" if shared else field, origin, tuple(leaf.shape))


def describe_operands(tensors: Iterable[torch.Tensor]) -> tuple[str, ...]:
    frame = user_frame()
    variables = locals_of(frame).items() if frame is not None else ()
    names = {id(value): name for name, value in variables if isinstance(value, torch.Tensor)}
    with private.plain_torch():
        lines = [_describe(x, names.get(id(x))) for x in list(tensors)[:_MAX_OPERANDS]]
    return tuple(dict.fromkeys(lines))


def _is_describable(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return isinstance(tensor, AbstractTensor) or (is_plain(tensor) and dense)


def _describe(tensor: torch.Tensor, name: str | None) -> str:
    if tensor.is_nested:
        return f"{name or 'operand'}: nested {dtype_text(tensor.dtype)} on {device_of(tensor)}"
    facts = [f"{dtype_text(tensor.dtype)}{list(tensor.size())} on {device_of(tensor)}"]
    if tensor.layout is not torch.strided:
        facts.append(str(tensor.layout).removeprefix("torch."))
    block = block_of(tensor) if _is_describable(tensor) else None
    bounds = bounds_of(tensor) if _is_describable(tensor) and tensor.dtype != torch.bool else None
    if bounds is not None and bounds.evidence > Evidence.POSSIBLE:
        facts.append(f"values {bounds.low}..{bounds.high}")
    if block is not None and (origin := block.origin) is not None:
        if origin.shape == tuple(tensor.size()) and origin.field != "batch":
            name = origin.field if name is None else f"{name} ({origin.field})"
            facts.append(f"in {origin.batch}")
        else:
            facts.append(f"from {origin.field} in {origin.batch}")
    is_weight = isinstance(tensor, torch.nn.Parameter)
    return f"{name or ('parameter' if is_weight else 'operand')}: {', '.join(facts)}"
