"""Operators whose shape or Python result depends on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.kernel.events import Bounds
from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.layouts import CPU, contiguous, is_integral, layout
from shapespec.run.torch.engine.messages import asks_for_values
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, declare, describe, rule
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import GradientWrite, current, thread
from shapespec.run.torch.engine.tensor import (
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
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.placement import device_error, device_for
from shapespec.run.torch.rules.strictness import broadcast, dtype_error, shape_error
from shapespec.run.torch.values import recording
from shapespec.run.torch.values.drawing import are_taken_as_close, as_drawn, cannot_know, draw

Planned = Callable[..., Any]

_MAX_COMPARED = 1 << 20
_MASK_DTYPES = (torch.bool, torch.uint8)

# Their shapes follow from their arguments' shapes or plain numbers.
declare(aten._ctc_loss, aten.linalg_lstsq, shape_is_static=True)
declare(aten._linalg_check_errors, run=lambda *_: None)


def run_dynamic(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """`nonzero`, `unique` and their like run for real, on exact or drawn values."""
    if operator.rules.shape_is_static or kwargs.get("output_size") is not None:
        return planned(operator, args, kwargs)
    device, out = _device(operator, args, kwargs), kwargs.get("out")
    is_exact = all(is_known(x) for x in tensors_in([args, kwargs]) if x is not out)

    def real(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is out and not is_known(tensor):
            return factories.empty(0, dtype=tensor.dtype)
        return draw(tensor, f"the size of {operator.name}'s result", is_size=True)

    result = operator.op(*map_tensors(real, args), **map_tensors(real, kwargs))
    if operator.written:
        return _assign_out(kwargs["out"], result)
    if not is_exact:
        return map_tensors(lambda x: as_drawn(x, device), result)
    return result if device == CPU else map_tensors(lambda x: holding(x, device), result)


def run_custom(
    planned: Planned, operator: Operator, args: Args, kwargs: Kwargs, target: torch.device | None
) -> object:
    """Another library's operator may only tell that its size follows values when it is asked."""
    try:
        return planned(operator, args, kwargs, target)
    except RuntimeError as error:
        if not asks_for_values(error) or operator.written:
            raise
    if not private.has_cpu_kernel(operator.op):
        unsupported(f"the size of {operator}'s result follows values, and it has no CPU kernel")
    return run_dynamic(planned, operator, args, kwargs)


