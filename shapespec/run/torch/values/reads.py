"""Python asking a tensor for its values: exact where they are known, and drawn where not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.layouts import layout_like
from shapespec.run.torch.engine.operators import Args, Kwargs
from shapespec.run.torch.engine.runtime import ValueRead, current
from shapespec.run.torch.engine.tensor import AbstractTensor, is_known, is_plain, values_of
from shapespec.run.torch.rules.placement import device_error
from shapespec.run.torch.values.drawing import draw, stand_in_for
from shapespec.run.values.handed_out import HandedOut

Handler = Callable[[Any, Args, Kwargs], Any]

_LARGE, _MAX_DRAWN = 1 << 20, 1 << 26  # floats in one read, and in all such reads of a run


class _LargeReads:
    floats = 0

    def is_too_much(self, tensor: torch.Tensor) -> bool:
        """The job may keep all that it reads, and we would hold that memory."""
        is_large = tensor.is_floating_point() and tensor.numel() >= _LARGE
        self.floats += tensor.numel() * is_large
        return is_large and self.floats > _MAX_DRAWN and current.run.reads_values


def _zeros(empty: object, tensor: torch.Tensor, how: str) -> object:
    """An array that takes no memory until it is written, or lists that share one float."""
    current.run.session.events.emit(ValueRead(tensor))
    current.run.session.budget.spend(tensor.numel() // 500)  # as a draw, to bound a whole run
    current.run.session.assume(f"{how} needed too many unknown values to draw, and got zeros")
    if isinstance(empty, np.ndarray):
        return np.zeros(tensor.shape, empty.dtype)
    return np.broadcast_to(np.array(0.0, object), tensor.shape).tolist()


def _reader(how: str, *, one: bool = True) -> Handler:
    def handle(func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        tensor = args[0]
        if not isinstance(tensor, AbstractTensor) and not is_plain(tensor):
            if not one:
                return func(*args, **kwargs)
            tensor = next(iter(private.inner_tensors(tensor)), tensor)
        if current.run.is_capturing and isinstance(tensor, AbstractTensor) and tensor.is_cuda:
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing: {how} waits for "
                "the GPU"
            )
        with private.plain_torch():
            if is_known(tensor):
                return func(values_of(tensor), *args[1:], **kwargs)
            if one and tensor.numel() != 1:  # for torch's own error
                return func(factories.empty((), dtype=tensor.dtype).expand(tensor.shape))
            is_truth = how == "a branch" or (one and tensor.dtype == torch.bool)
            if is_truth and (decide := current.run.decide) is not None:
                return func(factories.empty((), dtype=tensor.dtype, device="cpu").fill_(decide()))
            value: object = None
            if how == ".numpy()" and current.run.reads_values:
                value = stand_in_for(tensor)
            if value is None and not one and current.run.extension(_LargeReads).is_too_much(tensor):
                value = _zeros(func(factories.empty(0, dtype=tensor.dtype)), tensor, how)
            if value is None:
                value = func(draw(tensor, how), *args[1:], **kwargs)
        return current.run.session.extension(HandedOut).note(value)

    return handle


_read_array = _reader(".numpy()", one=False)
_read_item = _reader(".item()")


def _numpy(func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    if not kwargs.get("force"):
        if isinstance(tensor, AbstractTensor) and not tensor.is_cpu:
            raise device_error(
                f"can't convert {tensor.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first.",
                "call .cpu() before .numpy()",
                TypeError,
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. "
                "Use tensor.detach().numpy() instead."
            )
    return _read_array(func, args, kwargs)


def _format(func: Callable[..., object], args: Args, kwargs: Kwargs) -> str:
    tensor, spec = args
    if tensor.dim() == 0 and not tensor.is_meta:
        return format(_read_item(torch.Tensor.item, (tensor,), {}), spec)
    if spec:
        raise TypeError("unsupported format string passed to Tensor.__format__")
    return (
        repr(tensor)
        if isinstance(tensor, AbstractTensor)
        else _repr(torch.Tensor.__repr__, args[:1], {})
    )


def _repr(func: Callable[..., object], args: Args, kwargs: Kwargs) -> str:
    tensor = args[0]
    if is_plain(tensor) and not is_known(tensor):
        return f"tensor(<{layout_like(tensor, tensor.device)}>)"
    return str(func(*args, **kwargs))


_Tensor = torch.Tensor
READS: dict[Any, Handler] = {
    _Tensor.item: _read_item,
    _Tensor.__bool__: _reader("a branch"),
    _Tensor.is_nonzero: _reader("a branch"),
    _Tensor.__float__: _reader("float(tensor)"),
    _Tensor.__int__: _reader("int(tensor)"),
    _Tensor.__complex__: _reader("complex(tensor)"),
    _Tensor.__index__: _reader("an index"),
    _Tensor.tolist: _reader(".tolist()", one=False),
    _Tensor.numpy: _numpy,
    _Tensor.__format__: _format,
    _Tensor.__repr__: _repr,
}
