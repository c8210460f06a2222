"""Recurrent layers as one operator, as cuDNN has them, whatever the length of the sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.kernel.events import Kind
from shapespec.run.torch import private
from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.emitting import emit_call
from shapespec.run.torch.engine.layouts import Layout, contiguous, dtype_text
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import block_of, device_of, unknown
from shapespec.run.torch.engine.work import emit_fused
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.rules.strictness import dtype_error, shape_error
from shapespec.run.torch.values.reads import Handler


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Layout], reserve: Layout | None, *inputs: Any) -> Any:
        current.run.session.budget.count_ops()
        ctx.trains = reserve is not None
        ctx.inputs = [contiguous(tuple(x.shape), x.dtype, device_of(x)) for x in inputs]
        ctx.save_for_backward(*inputs, *([] if reserve is None else [unknown(reserve)]))
        matrices = inputs[len(results) :]  # after the input and its states
        positions = results[0].numel // results[0].shape[-1]
        ctx.flops = 2 * positions * sum(x.numel() for x in matrices if x.dim() == 2)
        ctx.touched = [*results, *ctx.inputs, *filter(None, [reserve])]
        emit_fused(ctx.touched, ctx.flops)
        outputs = tuple(map(unknown, results))
        if (source := block_of(inputs[0])) is not None:
            for output in outputs:
                output.abstract_state[1].origin = source.origin
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        if not ctx.trains:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        ctx.saved_tensors  # noqa: B018  # raises after an in-place change or a second backward
        emit_fused(2 * ctx.touched, 2 * ctx.flops)
        with private.DisableTorchFunction():
            needed = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
            return (
                None,
                None,
                *(unknown(geometry) if wanted else None for geometry, wanted in needed),
            )


def _recurrent(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if len(args) != 9 or args[0].is_meta:
        return call(func, args, kwargs)
    if isinstance(args[3], bool):
        source, hidden, weights, _, layers, _, training, bidirectional, batch_first = args
        steps = tuple(source.shape[1::-1] if batch_first else source.shape[:2])
        batch = steps[1]
    else:
        source, batch_sizes, hidden, weights, _, layers, _, training, bidirectional = args
        steps, batch, batch_first = (len(source),), int(batch_sizes[0]), False
    states = list(hidden) if isinstance(hidden, (list, tuple)) else [hidden]
    emit_call(Kind.RECURRENCE, (), bidirectional=bidirectional)
    device = device_of(source)
    dtype = _checked_dtype(source, states, weights)
    if not steps[0]:
        raise shape_error("Expected sequence length to be larger than 0 in RNN")
    if source.shape[-1] != weights[0].shape[1] or any(x.shape[1] != batch for x in states):
        raise shape_error(
            f"Expected {weights[0].shape[1]} input features and a state for a batch of {batch}, "
            f"got {list(source.shape)} and {list(states[0].shape)}"
        )
    directions = 1 + bidirectional
    results = [contiguous((*steps, directions * states[0].shape[2]), dtype, device)]
    results += [contiguous(tuple(state.shape), dtype, device) for state in states]
    reserve = contiguous((*steps, layers * directions * len(weights[0])), dtype, device)
    # cuDNN keeps what backward needs only in training mode.
    keeps = training or device.type != "cuda" or not torch.backends.cudnn.enabled
    output, *finals = _Recurrence.apply(  # type: ignore[no-untyped-call]
        results, reserve if keeps else None, source, *states, *weights
    )
    return output.transpose(0, 1) if batch_first else output, *finals


def _checked_dtype(source: torch.Tensor, states: list[Any], weights: list[Any]) -> torch.dtype:
    device = device_of(source)
    autocasts = torch.is_autocast_enabled(device.type) and source.dtype != torch.float64
    for kind, others in (("hidden", states), ("parameter", weights)):
        for other in others:
            if device_of(other) != device:
                raise device_error(
                    f"Input and {kind} tensors are not at the same device, found input tensor at "
                    f"{device} and {kind} tensor at {device_of(other)}"
                )
            if other.dtype != source.dtype and not autocasts:
                raise dtype_error(
                    f"Input and {kind} tensors are not the same dtype, found input tensor with "
                    f"{dtype_text(source.dtype)} and {kind} tensor with {dtype_text(other.dtype)}"
                )
    if autocasts and device.type == "cuda" and torch.backends.cudnn.enabled:
        return torch.float16  # whichever dtype autocast was asked for
    dtype: torch.dtype = torch.get_autocast_dtype(device.type) if autocasts else source.dtype
    return dtype


RECURRENT: dict[Any, Handler] = dict.fromkeys(
    (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent
)
