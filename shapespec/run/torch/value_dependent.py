"""Operators whose shape or Python result depends on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec import integrations
from shapespec.run.standins import cannot_know
from shapespec.run.torch import private, reads
from shapespec.run.torch.blocks import Block
from shapespec.run.torch.layouts import CPU, contiguous, is_integral, layout, layout_like
from shapespec.run.torch.operators import Args, Kwargs, Operator, declare, rule
from shapespec.run.torch.placement import device_error, device_for
from shapespec.run.torch.planning import unsupported
from shapespec.run.torch.private import aten
from shapespec.run.torch.runtime import current
from shapespec.run.torch.strictness import broadcast, dtype_error, shape_error
from shapespec.run.torch.tensor import (
    AbstractStorage,
    AbstractTensor,
    bounds_of,
    holding,
    is_known,
    map_tensors,
    state_of,
    tensors_in,
    unknown,
    values_of,
    wrap,
)

Planned = Callable[..., Any]

_MASK_DTYPES = (torch.bool, torch.uint8)
_MASK_HELP = "keep the shape fixed, as torch.where(mask, x, 0) or a loss's ignore_index does"

# Their shapes follow from their arguments' shapes or plain numbers.
declare(aten._ctc_loss, aten.linalg_lstsq, shape_is_static=True)
declare(aten._linalg_check_errors, run=lambda *_: None)


def run_dynamic(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """`nonzero`, `unique` and their like: exact on known values, inconclusive otherwise."""
    tensors = list(tensors_in([args, kwargs]))
    if operator.rules.shape_is_static or kwargs.get("output_size") is not None:
        return planned(operator, args, kwargs)
    device = _device(operator, args, kwargs)
    exact = all(map(is_known, tensors))
    if not exact:
        _require_metrics_only(f"the shape of {operator.name}'s result depends on unknown values")
    real = operator.op(*map_tensors(_some_values, args), **map_tensors(_some_values, kwargs))
    if operator.written:
        return _assign_out(kwargs["out"], real)
    if not exact:
        return map_tensors(lambda x: unknown(layout_like(x, device)), real)
    return real if device == CPU else map_tensors(lambda x: holding(x, device), real)


def _assign_out(out: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if isinstance(out, AbstractTensor):
        _point_at(out, holding(real, out.device))
    return out


def _device(operator: Operator, args: Args, kwargs: Kwargs) -> torch.device:
    layouts = map_tensors(lambda x: state_of(x)[0], operator.bind(args, kwargs))
    return device_for(operator, layouts, strict=True)


def _require_metrics_only(message: str) -> None:
    """Inside a metrics library, a stand-in may decide a shape: it ends as a logged number."""
    library = integrations.first_answer("computing_metrics")
    if library is None or not current.run.reads_values:
        cannot_know(message, _MASK_HELP)
    current.run.session.assume(f"{library} computed its metrics from stand-ins")


def _some_values(tensor: torch.Tensor) -> torch.Tensor:
    if is_known(tensor):
        return values_of(tensor)
    bounds = bounds_of(tensor)
    value = 1 if tensor.dtype == torch.bool or not is_integral(tensor.dtype) else 0
    if bounds is not None and tensor.dtype != torch.bool:
        value = bounds.low
    return torch.full(tensor.shape, value, dtype=tensor.dtype)


@rule("run", aten.index, aten.index_put, aten._index_put_impl)
def _subscript(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Replace each boolean mask by the positions that it selects."""
    source, indices = args[:2]
    if not any(index is not None and index.dtype in _MASK_DTYPES for index in indices):
        return planned(operator, args, kwargs)
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASK_DTYPES:
            positions.append(index)
            continue
        covered = source.shape[len(positions) : len(positions) + index.dim()]
        if covered != index.shape:
            raise shape_error(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(source.shape)} at index {len(positions)}",
                cls=IndexError,
            )
        if not is_known(index) and _count_is_irrelevant(operator, args, len(positions), index):
            positions += [unknown(contiguous((1,), torch.int64, index.device))] * index.dim()
            continue
        if not is_known(index):
            _require_metrics_only("the shape of x[mask] depends on a mask whose values are unknown")
        columns = _some_values(index).nonzero().unbind(1)
        if is_known(index):
            positions += [holding(column, index.device) for column in columns]
        else:
            positions += [unknown(layout_like(column, index.device)) for column in columns]
    return planned(operator, (source, positions, *args[2:]), kwargs)


