"""Functions that C++ builds from other operators, where it would pick the wrong ones for us."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shapespec.backends.standins import cannot_know
from shapespec.backends.torch import private
from shapespec.backends.torch.blocks import Bounds
from shapespec.backends.torch.calls import call
from shapespec.backends.torch.indexing import check_range
from shapespec.backends.torch.reads import Handler
from shapespec.backends.torch.strictness import dtype_error
from shapespec.backends.torch.tensor import (
    AbstractTensor,
    block_of,
    bounds_of,
    is_known,
    values_of,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _dropout(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """CUDA keeps a mask of one byte an element, where the CPU keeps floats."""
    if len(args) == 3 and isinstance(args[0], AbstractTensor) and args[0].is_cuda:
        source, probability, training = args
        if training and 0 < probability < 1 and source.numel():
            return call(torch.native_dropout, args, {})[0]
    return call(func, args, kwargs)


def _one_hot(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Under a dispatch mode, C++ skips its checks of the values."""
    arguments = dict(zip(("input", "num_classes"), args, strict=False)) | kwargs
    ids, classes = arguments["input"], arguments.get("num_classes", -1)
    if not isinstance(classes, int) or ids.is_meta:
        return call(func, args, kwargs)
    if ids.dtype != torch.int64:
        raise dtype_error("one_hot is only applicable to index tensor of type LongTensor.")
    if classes == -1 and not is_known(ids):
        cannot_know("one_hot takes its width from unknown values", "pass num_classes")
    bounds = bounds_of(ids)
    width = bounds.high + 1 if classes == -1 and bounds is not None else classes
    wording = f"class {{}} is outside one_hot's {width} classes"
    check_range(bounds, range(width), wording, cls=RuntimeError)
    return call(func, args, kwargs)


def _is_finite(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = call(func, args, kwargs)
    if (block := block_of(result)) is not None and not block.known:
        block.bounds = Bounds(0, 1, likely=True)
    return result


def _with_numbers(*names: str, first: int) -> Handler:
    """C++ reads these arguments straight from memory, so it must be given real ones."""

    def real(value: Any, name: str) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not is_known(value):
            cannot_know(f"the result depends on `{name}`, whose values are unknown")
        with private.plain_torch():
            return values_of(value)

    def handle(func: Any, args: Args, kwargs: Kwargs) -> Any:
        given = list(args)
        for position, name in enumerate(names, first):
            if position < len(given):
                given[position] = real(given[position], name)
        named = {name: real(x, name) if name in names else x for name, x in kwargs.items()}
        return call(func, tuple(given), named)

    return handle


def _ctc_loss(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """With lengths as lists C++ takes the overload that has a meta kernel."""

    def as_list(lengths: Any, longest: int) -> list[int]:
        if not isinstance(lengths, torch.Tensor):
            return list(lengths)
        if lengths.is_floating_point():
            raise dtype_error("input_lengths and target_lengths must be integral")
        with private.plain_torch():
            if is_known(lengths):
                return values_of(lengths).flatten().tolist()
        return [longest] * lengths.numel()  # the loss has the same shape for any lengths

    if len(args) < 4:
        return call(func, args, kwargs)
    scores, targets = args[:2]
    lengths = as_list(args[2], len(scores)), as_list(args[3], int(targets.numel() > 0))
    if max(lengths[0], default=0) > len(scores):
        raise RuntimeError(
            f"Expected input_lengths to have value at most {len(scores)}, but got value "
            f"{max(lengths[0])}: a length exceeds the size of the time axis"
        )
    return call(func, (scores, targets, *lengths, *args[4:]), kwargs)


_split_at = _with_numbers("tensor_indices_or_sections", first=1)

COMPOSITES: dict[Any, Handler] = {
    torch.dropout: _dropout,
    F.one_hot: _one_hot,
    torch.isfinite: _is_finite,
    torch.Tensor.isfinite: _is_finite,
    torch.tensor_split: _split_at,
    torch.Tensor.tensor_split: _split_at,
    torch.ctc_loss: _ctc_loss,
    private.pad_packed_sequence: _with_numbers("batch_sizes", first=1),
}
