"""Python asking a tensor for its values: exact where they are known, a stand-in where not."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from shapespec.core.errors import InconclusiveError
from shapespec.run import standins
from shapespec.run.torch import private
from shapespec.run.torch.layouts import is_integral, layout_like
from shapespec.run.torch.placement import device_error
from shapespec.run.torch.runtime import current, thread
from shapespec.run.torch.tensor import (
    AbstractTensor,
    block_of,
    bounds_of,
    ensure_block,
    is_known,
    is_plain,
    values_of,
)

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# Functions in which an integer argument decides a size.
_SIZE_FUNCTIONS = frozenset(
    "arange range linspace logspace eye zeros ones empty rand randn randperm new_zeros new_ones "  # noqa: SIM905
    "new_empty empty_strided view reshape expand broadcast_to repeat tile repeat_interleave "
    "narrow narrow_copy split split_with_sizes tensor_split chunk topk multinomial unflatten "
    "unfold as_strided resize_ one_hot pad constant_pad_nd tril_indices triu_indices "
    "diag diagonal diag_embed stft istft bincount histc pixel_shuffle".split()
)
SUBSCRIPTS = ("__getitem__", "__setitem__")


def guess_truth(what: str, likely: bool | None = None) -> bool:
    _require_stand_ins(what)
    return standins.guess(what, likely=likely)


def read_from_cpp(tensor: torch.Tensor) -> Any:
    """C++ reads a tensor that was passed for a number, as in `x[i]` or `torch.zeros(n)`."""
    if is_known(tensor):
        return values_of(tensor).item()
    if thread.call is not None:
        func, args, kwargs = thread.call
        if decides_size(
            func, args, kwargs, lambda x: isinstance(x, torch.Tensor) and not is_known(x)
        ):
            _require_stand_ins("a size")
            standins.cannot_know("a size is taken from a tensor whose value is unknown")
        thread.guessed = True
    bounds = bounds_of(tensor)
    if tensor.dtype == torch.bool:  # composite operators assert their preconditions this way
        thread.guessed_check = True
        return bounds is None or bounds.likely is not False
    return standins.FLOAT_STAND_IN if not is_integral(tensor.dtype) else bounds.low if bounds else 0


def decides_size(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_guess: Callable[[Any], bool]
) -> bool:
    name = getattr(func, "__name__", "")
    if name in SUBSCRIPTS:
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        slices = (part for part in parts if isinstance(part, slice))
        return any(is_guess(x) for part in slices for x in (part.start, part.stop, part.step))
    if name in ("full", "new_full", "randint"):
        sizes = (x for x in (*args, *kwargs.values()) if isinstance(x, (list, tuple)))
        return any(is_guess(size) for shape in sizes for size in shape)
    return takes_sizes(name)


@lru_cache(maxsize=4096)
def takes_sizes(name: str) -> bool:
    return name in _SIZE_FUNCTIONS or bool(re.search("upsample_|_pool|^fft_", name))


def hide_values(tensor: torch.Tensor) -> torch.Tensor:
    """Make the values of a tensor that was built from stand-ins unknown again."""
    ensure_block(tensor).forget()
    return tensor


def hide_received(tensor: torch.Tensor) -> None:
    """A flag or a count from other ranks is unknown, but most likely what it was on this one."""
    is_number = tensor.numel() == 1 and is_known(tensor) and not tensor.is_complex()
    before = values_of(tensor).item() if is_number else None
    block = block_of(hide_values(tensor))
    if block is not None and before is not None and float(before).is_integer():
        block.hint = int(before)


def _hint(tensor: torch.Tensor) -> int | None:
    block = block_of(tensor)
    return None if block is None else block.hint


def _require_stand_ins(how: str) -> None:
    if not current.run.reads_values:
        raise InconclusiveError(f"{how} needs the values of an abstract tensor")


def _kind(dtype: torch.dtype) -> type:
    if is_integral(dtype):
        return bool if dtype == torch.bool else int
    return complex if dtype.is_complex else float


def _range(tensor: torch.Tensor) -> tuple[int, int] | None:
    bounds, hint = bounds_of(tensor), _hint(tensor)
    return (hint, hint) if hint is not None else bounds and bounds[:2]


def _reader(how: str, stand_in: Callable[..., Any]) -> Handler:
    def handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if not isinstance(tensor, AbstractTensor) and not is_plain(tensor):
            if func is torch.Tensor.__format__ or func in (torch.Tensor.numpy, torch.Tensor.tolist):
                return func(*args, **kwargs)
            tensor = next(iter(private.inner_tensors(tensor)), tensor)
        with private.plain_torch():
            if is_known(tensor):
                return func(values_of(tensor), *args[1:], **kwargs)
            if stand_in is not _list and stand_in is not _array and tensor.numel() != 1:
                return func(torch.empty((), dtype=tensor.dtype).expand(tensor.shape))
            _require_stand_ins(how)
            return stand_in(tensor, how)

    return handle


def _item(tensor: torch.Tensor, how: str) -> Any:
    if tensor.dtype == torch.bool:
        return _truth(tensor, how)
    return standins.read_scalar(_kind(tensor.dtype), how, _range(tensor))


def _truth(tensor: torch.Tensor, how: str) -> bool:
    bounds = bounds_of(tensor)
    likely = None if bounds is None else bounds.likely
    return standins.guess(how, likely=likely, default=bool(_hint(tensor)))


def _converted(kind: type) -> Callable[[torch.Tensor, str], Any]:
    return lambda tensor, how: kind(standins.read_scalar(kind, how, _range(tensor), plain=True))


def _index(tensor: torch.Tensor, how: str) -> int:
    if not is_integral(tensor.dtype):
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(_converted(int)(tensor, how))


def _list(tensor: torch.Tensor, how: str) -> Any:
    return standins.read_list(tuple(tensor.shape), _kind(tensor.dtype), how, _range(tensor))


def _array(tensor: torch.Tensor, how: str) -> Any:
    dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype  # raises for bfloat16, as it should
    return standins.read_array(tuple(tensor.shape), dtype, how, _range(tensor))


_read_array = _reader(".numpy()", _array)
_read_item = _reader(".item()", _item)


def _numpy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


def _format(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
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


def _repr(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    tensor = args[0]
    if is_plain(tensor) and not is_known(tensor):
        return f"tensor(<{layout_like(tensor, tensor.device)}>)"
    return str(func(*args, **kwargs))


_Tensor = torch.Tensor
READS: dict[Any, Handler] = {
    _Tensor.item: _read_item,
    _Tensor.__bool__: _reader("bool(tensor)", _truth),
    _Tensor.is_nonzero: _reader("is_nonzero()", _truth),
    _Tensor.__float__: _reader("float(tensor)", _converted(float)),
    _Tensor.__int__: _reader("int(tensor)", _converted(int)),
    _Tensor.__complex__: _reader("complex(tensor)", _converted(complex)),
    _Tensor.__index__: _reader("an index", _index),
    _Tensor.tolist: _reader(".tolist()", _list),
    _Tensor.numpy: _numpy,
    _Tensor.__format__: _format,
    _Tensor.__repr__: _repr,
}
