"""The `jax.Array` of a dry run: a type, a sharding and what is known of the values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np

from shapespec.core.errors import InconclusiveError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.run.jax import private
from shapespec.run.jax.drawing import draw
from shapespec.run.jax.jaxprs import Aval
from shapespec.run.jax.records import ArrayNode, Made, node_of
from shapespec.run.jax.sites import frame_outside_numpy
from shapespec.run.jax.values import Data, Span, Value, data_of, is_whole, span_of
from shapespec.run.kernel.learning import Carried
from shapespec.run.kernel.session import current_session

if TYPE_CHECKING:
    from shapespec.run.jax.memory import Shards

    _Base = Any
else:
    _Base = jax.Array


class AbstractArray(_Base):  # type: ignore[misc]
    # As slots, these also hide the read-only properties of the base class.
    __slots__ = ("__dict__", "__weakref__", "aval", "committed", "dtype", "shape", "sharding")
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        aval: Aval,
        sharding: jax.sharding.Sharding,
        value: Value | None = None,
        committed: bool = False,
    ) -> None:
        self.aval, self.sharding, self.known = aval, sharding, value
        self.shape: tuple[int, ...] = aval.shape
        self.dtype = aval.dtype
        self.committed = self._committed = committed
        self.sharding_is_guessed = False
        self.made: Made | None = None
        self.shards: Shards | None = None
        self.is_counted = True
        # See `lineage`.
        self.is_learnt = self.is_local = False
        self.original: tuple[object, tuple[int, ...]] = object(), self.shape
        self._deleted = False

    def stop_counting(self) -> None:
        self.is_counted = False
        if self.shards is not None:
            self.shards.release()
            self.shards = None

    __del__ = stop_counting

    def shapespec_value_range(self) -> Span | None:
        """The least and the greatest element, where they are known."""
        return span_of(self.known)

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    weak_type = property(lambda self: self.aval.weak_type)
    is_fully_addressable = property(lambda self: True)
    is_fully_replicated = property(lambda self: self.sharding.is_fully_replicated)
    format = property(lambda self: private.Format(None, self.sharding))

    @property
    def device(self) -> Any:
        devices = self.devices()
        return next(iter(devices)) if len(devices) == 1 else self.sharding

    @property
    def addressable_shards(self) -> list[Any]:
        return [
            private.Shard(device, self.sharding, self.shape, self._shard_on(device))
            for device in self.sharding.devices_indices_map(self.shape)
        ]

    global_shards = addressable_shards

    def addressable_data(self, index: int) -> AbstractArray:
        return self._shard_on(list(self.sharding.devices_indices_map(self.shape))[index])

    def _shard_on(self, device: jax.Device) -> AbstractArray:
        self.check_alive()
        data, shape = data_of(self.known), self.sharding.shard_shape(self.shape)
        index = self.sharding.devices_indices_map(self.shape)[device]
        value = None if data is None else Value(np.asarray(data[index]))
        aval = jax.core.ShapedArray(shape, self.dtype, weak_type=self.weak_type)
        return AbstractArray(aval, jax.sharding.SingleDeviceSharding(device), value, True)

    def devices(self) -> set[Any]:
        self.check_alive()
        return set(self.sharding.device_set)

    def platform(self) -> str:
        return str(next(iter(self.devices())).platform)

    def on_device_size_in_bytes(self) -> int:
        shard = math.prod(self.sharding.shard_shape(self.shape))
        return int(shard * self.dtype.itemsize * self.sharding.num_devices)

    def unsafe_buffer_pointer(self) -> int:
        return id(self)

    def delete(self) -> None:
        self._deleted, self.known = True, None
        self.stop_counting()

    def is_deleted(self) -> bool:
        return self._deleted

    def check_alive(self) -> None:
        if self._deleted:
            raise RuntimeError(f"Array has been deleted with shape={self.aval.str_short()}.")

    def block_until_ready(self) -> AbstractArray:
        self.check_alive()
        return self

    copy_to_host_async = check_alive

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        chunks = (self[start : start + 100] for start in range(0, self.shape[0], 100))
        return (row for chunk in chunks for row in jax.numpy.unstack(chunk))

    def _data(self) -> Data | None:
        self.check_alive()
        return data_of(self.known)

    def _spec(self) -> str:
        return str(ShapeDtypeStruct(self.shape, self.dtype))

    @property
    def node(self) -> ArrayNode:
        """What it is drawn from."""
        if self.made is None:
            self.made = ArrayNode(self.aval, self.known)
        self.made = node_of(self.made)
        return self.made

    def _values(self, how: str) -> Data:
        """Exact ones, or else drawn ones."""
        data, session = self._data(), current_session()
        if data is not None:
            return data
        if session is None:
            _has_no_values(self._spec())
        if self.is_learnt and self.shape:  # it may come back as a NumPy array
            session.events.emit(Carried("weights", True, is_sure=False))
            session.events.emit(Carried("state", True, is_sure=False))
        # Where JAX itself wants the values, it wants them for a shape.
        is_size = _jax_is_asking() and is_whole(self.dtype)
        return draw(session, self.node, "a size" if is_size else how, is_size=is_size)

    def __bool__(self) -> bool:
        private.check_bool(self)
        is_unknown = self._data() is None
        if is_unknown and frame_outside_numpy().f_code.co_filename == private.CHECKIFY_FILE:
            return False
        return bool(self._values("a branch"))

    def __float__(self) -> float:
        private.check_scalar(self)
        return float(self._values("float()").item())

    def __int__(self) -> int:
        private.check_scalar(self)
        return int(self._values("int()").item())

    def __complex__(self) -> complex:
        private.check_scalar(self)
        return complex(self._values("complex()").item())

    def __index__(self) -> int:
        private.check_integer(self)
        return int(self._values("an index").item())

    def item(self, *index: Any) -> Any:
        np.broadcast_to(0, self.shape).item(*index)  # raises where a real array does
        return self._values(".item()").item(*index)

    def tolist(self) -> Any:
        return self._values(".tolist()").tolist()

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> Data:
        view = self._values("a copy to NumPy").view()
        view.flags.writeable = False
        return np.asarray(view, dtype, copy=copy)

    def tobytes(self, order: Any = "C") -> bytes:
        return self.__array__().tobytes(order)

    def __dlpack__(self, **options: Any) -> Any:
        return np.array(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __format__(self, spec: str) -> str:
        data = self._data()
        if data is not None:
            return format(data if self.shape else data[()], spec)
        if self.shape:
            return format(str(self), spec) if not spec else format(np.empty(2), spec)
        return format(self._values("printing")[()], spec)

    def __str__(self) -> str:
        data = self._data()
        if data is not None:
            return str(data)
        return f"<unknown {self._spec()}>" if self.shape else format(self)

    def __repr__(self) -> str:
        data = data_of(self.known)
        shown = (
            f"<unknown {self._spec()}>" if data is None else np.array2string(data, separator=", ")
        )
        return f"Array({shown}, dtype={self.dtype.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._data()
        if data is not None:
            return jax.numpy.array, (np.array(data),)
        session = current_session()
        if session is not None:
            session.assume("an abstract array was pickled without its values")
        return _unpickled, (self.shape, self.dtype)


def _jax_is_asking() -> bool:
    code = frame_outside_numpy().f_code
    inside = code.co_filename.startswith(private.INTERNALS)
    return inside and code.co_name not in private.PLAIN_READERS


def unknown_array(aval: Any, sharding: Any = None) -> AbstractArray:
    if sharding is not None:
        return AbstractArray(aval, sharding, committed=True)
    return AbstractArray(aval, jax.sharding.SingleDeviceSharding(private.default_device()))


def _has_no_values(spec: object) -> NoReturn:
    raise InconclusiveError(f"the array {spec} was made in a dry run and has no values")


def _unpickled(shape: tuple[int, ...], dtype: object) -> AbstractArray:
    if current_session() is None:
        _has_no_values(ShapeDtypeStruct(shape, dtype))
    return unknown_array(jax.core.ShapedArray(shape, dtype))


def _as_operand(array: AbstractArray) -> Any:
    """After the run, as for a constant of a module that it imported, known values are real."""
    if current_session() is not None:
        return array
    data = array._data()
    if data is None:
        _has_no_values(array._spec())
    return private.typed_host_array(data, _type_of(array))


def _type_of(array: AbstractArray) -> object:
    if current_session() is None:  # the devices of its run may be gone
        return jax.core.ShapedArray(array.shape, array.dtype, weak_type=array.weak_type)
    if type(array.sharding) is jax.sharding.SingleDeviceSharding:  # which no type tells of
        return array.aval
    return private.with_sharding(array.aval, array.sharding)


private.register_array_type(AbstractArray, _type_of, _as_operand)
