"""Arrow's types as specs. Only a schema is read, and no row."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from shapespec.core.dims import Dim
from shapespec.core.struct import ShapeDtypeStruct

Shape = tuple[int | Dim, ...]


def columns_of(schema: Any, rows: int | None) -> dict[str, Any]:
    first = Dim("rows", min=0) if rows is None else rows
    return {field.name: spec_of_type(field.type, (first,), field.name) for field in schema}


def spec_of_type(kind: Any, shape: Shape, name: str) -> Any:
    """Each list is an axis, and a struct a dict. Text and other values are objects."""
    if isinstance(fixed := getattr(kind, "shape", None), list | tuple):  # a tensor
        sizes = [_ragged(name, len(shape)) if size is None else size for size in fixed]
        order = getattr(kind, "permutation", None) or range(len(sizes))
        item = kind.storage_type
        while hasattr(item, "value_field"):
            item = item.value_type
        return spec_of_type(item, (*shape, *(sizes[axis] for axis in order)), name)
    if hasattr(kind, "storage_type"):
        return spec_of_type(kind.storage_type, shape, name)
    if hasattr(kind, "key_field"):  # a map
        return ShapeDtypeStruct(shape, object)
    if hasattr(kind, "value_field"):
        size = getattr(kind, "list_size", None)
        axis = _ragged(name, len(shape)) if size is None else size
        return spec_of_type(kind.value_type, (*shape, axis), name)
    if hasattr(kind, "value_type"):  # dictionary or run-end encoded
        return spec_of_type(kind.value_type, shape, name)
    if str(kind).startswith("struct"):
        return {f.name: spec_of_type(f.type, shape, f"{name}_{f.name}") for f in kind}
    return ShapeDtypeStruct(shape, _dtype_of(kind))


def _ragged(column: str, axis: int) -> Dim:
    word = re.sub(r"^(?=\d)", "_", re.sub(r"\W", "_", column, flags=re.ASCII))
    return Dim(f"{word}_len{axis if axis > 1 else ''}", min=0)


def _dtype_of(kind: Any) -> object:
    text = str(kind)
    if text.startswith(("timestamp", "duration")):
        return f"{'datetime64' if text[0] == 't' else 'timedelta64'}[{kind.unit}]"
    names = {"halffloat": "float16", "float": "float32", "double": "float64"}
    return names.get(text) or (text if re.fullmatch(r"bool|u?int\d+", text) else np.dtype(object))
