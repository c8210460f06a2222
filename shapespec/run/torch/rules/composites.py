"""Functions that C++ builds from other operators, where it would pick the wrong ones for us."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from shapespec.run.kernel.events import Bounds
from shapespec.run.kernel.learning import IdleDropout
from shapespec.run.torch import private
from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.layouts import contiguous
from shapespec.run.torch.engine.operators import Args, Kwargs
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    block_of,
    ensure_block,
    is_known,
    unknown,
    values_of,
)
from shapespec.run.torch.engine.work import emit_fused
from shapespec.run.torch.rules.lookups import emit_lookup
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.rules.strictness import dtype_error
from shapespec.run.torch.values.drawing import draw
from shapespec.run.torch.values.reads import Handler

_MAX_UNFUSED = 1 << 16  # smaller ones keep their operators, from which values can be drawn
_HALF = torch.float16, torch.complex32


def _dropout(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """CUDA keeps a mask of one byte an element, where the CPU keeps floats."""
    if len(args) == 3 and isinstance(args[0], AbstractTensor) and 0 < args[1] < 1:
        source, _, training = args
        if training and source.is_cuda and source.numel():
            return call(torch.native_dropout, args, {})[0]
        if not training and torch.is_grad_enabled():
            current.run.session.events.emit(IdleDropout())
    return call(func, args, kwargs)


def _one_hot(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """Under a dispatch mode, C++ skips its checks of the values."""
    arguments = dict(zip(("input", "num_classes"), args, strict=False)) | kwargs
    ids, classes = arguments["input"], arguments.get("num_classes", -1)
    if not isinstance(classes, int) or ids.is_meta:
        return call(func, args, kwargs)
    if ids.dtype != torch.int64:
        raise dtype_error("one_hot is only applicable to index tensor of type LongTensor.")
    if classes == -1 and ids.numel():
        with private.plain_torch():
            classes = int(draw(ids, "one_hot's width", is_size=True).max()) + 1
    emit_lookup("one_hot", ids, range(classes), RuntimeError)
    return call(func, (ids, classes), {})


def _likely_true(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    result = call(func, args, kwargs)
    if (block := block_of(result)) is not None and not block.known:
        block.bounds = Bounds(0, 1, likely=True)
        if block.node is not None:
            block.node.bounds = block.bounds
    return result


def _split_at(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """C++ reads a tensor of positions straight from memory, so it must be given a real one."""
    if len(args) > 1 and isinstance(args[1], torch.Tensor):
        if args[1].is_cuda:
            raise device_error(
                "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on "
                f"{args[1].device}",
                "move the positions with .cpu()",
            )
        args = args[0], draw(args[1], "tensor_split", is_size=True), *args[2:]
    return call(func, args, kwargs)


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

    if len(args) != 7:
        return call(func, args, kwargs)
    scores, targets = args[:2]
    lengths = as_list(args[2], len(scores)), as_list(args[3], int(targets.numel() > 0))
    if max(lengths[0], default=0) > len(scores):
        raise RuntimeError(
            f"Expected input_lengths to have value at most {len(scores)}, but got value "
            f"{max(lengths[0])}: a length exceeds the size of the time axis"
        )
    blank, reduction, zero_infinity = args[4:]
    # C++ would write the lengths into a tensor of its own for the mean.
    losses = call(func, (scores, targets, *lengths, blank, 0, zero_infinity), kwargs)
    return (losses, losses.mean(), losses.sum())[reduction]


def _pad_packed(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """C++ would make the lengths "on the data's device" and then write to their memory."""
    data, batch_sizes, batch_first, padding, total_length = args
    if not isinstance(data, AbstractTensor):
        return call(func, args, kwargs)
    present = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    shape = max(len(present), total_length), present.shape[1], *data.shape[1:]
    padded = call(torch.Tensor.new_full, (data, shape, padding), {})
    padded[: len(present)][present] = data
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, weight: torch.Tensor | None, axes: int) -> Any:
        current.run.session.budget.count_ops()
        scales = unknown(contiguous(tuple(source.shape[:-axes]), torch.float32, source.device))
        ctx.save_for_backward(source, weight, scales)
        geometry = contiguous(tuple(source.shape), source.dtype, source.device)
        emit_fused([geometry, geometry])
        result = unknown(geometry)
        ensure_block(result).origin = ensure_block(source).origin
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        source, weight, _ = ctx.saved_tensors
        of_weight = gradient.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        return gradient * source, of_weight, None


def _rms_norm(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """CUDA has one kernel, where the CPU keeps several float32 copies of a large input."""
    given = dict(zip(("input", "normalized_shape", "weight"), args, strict=False)) | kwargs
    source, shape, weight = given["input"], given["normalized_shape"], given.get("weight")
    is_large = isinstance(source, AbstractTensor) and source.numel() > _MAX_UNFUSED
    if (
        is_large
        and source.is_cuda
        and source.is_floating_point()
        and isinstance(shape, list | tuple)
    ):
        like = source.dtype, source.device, tuple(shape)
        fits = weight is None or (
            isinstance(weight, AbstractTensor)
            and (weight.dtype, weight.device, weight.shape) == like
        )
        is_plain = not torch.is_autocast_enabled("cuda") and not private.has_transforms()
        if fits and is_plain and source.shape[-len(shape) :] == tuple(shape):
            return _FusedRmsNorm.apply(source, weight, len(shape))  # type: ignore[no-untyped-call]
    return call(func, args, kwargs)


def _widen_bfloat16(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """From torch 2.14 on, CUDA's Fourier transforms take bfloat16, and answer as for float32."""

    def widen(value: object) -> object:
        if isinstance(value, AbstractTensor) and value.is_cuda and value.dtype is torch.bfloat16:
            return call(private.TensorBase.to, (value, torch.float32), {})
        return value

    if torch.__version__ >= "2.14":
        args, kwargs = tuple(map(widen, args)), {name: widen(v) for name, v in kwargs.items()}
    return call(func, args, kwargs)


