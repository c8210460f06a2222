"""Asking the real CPU kernel what it makes of a call, on harmless values.

Meta kernels accept many calls that real ones reject. A small call is tried as it is. A large one
is tried with each size cut down, and only a complaint about dtypes counts.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.layouts import CPU, Layout, contiguous, is_integral
from shapespec.run.torch.engine.messages import code_for
from shapespec.run.torch.engine.operators import Operator
from shapespec.run.torch.engine.runtime import thread
from shapespec.run.torch.engine.tensor import map_tensors

_SHRUNK_SIZE = 4
_CACHE_LIMIT = 4096
_INDEX_ARGUMENT = re.compile("ind|target|offsets|sorter|info")
_NO_CPU_KERNEL = re.compile(r"Could not run|only supported on CUDA|CUDA (is )?not")
_CPU_LACKS_DTYPE = re.compile(
    r"(not implemented for|[Uu]nsupported dtype|not supported.*|[Ll]ow precision.*) "
    r"'?(c10::)?(Half|BFloat16|ComplexHalf|Float8)"
    r"""|"(abs_cpu|trace)" not implemented for 'Bool'|on CPU does not support complex"""
)
_ONLY_COMPILED = re.compile(r"not implemented for '?UInt(16|32|64)")

_shrunk_errors: dict[str, Exception | None] = {}


class NoAnswer(Exception):
    """The real kernel can't judge this call."""


def can_probe(operator: Operator) -> bool:
    return operator.is_aten and not operator.is_view and not operator.trusts_values


def says_nothing_about(device: torch.device, error: BaseException) -> bool:
    """Whether an error of a CPU kernel would not happen on the tensor's own device."""
    text = str(error)
    lacks_dtype = device.type != "cpu" and _CPU_LACKS_DTYPE.search(text)
    is_generated = thread.compiled_calls and _ONLY_COMPILED.search(text)
    return bool(lacks_dtype or is_generated or _NO_CPU_KERNEL.search(text))


def probe(operator: Operator, arguments: dict[str, Any], device: torch.device) -> Any:
    """The real result, in which an argument that is returned appears as its name."""
    real = {
        name: map_tensors(lambda x, name=name: _filled(x, name), value, Layout)  # type: ignore[misc]
        for name, value in arguments.items()
    }
    if operator.takes_device:
        real["device"] = CPU
    if real.get("generator") is not None:
        real["generator"] = None
    state = torch.get_rng_state() if operator.is_random else None
    try:
        return real, operator.op(**real)
    except Exception as error:
        if isinstance(error, private.LinAlgError) or says_nothing_about(device, error):
            raise NoAnswer from None
        raise
    finally:
        if state is not None:
            torch.set_rng_state(state)


def probe_dtypes(operator: Operator, arguments: dict[str, Any], device: torch.device) -> None:
    shrunk = {
        name: map_tensors(_shrunk, value, int if name in operator.integer_arguments else Layout)
        for name, value in arguments.items()
    }
    key = f"{operator.overload} {device.type} {map_tensors(str, shrunk, Layout)}"
    key += " compiled" * bool(thread.compiled_calls)
    if key not in _shrunk_errors:
        if len(_shrunk_errors) >= _CACHE_LIMIT:
            _shrunk_errors.clear()
        _shrunk_errors[key] = None
        try:
            probe(operator, shrunk, device)
        except Exception as error:
            if code_for(error) == "dtype-mismatch":
                _shrunk_errors[key] = type(error)(*error.args)
    if (known := _shrunk_errors[key]) is not None:
        raise type(known)(*known.args)


def _shrunk(value: Layout | int) -> Layout | int:
    if isinstance(value, int):
        return min(value, _SHRUNK_SIZE)
    return contiguous(tuple(min(size, _SHRUNK_SIZE) for size in value.shape), value.dtype, CPU)


def _filled(geometry: Layout, argument: str) -> torch.Tensor:
    value = int(not _INDEX_ARGUMENT.search(argument)) if is_integral(geometry.dtype) else 0.5
    flat = factories.full(
        (geometry.nbytes // geometry.dtype.itemsize,), value, dtype=geometry.dtype
    )
    return flat.as_strided(geometry.shape, geometry.strides)
