"""The abstract array: a duck array that hands every operation to the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shapespec.core.dims import Dim
from shapespec.core.dims.tracer import give_up
from shapespec.core.dtypes import dtype_name
from shapespec.core.errors import InconclusiveError, SpecTypeError
from shapespec.shapes.numpy.errors import needs_values, unsupported

Size = int | Dim
Shape = tuple[Size, ...]
DType = np.dtype[Any]


class Calls(dict[Any, Callable[..., Any]]):
    """For each NumPy function, ufunc and `ndarray` method, what runs in its place."""

    make_missing: Callable[[Any], Callable[..., Any]]

    def __missing__(self, func: Callable[..., object]) -> Callable[..., Any]:
        return self.make_missing(func)


CALLS = Calls()
NDARRAY = dict(vars(np.ndarray))
UFUNC_METHODS = vars(np.ufunc)


class Storage:
    """What an array shares with its views."""

    writes = 0
    lost = False  # unknown values were written over the known ones
    read_only = False
    borrowed = False  # the values belong to the caller and must not change
    external = False  # a real array that is still read directly, so it can't become unknown


def _method(func: Callable[..., object]) -> Callable[..., Any]:
    def method(*args: object, **kwargs: object) -> Any:
        return CALLS[func](*args, **kwargs)

    vars(method)["rule_of"] = func
    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], ...]:
    def forward(self: Any, other: object) -> Any:
        if type(other) is not AbstractArray and getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return CALLS[ufunc](self, other)

    def reflected(self: Any, other: object) -> Any:
        return CALLS[ufunc](other, self)

    def in_place(self: Any, other: object) -> Any:
        return CALLS[ufunc](self, other, out=self) if self.mutable else NotImplemented

    return forward, reflected, in_place


def _conversion(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def method(self: AbstractArray) -> Any:
        if self.value is not None:
            return convert(self.value)
        if self.shape:
            raise SpecTypeError(f"only a 0-d array converts to a Python scalar, not {self!r}")
        needs_values(f"{convert.__name__}() of {self!r}")

    return method


class AbstractArray:
    """A shape and a dtype. One that was made from known values, and is small, keeps them."""

    held: Any = None
    storage: Storage | None = None
    origin: Any = None  # equal for masks that are known to hold the same values
    sliced_from: tuple[AbstractArray, tuple[Any, ...]] | None = None
    span: tuple[Size, Size] | None = None  # the least and greatest that an element may be
    elements: tuple[Size, ...] | None = None  # of a vector of sizes, such as `np.array(x.shape)`
    mutable = True

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self._shape, self.dtype = shape, dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: object) -> None:
        reshaped = self.reshape(shape)
        self._shape, self.held, self.origin = reshaped.shape, reshaped.held, None
        self.sliced_from = None

    @property
    def value(self) -> Any:
        """The real array, or None if it is not known."""
        return None if self.storage is not None and self.storage.lost else self.held

    def shared_storage(self) -> Storage:
        if self.storage is None:
            self.storage = Storage()
        return self.storage

    def viewed_as(self, shape: Shape, dtype: DType | None = None) -> AbstractArray:
        view = AbstractArray(shape, self.dtype if dtype is None else dtype)
        view.storage = self.storage or self.shared_storage()
        return view

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, np.ndarray)` takes the branch that real data would."""
        return np.ndarray

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Size:
        sizes: tuple[Any, ...] = self._shape
        product: Size = math.prod(sizes)
        return product

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> tuple[Any, ...]:
        if self.value is not None:
            return tuple(self.value.strides)
        return tuple(AbstractNumber((), np.dtype(int)) for _ in self._shape)

    @property
    def flat(self) -> Any:
        return self.viewed_as((self.size,)) if self.value is None else self.value.flat

    device = "cpu"
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real = property(_method(np.real))
    imag = property(_method(np.imag))

    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    argpartition, argsort = _method(np.argpartition), _method(np.argsort)
    choose, clip = _method(np.choose), _method(NDARRAY["clip"])
    conj = conjugate = _method(NDARRAY["conjugate"])
    cumprod, cumsum = _method(np.cumprod), _method(np.cumsum)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    dot, nonzero = _method(np.dot), _method(np.nonzero)
    max, min = _method(np.max), _method(np.min)
    mean, std, var = _method(np.mean), _method(np.std), _method(np.var)
    prod, sum = _method(np.prod), _method(np.sum)
    put, take = _method(NDARRAY["put"]), _method(np.take)
    ravel, flatten = _method(np.ravel), _method(NDARRAY["flatten"])
    repeat, round = _method(np.repeat), _method(np.round)
    searchsorted = _method(np.searchsorted)
    squeeze, swapaxes = _method(np.squeeze), _method(np.swapaxes)
    astype, view = _method(NDARRAY["astype"]), _method(NDARRAY["view"])
    compress, copy = _method(NDARRAY["compress"]), _method(NDARRAY["copy"])
    fill, item = _method(NDARRAY["fill"]), _method(NDARRAY["item"])
    partition, sort = _method(NDARRAY["partition"]), _method(NDARRAY["sort"])
    reshape, transpose = _method(NDARRAY["reshape"]), _method(NDARRAY["transpose"])
    tolist = _method(NDARRAY["tolist"])
    __getitem__ = _method(NDARRAY["__getitem__"])
    __setitem__ = _method(NDARRAY["__setitem__"])

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __rpow__, __ipow__ = _operators(np.power)[1:]
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __lt__, __le__ = _operators(np.less)[0], _operators(np.less_equal)[0]
    __gt__, __ge__ = _operators(np.greater)[0], _operators(np.greater_equal)[0]
    __eq__, __ne__ = _method(NDARRAY["__eq__"]), _method(NDARRAY["__ne__"])
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)
    __int__, __float__, __complex__ = _conversion(int), _conversion(float), _conversion(complex)

    def __pow__(self, power: object) -> Any:
        if type(power) is int and power == 2 and self.mutable and self.dtype.kind != "O":
            return CALLS[np.square](self)  # as NumPy does; it differs from `power` for bools
        return CALLS[np.power](self, power)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> Any:
        if method == "__call__":
            return CALLS[ufunc](*inputs, **kwargs)
        return CALLS[UFUNC_METHODS[method]](ufunc, *inputs, **kwargs)

    def __array_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Any:
        return CALLS[func](*args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.value is None:
            needs_values(f"code that converts {self!r} to a real array")
        return np.array(self.value, dtype, copy=copy)

    @property
    def __array_interface__(self) -> Any:
        if self.value is None:
            needs_values(f"code that converts {self!r} to a real array")
        return self.value.__array_interface__

    def __dlpack__(self, **options: object) -> Any:
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.__array__().__dlpack_device__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in NDARRAY:
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if self.value is None:
            unsupported(f"numpy.ndarray.{name}")
        return getattr(self.value, name)

    def __len__(self) -> int:
        if not self._shape:
            raise SpecTypeError("len() of unsized object")
        if isinstance(self._shape[0], Dim):
            give_up(InconclusiveError(f"len() of {self!r} is not a plain int; use .shape[0]"))
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self._shape:
            raise SpecTypeError("iteration over a 0-d array")
        if isinstance(self._shape[0], Dim):
            give_up(InconclusiveError(f"a loop over {self!r} needs a fixed size of its first axis"))
        return map(self.__getitem__, range(self._shape[0]))

    def __contains__(self, element: object) -> bool:
        return bool((self == element).any())

    def __bool__(self) -> bool:
        return bool(CALLS[NDARRAY["__bool__"]](self))

    def __index__(self) -> int:
        if self._shape or self.dtype.kind not in "iu":
            raise SpecTypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self)

    def __copy__(self, memo: object = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: object) -> Any:
        if self.value is None:
            needs_values(f"pickling {self!r}")
        return self.value.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self._shape))}]"

    def __str__(self) -> str:
        return repr(self) if self.value is None else str(self.value)

    def __format__(self, spec: str) -> str:
        return repr(self) if self.value is None else format(self.value, spec)


