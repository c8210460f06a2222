"""The abstract sparse tensor: a sparse tensor to C++ too, made of abstract indices and values."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine.layouts import CPU, dtype_text, layout_like
from shapespec.run.torch.engine.tensor import AbstractTensor, holding, is_known, unknown, values_of
from shapespec.run.torch.private import aten

_BY_ROW = aten.crow_indices, aten.col_indices, aten.values
_BY_COLUMN = aten.ccol_indices, aten.row_indices, aten.values
# For each layout, the operators that return its tensors of indices, and last its values.
GETTERS: dict[torch.layout, tuple[private.Packet, ...]] = {
    torch.sparse_coo: (aten._indices, aten._values),
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


class Parts(NamedTuple):
    """What a sparse tensor consists of."""

    layout: torch.layout
    shape: tuple[int, ...]
    indices: tuple[torch.Tensor, ...]
    values: torch.Tensor
    is_coalesced: bool = True

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return *self.indices, self.values

    @property
    def nnz(self) -> int:
        return self.indices[-1].shape[-1]

    @property
    def sparse_dim(self) -> int:
        return len(self.indices[0]) if self.layout is torch.sparse_coo else 2

    @property
    def dense_start(self) -> int:
        """The first axis that is stored densely, in the values."""
        batched = 0 if self.layout is torch.sparse_coo else self.indices[0].dim() - 1
        return batched + self.sparse_dim

    def real(self) -> torch.Tensor:
        """The real sparse tensor, given that the parts are known."""
        tensors = [values_of(part) for part in self.tensors]
        return private.assemble_sparse(self.layout, tensors, self.shape, self.is_coalesced)


class SparseTensor(torch.Tensor):
    parts: Parts  # of abstract tensors

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: object, types: object, args: object = (), kwargs: object = None
    ) -> Any:
        return AbstractTensor.run_op(op, types, args, kwargs)

    # With this protocol, the engine finds its device, its memory and whether it is known.
    def __tensor_flatten__(self) -> tuple[list[str], Parts]:
        return ["stored_values", "first_indices", "last_indices"], self.parts

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], parts: Parts, *_: object) -> Any:
        indices = (inner["first_indices"], inner["last_indices"])[: len(parts.indices)]
        return wrap_sparse(parts._replace(indices=indices, values=inner["stored_values"]))

    stored_values = property(lambda self: self.parts.values)
    first_indices = property(lambda self: self.parts.indices[0])
    last_indices = property(lambda self: self.parts.indices[-1])

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.parts.values.device

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with private.DisableTorchFunction():
            value = as_abstract(value) if is_sparse(value) else value
            vars(private.TensorBase)["data"].__set__(self, value)  # refuses another layout
            self.parts = parts_of(value)

    def get_device(self) -> int:
        return self.parts.values.get_device()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        parts = self.parts
        where = "" if self.device == CPU else f", device='{self.device}'"
        spec = f"{dtype_text(self.dtype)}{list(parts.shape)}"
        return f"tensor(<{spec}>{where}, nnz={parts.nnz}, layout={parts.layout})"

    def __format__(self, format_spec: str) -> str:
        return object.__format__(self, format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        extras = {name: value for name, value in vars(self).items() if name != "parts"}
        vars(twin).update(copy.deepcopy(extras, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        parts = self.parts
        flags = (parts.is_coalesced,) if parts.layout is torch.sparse_coo else ()
        return private.rebuild_sparse, (parts.layout, (*parts.tensors, self.shape, *flags))


def is_sparse(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, SparseTensor) or tensor.layout in GETTERS


def wrap_sparse(parts: Parts) -> SparseTensor:
    tensor: SparseTensor = private.make_sparse_wrapper(
        SparseTensor, parts.shape, parts.values.dtype, parts.layout
    )
    tensor.parts = parts
    return tensor


def parts_of(tensor: torch.Tensor) -> Parts:
    """Of a real sparse tensor too. One that C++ has put together may hold abstract parts."""
    if isinstance(tensor, SparseTensor):
        return tensor.parts
    *indices, values = (getter(tensor) for getter in GETTERS[tensor.layout])
    is_coalesced = tensor.layout is not torch.sparse_coo or tensor.is_coalesced()
    return Parts(tensor.layout, tuple(tensor.shape), tuple(indices), values, is_coalesced)


def with_tensors(parts: Parts, tensors: Sequence[torch.Tensor]) -> Parts:
    return parts._replace(indices=tuple(tensors[:-1]), values=tensors[-1])


def as_part(tensor: torch.Tensor, device: torch.device = CPU) -> AbstractTensor:
    """An abstract tensor on the same memory, without the given one's history."""
    if isinstance(tensor, AbstractTensor):
        return aten.detach.default(tensor)  # type: ignore[no-any-return]
    if is_known(tensor) and not tensor.requires_grad:
        return holding(tensor, device)
    return unknown(layout_like(tensor, device))


def as_abstract(tensor: torch.Tensor) -> SparseTensor:
    """Like `as_part`, for a whole sparse tensor."""
    with private.DisableTorchFunction():
        parts = parts_of(tensor)
        return wrap_sparse(with_tensors(parts, [as_part(x) for x in parts.tensors]))
