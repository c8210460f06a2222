"""Asking an array of any framework about its class, device and values."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from shapespec.contracts.compiling import is_compiling
from shapespec.core.struct import ShapeDtypeStruct

_FRAMEWORKS = {"numpy": "numpy", "torch": "torch", "jax": "jax", "jaxlib": "jax"}
_BASE_CLASSES = ("ndarray", "Tensor", "Array")
_MAX_STACKED_SIZE = 4096


def framework_of(cls: type) -> str | None:
    """The framework of an array class; our abstract arrays count as their backend's."""
    for base in cls.__mro__:
        package, _, rest = base.__module__.partition(".")
        if package == "shapespec" and rest.startswith(("shapes.", "run.")):
            package = rest.split(".")[1]
        if package in _FRAMEWORKS:
            return _FRAMEWORKS[package]
    return None


# A dry run adds a test for the host values that it has drawn. Their range says nothing.
drawn_tests: list[Callable[[object], bool]] = []


def is_spec(value: object) -> bool:
    return isinstance(value, ShapeDtypeStruct) or type(value).__name__ == "ShapeDtypeStruct"


def is_ours(value: object) -> bool:
    """Whether it is a spec, an abstract array, a dim or a stand-in for an unknown number."""
    return type(value).__module__.startswith("shapespec.")


def fits_class(value: object, expected: type | None, *, exact: bool) -> bool:
    """Specs and stand-ins fit the class they stand for. Unless `exact`, so do the arrays that
    frameworks pass in its place: NumPy's scalars, and NumPy's and JAX's arrays around `jit`."""
    if expected is None or isinstance(value, expected) or is_spec(value):
        return True
    wanted, found = framework_of(expected), framework_of(type(value))
    if is_ours(value):
        return wanted == found or (not exact and (wanted, found) == ("jax", "numpy"))
    if exact or expected.__name__.rpartition(".")[2] not in _BASE_CLASSES:
        return False
    if wanted == "numpy":
        return isinstance(value, np.generic) or _is_tracer(value)
    return wanted == "jax" and found in ("numpy", "jax")


def class_name(cls: type) -> str:
    framework = framework_of(cls)
    base = {"numpy": "numpy.ndarray", "torch": "torch.Tensor", "jax": "jax.Array"}
    if framework and (cls.__module__.startswith("shapespec.") or framework == "jax"):
        return base[framework]
    return f"{framework}.{cls.__name__}" if framework else cls.__name__


def device_of(array: Any) -> str | None:
    """None where the array has no device yet, as a spec or a tracer."""
    if is_spec(array) or _is_tracer(array):
        return None
    if isinstance(array, (int, float, complex)):
        return "cpu"
    framework = framework_of(type(array))
    if framework == "numpy":
        return "cpu"
    if framework == "jax":
        if is_ours(array):
            return None
        device = min(array.devices(), key=lambda device: device.id)
        return f"{device.platform.replace('gpu', 'cuda')}:{device.id}"
    device = getattr(array, "device", None)
    return None if device is None or str(device) == "meta" else str(device)


def fits_device(found: str | None, expected: str) -> bool:
    if found is None or found == expected:
        return True
    kind, _, index = found.partition(":")
    return kind == expected or (not index and expected == f"{kind}:0")


def value_range(array: Any) -> tuple[Any, Any] | None:
    """The least and greatest value. None if there are none, or they aren't known."""
    if type(array) is np.ndarray and array.dtype.kind in "iu" and array.size:
        return int(np.minimum.reduce(array, None)), int(np.maximum.reduce(array, None))
    if hasattr(type(array), "shapespec_value_range"):
        known: tuple[Any, Any] | None = array.shapespec_value_range()
        return known
    if is_spec(array) or _is_tracer(array) or is_ours(array):
        return None
    if isinstance(array, (int, float, complex)):
        return array.real, array.real
    framework = framework_of(type(array))
    if framework == "torch":
        return _tensor_range(array)
    if 0 in array.shape:
        return None
    if framework == "jax":
        with sys.modules["jax"].ensure_compile_time_eval():  # a constant inside `jit`
            return array.min().item(), array.max().item()
    values = array if isinstance(array, np.ndarray) else np.asarray(array)
    with np.errstate(invalid="ignore"):
        return values.min().item(), values.max().item()


def value_ranges(arrays: list[Any]) -> list[tuple[Any, Any] | None]:
    """`value_range` of arrays of one class, shape and dtype. Small ones are reduced together."""
    first, torch = arrays[0], sys.modules.get("torch")
    if type(first) is np.ndarray and 0 < first.size <= _MAX_STACKED_SIZE:
        rows = np.array(arrays).reshape(len(arrays), -1)
        ends = np.minimum.reduce(rows, 1), np.maximum.reduce(rows, 1)
    elif (
        len(arrays) > 2
        and torch is not None
        and type(first) is torch.Tensor
        and 0 < first.numel() <= _MAX_STACKED_SIZE
    ):
        ends = torch.stack(arrays).reshape(len(arrays), -1).aminmax(dim=1)
    else:
        return list(map(value_range, arrays))
    return list(zip(ends[0].tolist(), ends[1].tolist(), strict=True))


@cache
def torch_dtypes() -> list[tuple[Any, str]]:
    torch = sys.modules["torch"]
    found = {value for value in vars(torch).values() if type(value) is torch.dtype}
    return [(dtype, str(dtype).removeprefix("torch.")) for dtype in found]


def _tensor_range(tensor: Any) -> tuple[Any, Any] | None:
    torch = sys.modules["torch"]
    if is_compiling() or tensor.is_meta or type(tensor).__name__ == "FakeTensor":
        return None
    if tensor.numel() == 0:
        return None
    tensor = tensor.detach()
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has no min for these
        return value_range(tensor.cpu().numpy())
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    try:
        return tensor.min().item(), tensor.max().item()
    except RuntimeError as error:
        if "sparse" in str(tensor.layout):
            stored = tensor.to_sparse().coalesce().values().flatten()
            zeros = stored.new_zeros(int(stored.numel() < tensor.numel()))
            return _tensor_range(torch.cat([stored, zeros]))
        if "vmap" not in str(error):  # there, each example has values of its own
            raise
        return None


def _is_tracer(value: object) -> bool:
    core = sys.modules.get("jax.core")
    return core is not None and isinstance(value, core.Tracer)
