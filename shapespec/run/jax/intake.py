"""What is known of an argument, and which batch it came from."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from typing import Any

import jax
import numpy as np

from shapespec.core.errors import ShapeSpecError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import format_path, leaves_with_paths
from shapespec.run.jax import private, threefry
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.jax.records import ArrayNode, Made
from shapespec.run.jax.values import MAX_KNOWN_INTEGERS, Value, data_of, may_be_known, span_of
from shapespec.run.kernel.events import BatchOrigin
from shapespec.run.kernel.session import Session

_MAX_TAGS = 1024


class Intake:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._tags: dict[int, tuple[weakref.ref[Any], str, BatchOrigin]] = {}

    def tag_batch(self, batch: object, origin: BatchOrigin) -> None:
        try:
            leaves = leaves_with_paths(batch)
        except ShapeSpecError:
            return
        for path, leaf in leaves:
            name = format_path(path, "batch")
            if address := _address(leaf):
                if len(self._tags) >= _MAX_TAGS:
                    del self._tags[next(iter(self._tags))]
                self._tags.pop(address, None)
                self._tags[address] = weakref.ref(leaf), name, origin
            elif isinstance(leaf, AbstractArray) and (data := data_of(leaf.known)) is not None:
                leaf.known = Value(data, origin=_described(name, data, origin))

    def value_of(self, operand: object, name: str | None = None) -> Value | None:
        if type(operand) is AbstractArray:
            operand.check_alive()
            known = operand.known
            if name and known and not known.origin and _looks_like_ids(known.data):
                return dataclasses.replace(known, origin=_described(name, known.data))
            return known
        if isinstance(operand, private.KeyArray):
            words = data_of(self.value_of(private.key_data(operand)))
            packable = words is not None and may_be_known(jax.typeof(operand))
            return Value(threefry.pack(words)) if words is not None and packable else None
        aval = jax.typeof(operand)
        if not may_be_known(aval):
            return None
        # A script may refill its buffer. A whole dataset is too large to copy, and stays as it is.
        copy = aval.size <= MAX_KNOWN_INTEGERS
        data = np.asarray(operand).astype(aval.dtype, copy=copy)
        if data.dtype.kind not in "iu" or not isinstance(operand, np.ndarray) or not data.ndim:
            return Value(data)
        self.check_narrowing(operand, data.dtype)
        return Value(data, origin=self.origin_of(operand, name))

    def made_of(self, operand: object, value: Value | None = None) -> Made:
        """An argument for the record of a call. `value` is what `value_of` gave for it."""
        if type(operand) is AbstractArray:
            return operand.made or operand.node
        return ArrayNode(jax.typeof(operand), value or self.value_of(operand))

    def origin_of(self, array: Any, name: str | None = None) -> str | None:
        tag = self._tags.get(_address(array))
        if tag is not None and tag[0]() is not None:
            return _described(tag[1], array, tag[2])
        return _described(name, array) if name and array.size <= MAX_KNOWN_INTEGERS else None

    def check_narrowing(self, array: Any, dtype: Any) -> None:
        span = span_of(Value(array)) if array.dtype.itemsize > dtype.itemsize else None
        limits = np.iinfo(dtype)
        if span is not None and not limits.min <= span[0] <= span[1] <= limits.max:
            worst = span[1] if span[1] > limits.max else span[0]
            self._session.add(
                "warning",
                "narrowed-dtype",
                f"JAX narrows {array.dtype} to {dtype}, so the value {worst} wraps around",
                help="map the values into 32 bits, or turn jax_enable_x64 on",
            )


def _address(array: Any) -> int:
    """Where host data starts, which a reshaped view and a tensor's `.numpy()` share."""
    if isinstance(array, np.ndarray):
        return int(array.__array_interface__["data"][0])
    torch = sys.modules.get("torch")
    dense = torch is not None and type(array) is torch.Tensor and array.layout == torch.strided
    return int(array.data_ptr()) if dense else 0


def _looks_like_ids(data: Any) -> bool:
    return data is not None and data.dtype.kind in "iu" and 1 < data.size <= MAX_KNOWN_INTEGERS


def _described(name: str, array: Any, batch: BatchOrigin | None = None) -> str:
    text = f"{name}: {ShapeDtypeStruct(array.shape, array.dtype)}"
    span = span_of(Value(array))
    if span is not None:
        text += f", values {span[0]}..{span[1]}"
    return text if batch is None else f"{text}, in {batch}"
