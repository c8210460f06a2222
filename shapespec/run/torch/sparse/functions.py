"""The sparse functions that need more than their operators: constructors above all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.calls import call
from shapespec.run.torch.engine.layouts import CPU, contiguous
from shapespec.run.torch.engine.moves import move
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, rule
from shapespec.run.torch.engine.runtime import as_device
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    device_of,
    holding,
    is_known,
    tensors_in,
    unknown,
)
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.lookups import emit_lookup
from shapespec.run.torch.rules.placement import mixed_devices
from shapespec.run.torch.rules.strictness import shape_error
from shapespec.run.torch.rules.value_dependent import Planned
from shapespec.run.torch.sparse.calls import drawn
from shapespec.run.torch.sparse.tensor import Parts, as_part, is_sparse, wrap_sparse
from shapespec.run.torch.values.drawing import as_drawn

_BY_ROW = "crow_indices", "col_indices", "values", "size"
_BY_COLUMN = "ccol_indices", "row_indices", "values", "size"
_ARGUMENTS: dict[Callable[..., torch.Tensor], tuple[str, ...]] = {
    torch.sparse_coo_tensor: ("indices", "values", "size"),
    torch.sparse_csr_tensor: _BY_ROW,
    torch.sparse_bsr_tensor: _BY_ROW,
    torch.sparse_csc_tensor: _BY_COLUMN,
    torch.sparse_bsc_tensor: _BY_COLUMN,
    torch.sparse_compressed_tensor: ("compressed_indices", "plain_indices", "values", "size"),
}


def _construct(func: Any, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """C++ would read the indices straight from memory, and knows nothing of their device."""
    names = _ARGUMENTS[func]
    options = dict(zip(names, args, strict=False)) | kwargs
    requested = options.pop("device", None)
    requested = private.default_device() if requested is None else requested
    target = None if requested is None else as_device(requested)
    if "values" not in options or len(args) > len(names):  # an empty one, of a size
        empty = call(func, args, {**kwargs, "device": CPU})
        return empty if target is None else move(empty, target)  # type: ignore[no-any-return]
    *indices, values = (options.pop(name) for name in names[:-1])
    size = options.pop("size", None)
    if not isinstance(values, torch.Tensor):
        values = call(torch.as_tensor, (values,), {"dtype": options.get("dtype"), "device": CPU})
    values = values if target is None else move(values, target)
    indices = [_placed(x, device_of(values), moves=target is not None) for x in indices]
    with private.DisableTorchFunction():
        if func is torch.sparse_coo_tensor:
            size = _checked_coordinates(indices[0], values, size)
        elif size is None:
            size = _inferred_size(func, indices, values, options)
        else:
            _check_compressed(options.get("layout", names), indices, values, size)
    if device_of(values) != CPU or not all(map(is_known, indices)):
        options["check_invariants"] = False
    return call(func, (*indices, values, size), {**options, "device": CPU})  # type: ignore[no-any-return]


def _placed(indices: object, device: torch.device, *, moves: bool) -> torch.Tensor:
    if not isinstance(indices, torch.Tensor):
        indices, moves = (
            call(torch.as_tensor, (indices,), {"dtype": torch.int64, "device": CPU}),
            True,
        )
    assert isinstance(indices, torch.Tensor)
    if device_of(indices) != device and not moves:
        raise mixed_devices(device_of(indices), device)
    return move(indices, device)  # type: ignore[no-any-return]


def _checked_coordinates(indices: torch.Tensor, values: torch.Tensor, size: Any) -> object:
    """The size. torch takes indices outside it on trust, and its kernels then corrupt memory."""
    if indices.dim() != 2:
        raise shape_error(f"indices must be sparse_dim x nnz, but got: {list(indices.shape)}")
    stored = tuple(values.shape) or (1,)
    if size is None:
        size = [int(row.max()) + 1 if len(row) else 0 for row in drawn(indices)] + [*stored[1:]]
    size, (sparse_dim, count) = [int(length) for length in size], indices.shape
    if len(size) != sparse_dim + len(stored) - 1:
        raise shape_error(
            f"number of dimensions must be sparse_dim ({sparse_dim}) + dense_dim "
            f"({len(stored) - 1}), but got {len(size)}",
            "indices have one row for each sparse axis, and one column for each value",
        )
    if count != stored[0]:
        raise shape_error(
            "indices and values must have same nnz, "
            f"but got nnz from indices: {count}, nnz from values: {stored[0]}"
        )
    if size[sparse_dim:] != [*stored[1:]]:
        expected = [count, *size[sparse_dim:]]
        raise shape_error(f"values has incorrect size, expected {expected}, got {list(stored)}")
    for axis in range(sparse_dim):
        emit_lookup("axis", indices[axis], range(size[axis]), RuntimeError, axis)
    return size


def _inferred_size(
    func: Callable[..., Any], indices: list[torch.Tensor], values: torch.Tensor, options: Kwargs
) -> torch.Size:
    real = [drawn(x) for x in indices]
    with private.plain_torch():
        zeros = factories.zeros(()).expand(values.shape)
        return func(*real, zeros, layout=options.get("layout"), check_invariants=False).shape  # type: ignore[no-any-return]


def _check_compressed(
    kind: object, indices: list[torch.Tensor], values: torch.Tensor, size: Any
) -> None:
    compressed, plain = indices
    if not compressed.dim() == plain.dim() == values.dim() == len(size) - 1 == 1:
        return
    axis = int(kind in (_BY_COLUMN, torch.sparse_csc))
    if len(compressed) != size[axis] + 1 or len(plain) != len(values):
        raise shape_error(
            f"a compressed tensor of size {list(size)} with {len(values)} values needs "
            f"{size[axis] + 1} compressed and {len(values)} plain indices, "
            f"but got {len(compressed)} and {len(plain)}"
        )
    emit_lookup("axis", plain, range(size[1 - axis]), RuntimeError, 1 - axis)


@rule("run", aten._embedding_bag_backward)
def _bag_gradient(planned: Planned, operator: Operator, args: Args, kwargs: Kwargs) -> object:
    given = operator.bind(args, kwargs)
    if not given["sparse"]:
        return planned(operator, args, kwargs)
    gradient, ids = given["grad"], given["indices"]
    if given["padding_idx"] >= 0:  # which gets no gradient
        real, place = drawn(ids), holding if is_known(ids) else as_drawn
        ids = place(real[real != given["padding_idx"]], gradient.device)
    indices, width = as_part(ids.reshape(1, -1).long()), gradient.shape[1]
    values = unknown(contiguous((ids.numel(), width), gradient.dtype, gradient.device))
    shape = given["num_weights"], width
    return wrap_sparse(Parts(torch.sparse_coo, shape, (indices,), values, ids.numel() < 2))


def _product(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Autocast does not know these, but it casts for the `addmm` that their kernel calls."""
    tensors = list(tensors_in(args))
    kind = device_of(tensors[0]).type if tensors else "cpu"
    is_plain_product = len(tensors) == len(args) and sum(map(is_sparse, tensors)) == 1
    if is_plain_product and kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        args = tuple(x.to(dtype) if x.dtype == torch.float32 else x for x in tensors)
    return call(func, args, kwargs)


def _validate(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    """`torch.load` checks what it has read, straight in memory."""
    if not any(isinstance(x, AbstractTensor) for x in args):
        call(func, args, kwargs)


SPARSE_FUNCTIONS = {
    **dict.fromkeys(private.SPARSE_VALIDATORS, _validate),
    **dict.fromkeys(_ARGUMENTS, _construct),
    **dict.fromkeys((torch.sparse.mm, torch.sparse.addmm), _product),
}
