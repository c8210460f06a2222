"""Indices outside their axis, which a GPU reports only as "device-side assert triggered"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.session import Diagnosis, diagnosed
from shapespec.run.torch.blocks import Bounds, Evidence
from shapespec.run.torch.runtime import current
from shapespec.run.torch.tensor import bounds_of, is_known, values_of

Arguments = dict[str, Any]


def check_range(
    bounds: Bounds | None,
    allowed: range,
    wording: str,
    help: Callable[[int], str] | None = None,
    cls: type[Exception] = IndexError,
) -> None:
    """`wording` has a `{}` for the offending value."""
    if bounds is None:
        return
    all_outside = bounds.low >= allowed.stop or bounds.high < allowed.start
    certain = bounds.evidence == Evidence.PRESENT or all_outside
    for value in (bounds.high, bounds.low) if certain else bounds.witnesses:
        if value not in allowed:
            message = wording.format(value)
            raise diagnosed(
                cls(message), Diagnosis("index-range", message, help=help and help(value))
            )
    for value in (bounds.high, bounds.low) if bounds.evidence == Evidence.IN_SOURCE else ():
        if value not in allowed:
            note = "that value is in the large tensor that these indices were taken from"
            advice = help and help(value)
            current.run.session.add(
                "warning", "index-range", wording.format(value), notes=(note,), help=advice
            )


def _check_probabilities(arguments: Arguments) -> None:
    target = arguments["target"]
    if target.numel() and is_known(target):
        low, high = map(float, values_of(target).aminmax())
        if low < 0 or high > 1:
            message = f"all elements of target should be between 0 and 1, got {low:g}..{high:g}"
            help = "scale the targets, as by dividing a mask by 255"
            raise diagnosed(RuntimeError(message), Diagnosis("index-range", message, help=help))


def _check_embedding(arguments: Arguments) -> None:
    rows = arguments["weight"].shape[0]

    def help(value: int) -> str:
        if value < 0:
            return "ids can't be negative; padding such as -100 belongs in the labels only"
        return f"grow the embedding to at least {value + 1} rows, or keep the ids below {rows}"

    wording = f"token id {{}} is outside an embedding of {rows} rows"
    check_range(bounds_of(arguments["indices"]), range(rows), wording, help)


def _check_classes(arguments: Arguments) -> None:
    scores, target = arguments["self"], arguments["target"]
    classes = scores.shape[min(1, scores.dim() - 1)] if scores.dim() else 1
    ignored = arguments.get("ignore_index")
    bounds = bounds_of(target)
    if bounds is not None and ignored in bounds[:2]:
        if is_known(target):
            values = values_of(target)
            bounds = bounds_of(values[values != ignored])
        else:
            other = bounds.low if bounds.high == ignored else bounds.high
            sure = other != ignored and bounds.evidence > Evidence.POSSIBLE
            # With 0 at the other end, the range is never wholly outside.
            bounds = Bounds(min(other, 0), max(other, 0), bounds.evidence) if sure else None

    def help(value: int) -> str:
        if value < 0:
            return f"if {value} marks padding, pass ignore_index={value}"
        return f"labels count from 0; fix them, or give the model {value + 1} outputs"

    check_range(
        bounds, range(classes), f"target {{}} is outside the loss's {classes} classes", help
    )


def _check_axis(index: torch.Tensor, axis: int, size: int, *, wraps: bool, cls: Any) -> None:
    wording = f"index {{}} is out of bounds for dimension {axis} with size {size}"
    check_range(bounds_of(index), range(-size if wraps else 0, size), wording, cls=cls)


def _along_dim(*, wraps: bool = False, cls: Any = RuntimeError) -> Callable[[Arguments], None]:
    def check(arguments: Arguments) -> None:
        source, axis = arguments["self"], arguments["dim"]
        size = source.shape[axis] if source.dim() else 1
        _check_axis(arguments["index"], axis, size, wraps=wraps, cls=cls)

    return check


def _check_subscript(arguments: Arguments) -> None:
    pairs = zip(arguments["indices"], arguments["self"].shape, strict=False)
    for axis, (index, size) in enumerate(pairs):
        if index is not None and index.dtype not in (torch.bool, torch.uint8):
            _check_axis(index, axis, size, wraps=True, cls=IndexError)


def _check_flat(arguments: Arguments) -> None:
    _check_axis(arguments["index"], 0, arguments["self"].numel(), wraps=True, cls=IndexError)


INDEX_CHECKS: dict[str, Callable[[Arguments], None]] = {
    **dict.fromkeys(
        ("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _check_embedding
    ),
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _check_classes
    ),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim()),
    **dict.fromkeys(("index_select", "index_add", "index_copy"), _along_dim(cls=IndexError)),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _check_subscript),
    **dict.fromkeys(("take", "put"), _check_flat),
    "binary_cross_entropy": _check_probabilities,
    "index_fill": _along_dim(wraps=True, cls=IndexError),
}
