"""Warnings for tensor code that runs and is wrong: a broadcast loss, a 0/1 mask used as a bias.

An operator only raises a suspicion, which travels with its result. The warning comes when that
result is used in the way that makes it a fault.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shapespec.report.locations import Location, user_location
from shapespec.run.torch import label_shift, private
from shapespec.run.torch.operands import describe_operands
from shapespec.run.torch.operators import Operator
from shapespec.run.torch.runtime import current, thread
from shapespec.run.torch.tensor import (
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

Watch = Callable[[Operator, list[torch.Tensor], Any], None]

_ADDS_AN_AXIS = re.compile(r"None\s*[\],]|newaxis|unsqueeze|keepdim|\.T\b|\.t\(\)|transpose")
_ADDS_NEW_AXES = re.compile(r"None\s*[\],]|newaxis")
_RESHAPES = re.compile(r"\.(view|reshape)\(")
_BROADCAST_HELP = "give both the same shape, with .squeeze(-1) or .unsqueeze(-1)"
_MASK_HELP = "pass a bool mask, or a float bias that is 0 where visible and -inf where hidden"
_MAX_MASK_SCAN = 1 << 20


class Suspicion(NamedTuple):
    code: str
    message: str
    notes: tuple[str, ...]
    help: str
    location: Location

    def report(self) -> None:
        current.run.session.add(
            "warning",
            self.code,
            self.message,
            notes=self.notes,
            help=self.help,
            location=self.location,
        )


def watch_for(operator: Operator, tensors: list[torch.Tensor]) -> Watch | None:
    """What to run after each call with these layouts. Most calls need nothing."""
    if operator.is_multi_tensor:
        return None
    if operator.family in ("sub", "rsub", "add", "mul", "div") and len(tensors) == 2:
        if _pairs_up(tensors[0].shape, tensors[1].shape):
            return _suspect_broadcast
        if operator.family == "add" and _may_be_scores_and_mask(*tensors):
            return _suspect_mask
    return label_shift.WATCHES.get(operator.family)


def follow(suspicion: Suspicion, operator: Operator, result: Any) -> None:
    if suspicion.code == "float-mask":
        confirmed = operator.family in ("_softmax", "_safe_softmax")
    else:
        confirmed = operator.family in ("mean", "sum") and result.numel() == 1
    if confirmed:
        suspicion.report()
    elif operator.is_pointwise or operator.family in ("_to_copy", "clone"):
        _mark(result, suspicion)


def check_loss_shapes(prediction: Any, target: Any) -> None:
    """For the built-in losses that broadcast."""
    if isinstance(prediction, torch.Tensor) and isinstance(target, torch.Tensor):
        with private.DisableTorchFunction():
            if _pairs_up(prediction.shape, target.shape) and not _is_deliberate(_ADDS_NEW_AXES):
                _broadcast_suspicion(prediction, target).report()


def check_attention_mask(mask: Any) -> None:
    with private.plain_torch():
        if isinstance(mask, torch.Tensor) and _is_zero_one_float(mask):
            _mask_suspicion(mask).report()


def _pairs_up(first: torch.Size, second: torch.Size) -> bool:
    """[B] and [B, 1], or [B, T] and [B, T, 1]: the same values, with one axis too many."""
    short, long = sorted((first, second), key=len)
    if (*short, 1) != tuple(long) or short.numel() < 2:
        return False
    return all(1 in pair or pair[0] == pair[1] for pair in zip(short, long[1:], strict=True))


def _is_deliberate(pattern: re.Pattern[str]) -> bool:
    file, line = user_location()
    return bool(pattern.search(linecache.getline(file or "", line or 0)))


def _suspect_broadcast(operator: Operator, tensors: list[torch.Tensor], result: Any) -> None:
    flat, column = sorted(tensors, key=torch.Tensor.dim)
    if not (flat.requires_grad or column.requires_grad) and is_known(flat) == is_known(column):
        return
    if block_of(flat) is block_of(column) or thread.in_autograd:
        return
    # An axis that was added on purpose makes pairwise distances or an outer product.
    is_difference = operator.family in ("sub", "rsub")
    base = private.base_of(column)
    reshaped = base is not None and base.dim() == flat.dim()
    if _is_deliberate(_ADDS_AN_AXIS) or (reshaped and (not is_difference or not is_known(column))):
        return
    if is_difference or not _is_deliberate(_RESHAPES):
        _mark(result, _broadcast_suspicion(*tensors))


def _broadcast_suspicion(first: torch.Tensor, second: torch.Tensor) -> Suspicion:
    shapes = [list(shape) for shape in (first.shape, second.shape)]
    both = list(torch.broadcast_shapes(first.shape, second.shape))
    message = f"{shapes[0]} against {shapes[1]} broadcasts to {both}, so the loss covers all pairs"
    notes = describe_operands([first, second])
    return Suspicion("loss-broadcast", message, notes, _BROADCAST_HELP, user_location())


def _may_be_scores_and_mask(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Attention scores have at least a batch, a query and a key axis; a mask is broadcast."""
    floats = first.is_floating_point() and second.is_floating_point()
    scores = max(first, second, key=torch.Tensor.numel)
    square = scores.dim() >= 3 and scores.shape[-1] == scores.shape[-2]
    return floats and (square or scores.dim() == 4) and min(first.dim(), second.dim()) >= 2


def _suspect_mask(operator: Operator, tensors: list[torch.Tensor], result: Any) -> None:
    known = [tensor for tensor in tensors if is_known(tensor) and not tensor.requires_grad]
    if len(known) == 1 and _is_zero_one_float(known[0]):
        _mark(result, _mask_suspicion(known[0]))


def _mask_suspicion(mask: torch.Tensor) -> Suspicion:
    message = "a float mask of 0s and 1s is added to the attention scores, so it hides nothing"
    return Suspicion("float-mask", message, describe_operands([mask]), _MASK_HELP, user_location())


def _is_zero_one_float(mask: torch.Tensor) -> bool:
    readable = isinstance(mask, AbstractTensor) or (is_plain(mask) and not mask.is_meta)
    if not (readable and mask.is_floating_point() and mask.numel() and is_known(mask)):
        return False
    geometry = layout_without_repeats(state_of(mask)[0])
    if mask.requires_grad or geometry.numel > _MAX_MASK_SCAN:
        return False
    values = values_of(mask).as_strided(geometry.shape, geometry.strides)
    low, high = values.aminmax()
    return bool(low == 0 and high == 1 and (values == values.round()).all())


def _mark(result: Any, suspicion: Suspicion) -> None:
    for tensor in tensors_in(result):
        ensure_block(tensor).mark = suspicion
