"""The geometry of a tensor, interned so that a cache key compares by identity."""

from __future__ import annotations

import math

import torch

CPU = torch.device("cpu")
META = torch.device("meta")

_INTERN_LIMIT = 50_000


class Layout:
    __slots__ = ("device", "dtype", "nbytes", "numel", "on_host", "shape", "strides")

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.on_host = device.type == "cpu"
        self.numel = math.prod(shape)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self.nbytes = (last + 1) * dtype.itemsize if self.numel else 0  # of the storage it spans

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.nbytes == self.numel * self.dtype.itemsize and not self.repeats_memory

    @property
    def repeats_memory(self) -> bool:
        pairs = zip(self.shape, self.strides, strict=True)
        return self.numel > 0 and any(size > 1 and stride == 0 for size, stride in pairs)

    def __str__(self) -> str:
        return f"{dtype_text(self.dtype)}{list(self.shape)}"


_interned: dict[tuple[object, ...], Layout] = {}


def layout(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Layout:
    key = shape, strides, dtype, device
    found = _interned.get(key)
    if found is None:
        if len(_interned) >= _INTERN_LIMIT:
            _interned.clear()
        found = _interned[key] = Layout(*key)
    return found


def layout_like(tensor: torch.Tensor, device: torch.device) -> Layout:
    return layout(tuple(tensor.size()), tensor.stride(), tensor.dtype, device)


def contiguous(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Layout:
    strides = [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]
    return layout(shape, tuple(strides), dtype, device)


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integral(dtype: torch.dtype) -> bool:
    """Integers and bool."""
    return not (dtype.is_floating_point or dtype.is_complex)
