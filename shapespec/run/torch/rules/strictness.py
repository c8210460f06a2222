"""Checks that real kernels make and meta kernels skip or word differently, at any size."""

from __future__ import annotations

from typing import Any

import torch

from shapespec.run.kernel.session import Diagnosis, diagnosed
from shapespec.run.torch.engine.layouts import Layout, dtype_text, is_integral
from shapespec.run.torch.engine.operators import Operator, declare, rule
from shapespec.run.torch.engine.runtime import thread
from shapespec.run.torch.private import aten

Arguments = dict[str, Any]  # by name, with each tensor as its Layout

declare(aten.fill, aten.zero, aten.masked_fill, aten.index_fill, aten.set, may_write_repeats=True)
declare(aten.index_put, aten._index_put_impl, aten.record_stream, may_write_repeats=True)


def check_call(operator: Operator, arguments: Arguments, device: torch.device) -> None:
    """Raise what the real kernel would."""
    if operator.is_multi_tensor:
        return
    if operator.is_pointwise:
        _check_broadcast(operator, arguments)
    _check_written(operator, arguments)
    if operator.rules.check is not None:
        operator.rules.check(operator, arguments, device)
    if device.type == "cuda":
        _check_on_gpu(operator, arguments)


def _check_on_gpu(operator: Operator, arguments: Arguments) -> None:
    rules = operator.rules
    # The compiler writes its own pointwise kernels.
    is_exempt = operator.is_pointwise and (thread.compiled_calls or _is_promoted(arguments))
    if rules.cuda_lacks and not is_exempt:
        first = arguments[operator.arguments[0]]
        for x in first if isinstance(first, list | tuple) else [first]:
            if isinstance(x, Layout) and x.dtype in rules.cuda_lacks and x.numel:
                raise dtype_error(
                    f'"{operator.name.strip("_")}_cuda" not implemented for {dtype_text(x.dtype)}',
                    "CUDA has no such kernel; compute this step in float32",
                )
    if rules.cuda_check is not None:
        rules.cuda_check(operator, arguments)
    if rules.determinism is not None and torch.get_deterministic_debug_mode() == 2:
        rules.determinism(operator, arguments)


def _is_promoted(arguments: Arguments) -> bool:
    dtypes = {x.dtype for x in arguments.values() if isinstance(x, Layout) and x.ndim}
    return len(dtypes) > 1 and all(dtype.itemsize > 1 for dtype in dtypes)  # FP8 never is


def shape_error(message: str, help: str | None = None, cls: type = RuntimeError) -> Exception:
    error: Exception = cls(message)
    return diagnosed(error, Diagnosis("shape-mismatch", help=help))


def dtype_error(message: str, help: str | None = None) -> Exception:
    return diagnosed(RuntimeError(message), Diagnosis("dtype-mismatch", help=help))


def broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (first, second)), strict=True))
    for axis, (a, b) in reversed(list(enumerate(pairs))):
        if a != b and 1 not in (a, b):
            raise shape_error(
                f"The size of tensor a ({a}) must match the size of tensor b ({b}) "
                f"at non-singleton dimension {axis}"
            )
    return tuple(b if a == 1 else a for a, b in pairs)


def _check_broadcast(operator: Operator, arguments: Arguments) -> None:
    shape: tuple[int, ...] = ()
    for name, value in arguments.items():
        if isinstance(value, Layout) and (name == "self" or name not in operator.written):
            shape = broadcast(shape, value.shape)
    if operator.written == ["self"] and arguments["self"].shape != shape:
        raise shape_error(
            f"output with shape {list(arguments['self'].shape)} "
            f"doesn't match the broadcast shape {list(shape)}"
        )


def _check_written(operator: Operator, arguments: Arguments) -> None:
    if operator.reshapes_in_place or operator.rules.may_write_repeats:
        return
    for name in operator.written if operator.is_aten else ():
        if isinstance(arguments.get(name), Layout) and arguments[name].repeats_memory:
            raise shape_error(
                "unsupported operation: more than one element of the written-to tensor refers to "
                "a single memory location. Please clone() the tensor before performing the "
                "operation."
            )


@rule("check", aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm)
@rule("check", aten.mv, aten.addmv, aten.dot)
def _check_matrix_product(operator: Operator, arguments: Arguments, device: torch.device) -> None:
    factors = (arguments.get(name) for name in operator.arguments if name != "out")
    *_, left, right = (factor for factor in factors if isinstance(factor, Layout))
    if left.ndim == right.ndim == 2 and left.shape[1] != right.shape[0]:
        sizes = " and ".join("x".join(map(str, side.shape)) for side in (left, right))
        raise shape_error(
            f"mat1 and mat2 shapes cannot be multiplied ({sizes})",
            f"the input has {left.shape[1]} features where {right.shape[0]} are expected",
        )
    if left.dtype != right.dtype:
        names = dtype_text(left.dtype), dtype_text(right.dtype)
        raise dtype_error(
            f"mat1 and mat2 must have the same dtype, but got {names[0]} and {names[1]}",
            f"cast the input with .to({right.dtype})",
        )
    if device.type == "cuda" and is_integral(left.dtype) and left.numel and right.numel:
        raise dtype_error(
            f'"{operator.name.rstrip("_")}_cuda" not implemented for {dtype_text(left.dtype)}',
            "CUDA multiplies only floating-point matrices",
        )


