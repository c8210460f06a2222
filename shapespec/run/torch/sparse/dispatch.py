"""Where operators on sparse tensors arrive. Those that only read or join parts end here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, rule
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    tensors_in,
    view_of,
)
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.value_dependent import Planned
from shapespec.run.torch.sparse.calls import SparseCall, copy_indices, is_real
from shapespec.run.torch.sparse.tensor import (
    GETTERS,
    Parts,
    SparseTensor,
    as_part,
    is_sparse,
    wrap_sparse,
)

_ASSEMBLERS = aten._sparse_coo_tensor_with_dims_and_tensors, aten.sparse_compressed_tensor
_FACTS: dict[private.Packet, Callable[[Parts], object]] = {
    torch.ops.prim.layout: lambda parts: parts.layout,
    aten._nnz: lambda parts: parts.nnz,
    aten.sparse_dim: lambda parts: parts.sparse_dim,
    aten._dimI: lambda parts: parts.sparse_dim,
    aten.dense_dim: lambda parts: len(parts.shape) - parts.dense_start,
    aten._dimV: lambda parts: len(parts.shape) - parts.dense_start,
    aten.detach: wrap_sparse,
    aten.alias: wrap_sparse,
}


def meets_sparse(tensors: list[torch.Tensor], kwargs: Kwargs) -> bool:
    return kwargs.get("layout") in GETTERS or any(map(is_sparse, tensors))


def run_sparse(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(first := args[0], SparseTensor):
        if fact := _FACTS.get(operator.base):
            return fact(first.parts)
        if (found := _read_part(operator, first)) is not None:
            return found
    elif operator.base in _FACTS or operator.base is aten.is_coalesced:
        return operator.op(*args, **kwargs)  # a real tensor, and nothing is computed
    if operator.base in _ASSEMBLERS:
        return _assemble(operator, args, kwargs)
    if operator.is_foreach:
        return _one_by_one(planned, operator, args, kwargs)
    call = SparseCall(operator, args, kwargs)
    if call.is_real:
        call.prepare_real_write()
        return operator.op(*args, **kwargs)
    if not operator.is_aten:
        unsupported(f"{operator} has no shape rule for sparse tensors")
    current.run.session.budget.count_ops()
    return call.run()


@rule("run", aten._to_sparse, aten._to_sparse_csr, aten._to_sparse_csc)
@rule("run", aten._to_sparse_bsr, aten._to_sparse_bsc)
def _from_dense(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    return SparseCall(operator, args, kwargs).at_full_size()


def _read_part(operator: Operator, tensor: SparseTensor) -> object:
    parts, getter = tensor.parts, operator.base
    if parts.layout is torch.sparse_coo:
        if getter is aten.is_coalesced:
            return parts.is_coalesced
        if parts.is_coalesced:
            getter = {aten.indices: aten._indices, aten.values: aten._values}.get(getter, getter)
    if getter not in GETTERS[parts.layout]:
        return None
    part = parts.tensors[GETTERS[parts.layout].index(getter)]
    assert isinstance(part, AbstractTensor)
    return view_of(tensor, *part.abstract_state)


def _assemble(operator: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """The operators in which every constructor ends."""
    tensors, given = list(tensors_in(args)), operator.bind(args, kwargs)
    if all(map(is_real, tensors)):
        return operator.op(*args, **kwargs)  # type: ignore[no-any-return]
    *indices, values = map(as_part, tensors)
    indices = [x if x.device == values.device else copy_indices(x, values.device) for x in indices]
    layout = kwargs["layout"]
    is_coalesced = layout is not torch.sparse_coo or given["is_coalesced"]
    if is_coalesced is None:
        is_coalesced = len(values) < 2
    return wrap_sparse(Parts(layout, tuple(given["size"]), tuple(indices), values, is_coalesced))


def _one_by_one(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """As a multi-tensor operator does itself when it meets a sparse tensor."""
    results: list[torch.Tensor] = []
    for index in range(len(args[0])):
        column = tuple(x[index : index + 1] if isinstance(x, list) else x for x in args)
        if any(map(is_sparse, tensors_in(column))):
            results += SparseCall(operator, column, kwargs).run() or []
        else:
            results += planned(operator, column, kwargs) or []
    if operator.written:
        torch.autograd.graph.increment_version([x for x in args[0] if is_sparse(x)])
    return results if operator.result_count else None