def _count_is_irrelevant(operator: Operator, args: Args, axis: int, mask: torch.Tensor) -> bool:
    """Whether this is an assignment that broadcasts over however many elements are selected."""
    if operator.base is aten.index:
        return False
    source, indices, values = args[:3]
    others = [index for index in indices if index is not None and index is not mask]
    trailing = source.dim() - axis - mask.dim()
    spans = values.dim() > trailing and values.shape[-trailing - 1] != 1
    return not spans and all(index.numel() == 1 for index in others)


@rule("run", aten.masked_select)
def _masked_select(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source, mask = args
    if mask.dtype != torch.bool:
        raise dtype_error("masked_select: expected BoolTensor for mask")
    shape = broadcast(tuple(source.shape), tuple(mask.shape))
    if is_known(source) or not is_known(mask) or kwargs:
        return run_dynamic(planned, operator, args, kwargs)
    count = int(values_of(mask).expand(shape).sum())
    return unknown(contiguous((count,), source.dtype, _device(operator, args, kwargs)))


@rule("run", aten.bincount)
def _bincount(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    arguments = operator.bind(args, kwargs)
    source, weights, length = arguments["self"], arguments["weights"], arguments["minlength"]
    bounds = bounds_of(source)
    if is_known(source) and (weights is None or is_known(weights)):
        return run_dynamic(planned, operator, args, kwargs)
    if bounds is None or source.dim() != 1 or not (bounds.high < length or is_known(source)):
        return run_dynamic(planned, operator, args, kwargs)
    dtype = torch.int64 if weights is None else torch.float64
    if weights is not None and weights.dtype == torch.float32:
        dtype = torch.float32
    return unknown(contiguous((max(length, bounds.high + 1),), dtype, source.device))


@rule("run", aten._pack_padded_sequence)
def _pack_sequence(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source, lengths, batch_first = args
    if lengths.device != CPU:
        raise device_error(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got {lengths.dim()}D {lengths.device} Long tensor",
            "pass lengths.cpu()",
        )
    if not is_known(lengths):
        cannot_know("the shape of a packed sequence depends on lengths that are unknown")
    if is_known(source) and not source.requires_grad:
        data, batch_sizes = operator.op(values_of(source), values_of(lengths), batch_first)
        return data if source.device == CPU else holding(data, source.device), batch_sizes
    data, batch_sizes = operator.op(torch.zeros(source.shape[:2]), values_of(lengths), batch_first)
    return unknown(
        contiguous((len(data), *source.shape[2:]), source.dtype, source.device)
    ), batch_sizes


@rule("run", aten.equal, aten.allclose)
def _compare_all(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    first, second = args[:2]
    _device(operator, args, kwargs)
    if is_known(first) and is_known(second):
        return bool(operator.op(*map_tensors(values_of, args), **kwargs))
    if operator.base is aten.allclose:
        broadcast(tuple(first.shape), tuple(second.shape))
    elif first.shape != second.shape:
        return False
    return state_of(first) == state_of(second) or reads.guess_truth(f"torch.{operator.name}")


@rule("run", aten._local_scalar_dense)
def _scalar(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    return reads.read_from_cpp(args[0])


@rule("run", aten._amp_foreach_non_finite_check_and_unscale)
def _assume_finite(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> None:
    """GradScaler looks for overflow; leaving `found_inf` at zero lets the step go ahead."""
    current.run.session.assume("gradients were taken to be finite")


@rule("run", aten._ctc_loss_backward, aten.multilabel_margin_loss_backward)
def _loss_gradient(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """For the losses whose backward has no meta kernel."""
    scores = args[1]
    return unknown(contiguous(tuple(scores.shape), scores.dtype, scores.device))


@rule("run", aten.set)
def _set(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    if not isinstance(tensor, AbstractTensor):
        unsupported("set_() can't point a real tensor at abstract memory")
    source = rest[0] if rest else torch.empty(0, dtype=tensor.dtype)
    if isinstance(source, AbstractStorage):
        block: Block = source.block
        size = block.nbytes // tensor.element_size()
        geometry: Any = (*rest[1:], [])[:3] if rest[1:] else (0, [size], [1])
        offset, shape, strides = geometry
        strides = strides or contiguous(tuple(shape), tensor.dtype, CPU).strides
        source = wrap(
            layout(tuple(shape), tuple(strides), tensor.dtype, source.label), block, offset
        )
    elif not isinstance(source, AbstractTensor):
        real = operator.op(torch.empty(0, dtype=tensor.dtype), *rest, **kwargs)
        source = holding(real, tensor.device)
    _point_at(tensor, source)
    return tensor


def _point_at(tensor: AbstractTensor, source: AbstractTensor) -> None:
    geometry, block, offset = tensor.abstract_state = source.abstract_state
    private.set_geometry(tensor, geometry.shape, geometry.strides, offset, block.nbytes)