@rule("check", aten.convolution)
def _check_convolution(_: Operator, arguments: Arguments, device: torch.device) -> None:
    source, weight, bias = arguments["input"], arguments["weight"], arguments["bias"]
    if source.ndim != weight.ndim or source.ndim < 3:
        return
    groups, transposed = arguments["groups"], arguments["transposed"]
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if source.shape[1] != channels:
        last = source.shape[-1] == channels
        raise shape_error(
            f"Given groups={groups}, weight of size {list(weight.shape)}, expected input"
            f"{list(source.shape)} to have {channels} channels, "
            f"but got {source.shape[1]} channels instead",
            "the channels are on the last axis; use .movedim(-1, 1)" if last else None,
        )
    filters = weight.shape[1] * groups if transposed else weight.shape[0]
    if bias is not None and bias.shape != (filters,):
        raise shape_error(
            f"Given weight of size {list(weight.shape)}, expected bias to be 1-dimensional with "
            f"{filters} elements, but got bias of size {list(bias.shape)} instead"
        )
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != source.dtype:
            raise dtype_error(
                f"Input type ({dtype_text(source.dtype)}) and {name} type "
                f"({dtype_text(other.dtype)}) should be the same",
                f"cast the input with .to({other.dtype})",
            )


@rule("check", aten.native_batch_norm)
def _check_batch_norm(_: Operator, arguments: Arguments, device: torch.device) -> None:
    source = arguments["input"]
    for name in ("running_mean", "running_var", "weight", "bias"):
        given = arguments.get(name)
        if given is not None and source.ndim > 1 and given.numel != source.shape[1]:
            raise shape_error(f"{name} should contain {source.shape[1]} elements not {given.numel}")


@rule("check", aten.native_group_norm, aten.native_layer_norm)
def _check_layer_norm(_: Operator, arguments: Arguments, device: torch.device) -> None:
    """The CPU takes a half input with float weights; CUDA does not."""
    source, weight = arguments["input"], arguments["weight"]
    if device.type == "cuda" and weight is not None and weight.dtype != source.dtype:
        raise dtype_error(
            f"expected scalar type {dtype_text(source.dtype)} but found {dtype_text(weight.dtype)}",
            "give the norm's weights the input's dtype, or use autocast",
        )


@rule("check", aten.copy)
def _check_copy(_: Operator, arguments: Arguments, device: torch.device) -> None:
    target, source = arguments["self"], arguments["src"]
    if isinstance(source, Layout):
        shape = broadcast(target.shape, source.shape)
        if shape != target.shape:
            raise shape_error(
                f"output with shape {list(target.shape)} "
                f"doesn't match the broadcast shape {list(shape)}"
            )


@rule("check", aten.index_put)
def _check_index_put(_: Operator, arguments: Arguments, device: torch.device) -> None:
    target, values, indices = arguments["self"], arguments["values"], arguments["indices"]
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if not used or len(indices) > target.ndim:
        if used:
            message = f"too many indices for tensor of dimension {target.ndim}"
            raise shape_error(message, cls=IndexError)
        return
    if any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in used):
        return
    picked: tuple[int, ...] = ()
    try:
        for axis in used:
            picked = broadcast(picked, indices[axis].shape)
    except RuntimeError:
        shapes = ", ".join(str(list(indices[axis].shape)) for axis in used)
        message = f"shape mismatch: indexing tensors could not be broadcast together: {shapes}"
        raise shape_error(message, cls=IndexError) from None
    rest = [size for axis, size in enumerate(target.shape) if axis not in used]
    at = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    shape = (*rest[:at], *picked, *rest[at:])
    pairs = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise shape_error(
            f"shape mismatch: value tensor of shape {list(values.shape)} "
            f"cannot be broadcast to indexing result of shape {list(shape)}"
        )


@rule("check", aten.index_add, aten.index_copy)
def _check_index_source(_: Operator, arguments: Arguments, device: torch.device) -> None:
    target, index, source = arguments["self"], arguments["index"], arguments["source"]
    if target.ndim and -target.ndim <= arguments["dim"] < target.ndim:
        expected = list(target.shape)
        expected[arguments["dim"]] = index.numel
        if source.ndim and list(source.shape) != expected:
            raise shape_error(
                f"source tensor shape must be {expected} for {index.numel} indices into "
                f"{list(target.shape)}, but got {list(source.shape)}"
            )


@rule("check", aten.index_select)
def _check_index_vector(_: Operator, arguments: Arguments, device: torch.device) -> None:
    if arguments["index"].ndim > 1:
        raise shape_error("index_select(): Index is supposed to be a vector", cls=IndexError)


@rule("check", aten.nll_loss_forward, aten.nll_loss2d_forward)
def _check_class_loss(_: Operator, arguments: Arguments, device: torch.device) -> None:
    scores, target, weight = arguments["self"], arguments["target"], arguments["weight"]
    if scores.ndim == 4 and target.shape != (scores.shape[0], *scores.shape[2:]):
        raise shape_error(f"size mismatch (got input: {list(scores.shape)}, target: {target})")
    if target.dtype not in (torch.int64, torch.uint8):
        raise dtype_error(
            f"expected scalar type int64 but found {dtype_text(target.dtype)}",
            "class targets are int64; cast them with .long()",
        )
    classes = scores.shape[min(1, scores.ndim - 1)] if scores.ndim else 0
    if weight is not None and weight.numel != classes:
        raise shape_error(
            f"weight tensor should be defined either for all {classes} classes or no classes "
            f"but got weight tensor of shape: {list(weight.shape)}"
        )