def _fourier(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """cuFFT takes half precision, which C++ refuses for what it takes to be the CPU."""
    source = args[0] if args else None
    if not isinstance(source, AbstractTensor) or not source.is_cuda or source.dtype not in _HALF:
        return _widen_bfloat16(func, args, kwargs)
    wide = torch.complex64 if source.is_complex() else torch.float32
    result = call(func, (call(private.TensorBase.to, (source, wide), {}), *args[1:]), kwargs)
    name, given = func.__name__, dict(zip(("n", "dim"), args[1:], strict=False)) | kwargs
    axes = given.get("dim", {"2": (-2, -1), "n": range(source.dim())}.get(name[-1], -1))
    is_halved = result.is_complex() and not source.is_complex() and result.shape != source.shape
    if axes is not None and given.get("n") is given.get("s") is None:
        signal = source if is_halved else result
        sizes = [signal.shape[axis] for axis in ([axes] if isinstance(axes, int) else axes)]
        if any(size & (size - 1) for size in sizes):
            raise dtype_error(
                "cuFFT only supports dimensions whose sizes are powers of two when computing in "
                f"half precision, but got a signal size of {sizes}",
                "cast the input with .float()",
            )
    return call(private.TensorBase.to, (result, _HALF[result.is_complex()]), {})


_TRANSFORMS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
COMPOSITES: dict[Any, Handler] = {
    torch.dropout: _dropout,
    torch.rms_norm: _rms_norm,
    **{
        getattr(torch.fft, name + axes): _fourier for name in _TRANSFORMS for axes in ("", "2", "n")
    },
    **dict.fromkeys((torch.stft, torch.Tensor.stft), _widen_bfloat16),
    F.one_hot: _one_hot,
    **dict.fromkeys((torch.isfinite, torch.Tensor.isfinite), _likely_true),
    **dict.fromkeys((torch.isclose, torch.Tensor.isclose), _likely_true),
    torch.tensor_split: _split_at,
    torch.Tensor.tensor_split: _split_at,
    torch.ctc_loss: _ctc_loss,
    private.pad_packed_sequence: _pad_packed,
}