class AbstractScalar(AbstractArray):
    """A NumPy scalar. `symbol` is its value in terms of dims, where that is known."""

    symbol: Any = None
    mutable = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def __int__(self) -> int:
        if self.held is not None or isinstance(self.symbol, (int, Dim)):
            return int(self.symbol if self.held is None else self.held)
        needs_values(f"int() of {self!r}")

    def __hash__(self) -> int:
        needs_values(f"using {self!r} as a key")

    def __ceil__(self) -> Any:
        return CALLS[np.ceil](self).astype(int).item()

    def __floor__(self) -> Any:
        return CALLS[np.floor](self).astype(int).item()

    def __round__(self, digits: int | None = None) -> Any:
        return AbstractNumber((), np.dtype(int)) if digits is None else self


def _as_in_python(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    def forward(*operands: object) -> Any:
        if not all(type(x) in (AbstractNumber, Dim, *PYTHON_NUMBERS) for x in operands):
            return CALLS[ufunc](*operands)
        if ufunc in (np.add, np.subtract, np.multiply, np.negative):  # True + True is 2
            operands = tuple(map(_without_bool, operands))
        return CALLS[ufunc](*operands).item()

    return forward, lambda self, other: forward(other, self)


def _without_bool(number: object) -> object:
    if type(number) is bool:
        return int(number)
    return AbstractNumber((), np.dtype(int)) if isinstance(number, bool) else number


PYTHON_NUMBERS = (bool, int, float, complex)
PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


class AbstractNumber(AbstractScalar):
    """A Python number, which takes the dtype of the array that it meets."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return PYTHON_TYPES.get(self.dtype.kind, object)

    __add__, __radd__ = _as_in_python(np.add)
    __sub__, __rsub__ = _as_in_python(np.subtract)
    __mul__, __rmul__ = _as_in_python(np.multiply)
    __truediv__, __rtruediv__ = _as_in_python(np.divide)
    __floordiv__, __rfloordiv__ = _as_in_python(np.floor_divide)
    __mod__, __rmod__ = _as_in_python(np.remainder)
    __neg__, __abs__ = _as_in_python(np.negative)[0], _as_in_python(np.absolute)[0]
    __rpow__ = _as_in_python(np.power)[1]

    def __pow__(self, power: Any) -> Any:
        negative = type(power) is int and power < 0
        return _as_in_python(np.power)[0](self, float(power) if negative else power)


Array = AbstractArray


def result(shape: Shape, dtype: DType) -> Array:
    """An array, or a scalar in place of a 0-d one, as most of NumPy returns."""
    return AbstractArray(shape, dtype) if shape else AbstractScalar(shape, dtype)


def scalar_of(
    symbol: object, dtype: Any = int, kind: type[AbstractScalar] = AbstractScalar
) -> Array:
    scalar = kind((), np.dtype(dtype))
    scalar.symbol = symbol
    return scalar


def is_abstract(value: object) -> bool:
    return issubclass(type(value), AbstractArray)


def read_only(shape: Shape, dtype: DType) -> Array:
    array = AbstractArray(shape, dtype)
    array.shared_storage().read_only = True
    return array


def overwrite(target: Array) -> None:
    """Note that unknown values are written into an array."""
    if not target.mutable:
        raise TypeError(f"a NumPy scalar ({target.dtype}) does not support assignment")
    storage = target.shared_storage()
    if storage.read_only:
        raise ValueError("assignment destination is read-only")
    if storage.external:
        give_up(
            InconclusiveError(
                f"unknown values are written into a real {target!r} that was made outside the "
                "function; make it inside, or pass it as an argument"
            )
        )
    storage.lost = True
    storage.writes += 1
