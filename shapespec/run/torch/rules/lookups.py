"""Which arguments of an operator are indices, and into what. `analyses.indices` judges them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Literal

import torch

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Bounds, Evidence, Lookup
from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.engine.operators import Kwargs, declare, rule
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import bounds_of, is_known, values_of
from shapespec.run.torch.private import aten
from shapespec.run.torch.values.drawing import reachable

_MAX_SEARCHES = 4


def emit_lookup(
    into: Literal["embedding", "classes", "one_hot", "axis"],
    indices: torch.Tensor | Bounds | None,
    allowed: range,
    error: type[Exception] = IndexError,
    axis: int = 0,
) -> None:
    if isinstance(indices, torch.Tensor):
        indices = _range_of(indices, allowed)
    if indices is not None:
        current.run.session.events.emit(Lookup(into, indices, allowed, error, axis))


class _Searches(Counter[Location]):
    """How often a line's indices were drawn to see whether they leave their range."""


def _range_of(indices: torch.Tensor, allowed: range, ignored: int | None = None) -> Bounds | None:
    """Bounds that only might be reached are put to the test."""
    bounds, run = bounds_of(indices), current.run
    if bounds is None or bounds.evidence > Evidence.POSSIBLE or not run.reads_values:
        return bounds
    if all(end in allowed or end == ignored for end in bounds[:2]):
        return bounds
    searches, where = run.extension(_Searches), user_location()
    searches[where] += 1
    return (searches[where] <= _MAX_SEARCHES and reachable(indices, allowed, ignored)) or bounds


@rule("lookups", aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only)
def _rows(arguments: Kwargs) -> None:
    emit_lookup("embedding", arguments["indices"], range(arguments["weight"].shape[0]))


@rule("lookups", aten.nll_loss_forward, aten.nll_loss2d_forward, aten.multi_margin_loss)
def _classes(arguments: Kwargs) -> None:
    scores, target = arguments["self"], arguments["target"]
    classes = scores.shape[min(1, scores.dim() - 1)] if scores.dim() else 1
    ignored = arguments.get("ignore_index")
    bounds = _range_of(target, range(classes), ignored)
    if bounds is not None and ignored in bounds[:2]:
        if is_known(target):
            values = values_of(target)
            bounds = bounds_of(values[values != ignored])
        else:
            other = bounds.low if bounds.high == ignored else bounds.high
            sure = other != ignored and bounds.evidence > Evidence.POSSIBLE
            # With 0 at the other end, the range is never wholly outside.
            bounds = Bounds(min(other, 0), max(other, 0), bounds.evidence) if sure else None
    emit_lookup("classes", bounds, range(classes))


def _along_dim(error: type[Exception], *, wraps: bool = False) -> Callable[[Kwargs], None]:
    def emit(arguments: Kwargs) -> None:
        source, axis = arguments["self"], arguments["dim"]
        size = source.shape[axis] if source.dim() else 1
        allowed = range(-size if wraps else 0, size)
        emit_lookup("axis", arguments["index"], allowed, error, axis)

    return emit


declare(aten.gather, aten.scatter, lookups=_along_dim(RuntimeError))
declare(aten.scatter_add, aten.scatter_reduce, lookups=_along_dim(RuntimeError))
declare(aten.index_select, aten.index_add, aten.index_copy, lookups=_along_dim(IndexError))
declare(aten.index_fill, lookups=_along_dim(IndexError, wraps=True))


@rule("lookups", aten.index, aten.index_put, aten._index_put_impl)
def _subscript(arguments: Kwargs) -> None:
    pairs = zip(arguments["indices"], arguments["self"].shape, strict=False)
    for axis, (index, size) in enumerate(pairs):
        if index is not None and index.dtype not in (torch.bool, torch.uint8):
            emit_lookup("axis", index, range(-size, size), axis=axis)


@rule("lookups", aten.take, aten.put)
def _flat(arguments: Kwargs) -> None:
    size = arguments["self"].numel()
    emit_lookup("axis", arguments["index"], range(-size, size))


@rule("lookups", aten.binary_cross_entropy)
def _check_probabilities(arguments: Kwargs) -> None:
    """No index, but the same kind of device-side assert."""
    target = arguments["target"]
    if target.numel() and is_known(target):
        low, high = map(float, values_of(target).aminmax())
        if low < 0 or high > 1:
            message = f"all elements of target should be between 0 and 1, got {low:g}..{high:g}"
            help = "scale the targets, as by dividing a mask by 255"
            raise diagnosed(RuntimeError(message), Diagnosis("index-range", message, help=help))