def _assign_out(out: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if isinstance(out, AbstractTensor):
        _point_at(out, holding(real, out.device))
    return out


def _device(operator: Operator, args: Args, kwargs: Kwargs) -> torch.device:
    layouts = map_tensors(lambda x: state_of(x)[0], operator.bind(args, kwargs))
    return device_for(operator, layouts, strict=True)


@rule("run", aten.index, aten.index_put, aten._index_put_impl)
def _subscript(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """Replace each boolean mask by the positions that it selects."""
    source, indices = args[:2]
    if not any(index is not None and index.dtype in _MASK_DTYPES for index in indices):
        return planned(operator, args, kwargs)
    positions: list[torch.Tensor | None] = []
    for number, index in enumerate(indices):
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
            return _assign_where(planned, operator, args, number)
        columns = draw(index, "the size of x[mask]", is_size=True).nonzero().unbind(1)
        place = holding if is_known(index) else as_drawn
        positions += [place(column, index.device) for column in columns]
    return planned(operator, (source, positions, *args[2:]), kwargs)


def _assign_where(planned: Planned, operator: Operator, args: Args, number: int) -> object:
    """Checked as an assignment to one element, and recorded as what it is, with nothing drawn."""
    source, indices = args[:2]
    mask = indices[number]
    one = unknown(contiguous((1,), torch.int64, mask.device))
    call = recording.note_call(operator, args, {}, (0,) * bool(operator.written))
    checked = [*indices[:number], *[one] * mask.dim(), *indices[number + 1 :]]
    result = planned(operator, (source, checked, *args[2:]), {})
    if call is not None and current.run.reads_values:
        recording.note_results(call, [source], result)
    return result


def _count_is_irrelevant(operator: Operator, args: Args, axis: int, mask: torch.Tensor) -> bool:
    """Whether this is an assignment that broadcasts over however many elements are selected."""
    if operator.base is aten.index:
        return False
    source, indices, values = args[:3]
    others = [index for index in indices if index is not None and index is not mask]
    trailing = source.dim() - axis - mask.dim()
    spans = values.dim() > trailing and values.shape[-trailing - 1] != 1
    return not spans and all(
        index.numel() == 1 and index.dtype not in _MASK_DTYPES for index in others
    )


@rule("run", aten.masked_select)
def _masked_select(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    source, mask = args
    if mask.dtype != torch.bool:
        raise dtype_error("masked_select: expected BoolTensor for mask")
    shape = broadcast(tuple(source.shape), tuple(mask.shape))
    if (is_known(source) and is_known(mask)) or kwargs or not shape:
        return run_dynamic(planned, operator, args, kwargs)
    _device(operator, args, kwargs)
    whole, where = (planned(describe(aten.expand.default), (x, shape), {}) for x in args)
    return _subscript(planned, describe(aten.index.Tensor), (whole, [where]), {})


@rule("run", aten.masked_scatter)
def _masked_scatter(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    result = planned(operator, args, kwargs)
    mask, given = args[1], args[2].numel()
    if given < result.numel() and (is_known(mask) or current.run.reads_values):
        wanted = int(draw(mask, "masked_scatter").expand(result.shape).count_nonzero())
        if given < wanted:
            raise shape_error(
                f"Number of elements of source < number of ones in mask: {given} for {wanted}"
            )
    return result


declare(aten.masked_scatter, trusts_values=True)


@rule("run", aten.bincount)
def _bincount(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """Where the range of the ids settles its length, nothing is drawn yet."""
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
    result = unknown(contiguous((max(length, bounds.high + 1),), dtype, source.device))
    result.abstract_state[1].bounds = Bounds(0, len(source)) if weights is None else None
    return _recorded(result, operator, args, kwargs)


_COUNTED = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


@rule("run", aten.histc)
def _histogram(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """CUDA counts integers too, where the CPU takes only floats."""
    source = args[0]
    if source.device.type != "cuda" or source.dtype not in _COUNTED or "out" in kwargs:
        return planned(operator, args, kwargs)
    cast = describe(aten._to_copy.default)
    counts = planned(
        operator, (planned(cast, args[:1], {"dtype": torch.float64}), *args[1:]), kwargs
    )
    return planned(cast, (counts,), {"dtype": source.dtype})


def _recorded(result: torch.Tensor, operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
    if current.run.reads_values and (call := recording.note_call(operator, args, kwargs, ())):
        recording.note_results(call, [], result)
    return result


@rule("run", aten._pack_padded_sequence)
def _pack_sequence(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    source, lengths, batch_first = args
    if lengths.device != CPU:
        raise device_error(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got {lengths.dim()}D {lengths.device} Long tensor",
            "pass lengths.cpu()",
        )
    lengths = draw(lengths, "the size of a packed sequence", is_size=True)
    if is_known(source) and not source.requires_grad:
        data, batch_sizes = operator.op(values_of(source), lengths, batch_first)
        return data if source.device == CPU else holding(data, source.device), batch_sizes
    data, batch_sizes = operator.op(factories.zeros(source.shape[:2]), lengths, batch_first)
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
    if state_of(first) == state_of(second):
        return True
    if current.run.decide is not None:
        return current.run.decide()
    if operator.base is aten.allclose and are_taken_as_close(first, second):
        return True
    if first.shape == second.shape:  # a corner of large tensors stands for them
        first, second = _corner(planned, first), _corner(planned, second)
    pair = (draw(tensor, f"torch.{operator.name}") for tensor in (first, second))
    return bool(operator.op(*pair, *args[2:], **kwargs))


def _corner(planned: Planned, tensor: torch.Tensor) -> torch.Tensor:
    for axis in range(tensor.dim()):
        if tensor.numel() > _MAX_COMPARED:
            tensor = planned(describe(aten.slice.Tensor), (tensor, axis, 0, 1), {})
    return tensor


@rule("run", aten._local_scalar_dense)
def _scalar(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """C++ reads a tensor that was passed for a number, as in `x[i]` or `torch.zeros(n)`."""
    tensor = args[0]
    if is_known(tensor) or (current.run.reads_values and tensor.dtype != torch.bool):
        return draw(tensor, "a tensor that was passed for a number").item()
    bounds = bounds_of(tensor)
    if tensor.dtype == torch.bool:  # composite operators assert their preconditions this way
        return bounds is None or bounds.likely is not False
    if thread.call is not None and is_integral(tensor.dtype) and not _only_indexes(*thread.call):
        cannot_know("a size may be taken from a tensor whose value is unknown")
    return bounds.low if bounds else 0 if is_integral(tensor.dtype) else 0.5


def _only_indexes(func: object, args: Args, kwargs: Kwargs) -> bool:
    """Whether this is `x[i]`, whose shape does not follow `i`."""
    if func not in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
        return False
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    ends = [(part.start, part.stop, part.step) for part in parts if isinstance(part, slice)]
    return all(map(is_known, tensors_in(ends)))


@rule("run", aten._amp_foreach_non_finite_check_and_unscale)
def _assume_finite(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> None:
    """GradScaler looks for overflow; leaving `found_inf` at zero lets the step go ahead."""
    if any(x.dtype == torch.bfloat16 and x.is_cuda for x in args[0]):
        raise dtype_error(
            f"\"{operator.name.rstrip('_')}_cuda\" not implemented for 'BFloat16'",
            "bfloat16 needs no loss scaling; pass enabled=False to the GradScaler",
        )
    current.run.session.assume("gradients were taken to be finite")
    current.run.session.events.emit(GradientWrite(operator, args[0]))


@rule("run", aten._ctc_loss_backward, aten.multilabel_margin_loss_backward)
def _loss_gradient(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """For the losses whose backward has no meta kernel."""
    scores = args[1]
    return unknown(contiguous(tuple(scores.shape), scores.dtype, scores.device))


@rule("run", aten.set)
def _set(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    tensor, *rest = args
    if not isinstance(tensor, AbstractTensor):
        unsupported("set_() can't point a real tensor at abstract memory")
    source = rest[0] if rest else factories.empty(0, dtype=tensor.dtype)
    if type(source) is torch.UntypedStorage and source.device.type == "cuda":
        bare = Block(source.nbytes(), None)  # it was made from a pointer, and takes no memory
        source = wrap(contiguous((), tensor.dtype, tensor.device), bare).untyped_storage()
    if isinstance(source, AbstractStorage):
        block: Block = source.block
        size = source.nbytes() // tensor.element_size()
        geometry: Any = (*rest[1:], [])[:3] if rest[1:] else (0, [size], [1])
        offset, shape, strides = geometry
        offset += source.start // tensor.element_size()
        strides = strides or contiguous(tuple(shape), tensor.dtype, CPU).strides
        source = wrap(
            layout(tuple(shape), tuple(strides), tensor.dtype, source.label), block, offset
        )
    elif not isinstance(source, AbstractTensor):
        real = operator.op(factories.empty(0, dtype=tensor.dtype), *rest, **kwargs)
        source = holding(real, tensor.device)
    _point_at(tensor, source)
    return tensor


def _point_at(tensor: AbstractTensor, source: AbstractTensor) -> None:
    geometry, block, offset = tensor.abstract_state = source.abstract_state
    private.set_geometry(tensor, geometry.shape, geometry.strides, offset, block.nbytes)
