"""The geometry of a tensor, interned so that a cache key compares by identity."""

from __future__ import annotations

import math

import torch

CPU = torch.device("cpu")
META = torch.device("meta")

_INTERN_LIMIT = 50_000


class Layout:
    __slots__ = (
        "device",
        "dtype",
        "is_dense",
        "nbytes",
        "numel",
        "on_host",
        "on_meta",
        "repeats_memory",
        "shape",
        "size",
        "strides",
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.on_host, self.on_meta = device.type == "cpu", device.type == "meta"
        self.size, self.numel = torch.Size(shape), math.prod(shape)
        axes = list(zip(shape, strides, strict=True))
        last = sum((size - 1) * stride for size, stride in axes)
        self.nbytes = (last + 1) * dtype.itemsize if self.numel else 0  # of the storage it spans
        self.repeats_memory = self.numel > 0 and any(n > 1 and not stride for n, stride in axes)
        self.is_dense = self.nbytes == self.numel * dtype.itemsize and not self.repeats_memory

    @property
    def ndim(self) -> int:
        return len(self.shape)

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
