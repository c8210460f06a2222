"""Asking the real sparse kernels, at a cost that does not grow with the tensors.

Few of them have a meta kernel. So a call is tried in miniature, with each large size replaced by a
small one of its own. Equal sizes stay equal and others stay different, so the kernel raises what it
would have raised, and the sizes in its result or message can be translated back.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.layouts import is_integral
from shapespec.run.torch.sparse.tensor import Parts

_KEPT = 8  # sizes up to this stay, since a kernel may treat them specially
_SMALL_SIZES = (17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61)
_ENTRIES = 7


class Scale:
    """A one-to-one map from sizes to smaller ones."""

    def __init__(self, sizes: Iterable[int], kept: Iterable[int] = ()) -> None:
        self._kept = set(kept)
        large = sorted({size for size in sizes if size > _KEPT} - self._kept)
        free = [size for size in _SMALL_SIZES if size not in self._kept]
        free += [size for size in large if size not in free]
        self._down = dict(zip(large, free, strict=False))
        self._up = {small: size for size, small in self._down.items()}

    def down(self, shape: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._down.get(size, size) for size in shape)

    def up(self, shape: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._up.get(size, size) for size in shape)

    def reword(self, message: str) -> str:
        number = r"(?<![\w.:/-])\d+(?!\.?\d)|(?<=\dx)\d+"
        return re.sub(number, lambda found: str(self.up([int(found[0])])[0]), message)


def is_small(number: int) -> bool:
    """Whether an integer argument, such as an axis, means the same in a miniature."""
    return abs(number) <= _KEPT


class Outline(NamedTuple):
    """All that a miniature takes from a tensor."""

    layout: torch.layout
    shape: tuple[int, ...]
    dtype: torch.dtype
    dense_start: int = 0
    entries: int = 0
    is_coalesced: bool = True
    index_dtype: torch.dtype = torch.int64


def outline(operand: torch.Tensor | Parts) -> Outline:
    if not isinstance(operand, Parts):
        return Outline(torch.strided, tuple(operand.shape), operand.dtype)
    facts = operand.dense_start, min(operand.nnz, _ENTRIES), operand.is_coalesced
    dtypes = operand.values.dtype, operand.indices[0].dtype
    return Outline(operand.layout, operand.shape, dtypes[0], *facts, dtypes[1])


def miniature(source: Outline, scale: Scale) -> torch.Tensor:
    """A real tensor. Unless it is coalesced, its indices are out of order and repeat."""
    shape = scale.down(source.shape)
    if source.layout is torch.strided:
        is_index = is_integral(source.dtype) and source.dtype != torch.bool
        return factories.full(shape, int(not is_index), dtype=source.dtype)
    sparse, dense = shape[: source.dense_start], shape[source.dense_start :]
    cells = math.prod(sparse)
    count = min(source.entries, cells)
    positions = [(2 * entry + 1) * cells // (2 * count) for entry in range(count)]
    if not source.is_coalesced:
        positions = positions[::-1] + positions[:1]
    rows = [
        [position // math.prod(sparse[axis + 1 :]) % size for position in positions]
        for axis, size in enumerate(sparse)
    ]
    indices = torch.tensor(rows, dtype=torch.int64).reshape(len(sparse), len(positions))
    values = factories.ones(len(positions), *dense, dtype=source.dtype)
    coo = Parts(torch.sparse_coo, shape, (indices,), values, source.is_coalesced).real()
    if source.layout is torch.sparse_coo:
        return coo
    plain, compressed = (1, 0) if source.layout is torch.sparse_csr else (0, 1)
    ends = torch.bincount(indices[compressed], minlength=shape[compressed]).cumsum(0)
    order = indices[compressed].argsort(stable=True)
    pair = torch.cat([ends.new_zeros(1), ends]), indices[plain][order]
    return Parts(source.layout, shape, tuple(x.to(source.index_dtype) for x in pair), values).real()
