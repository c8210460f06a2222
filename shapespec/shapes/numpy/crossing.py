"""Arrays that cross into torch or JAX. Each later operation is asked of that backend."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from shapespec.core.dims import Dim
from shapespec.core.dims.tracer import deciding, give_up
from shapespec.core.dtypes import canonical_dtype, to_torch_dtype
from shapespec.core.errors import InconclusiveError, as_ours
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import map_leaves
from shapespec.shapes.backends import load_backend
from shapespec.shapes.evaluation import evaluating, note_sampled, note_warning
from shapespec.shapes.numpy import call_sites
from shapespec.shapes.numpy.array import AbstractArray, AbstractNumber, Array, is_abstract
from shapespec.shapes.numpy.errors import NUMPY_ERRORS, needs_values
from shapespec.shapes.numpy.operands import as_array, map_arrays, one_element, parts_of
from shapespec.shapes.numpy.sizes import axis_index, product
from shapespec.shapes.numpy.symbols import symbol_of

MODULES = ("torch", "jax", "jax.numpy", "jax.nn", "jax.lax", "jax.random")
_TORCH_CONVERSIONS = ("from_numpy", "as_tensor", "asarray", "tensor")
_TORCH_CLASSES = ("Tensor", "BoolTensor", "DoubleTensor", "FloatTensor", "IntTensor", "LongTensor")
_TORCH_BUFFERS = ("zeros", "ones", "empty", "full")  # abstract at any size: they get written into
_TORCH_SIZED = ("arange", "eye", "linspace", "rand", "randint", "randn", "randperm")
_TORCH_CASTS = frozenset(
    ["bfloat16", "bool", "byte", "char", "double", "float", "half", "int", "long", "short"]
)
_TORCH_COPIES = frozenset(
    ["clone", "contiguous", "cpu", "cuda", "detach", "pin_memory", "share_memory_"]
)


def intercepted_names(module: ModuleType) -> list[str]:
    """The functions of a module that must notice our arrays and dims."""
    if module.__name__ == "torch":
        return [*_TORCH_CONVERSIONS, *_TORCH_CLASSES, *_TORCH_BUFFERS, *_TORCH_SIZED]
    if module.__name__ == "jax":
        return ["device_put"]
    members = vars(module).items()
    return [
        name for name, f in members if callable(f) and not isinstance(f, type) and name[0] != "_"
    ]


def call_for(module: str, name: str, real: Any) -> tuple[Callable[..., Any], bool]:
    """What runs in place of such a function, and whether it does so also for known arguments."""
    if module != "torch":
        return functools.partial(delegate, "jax", real), False
    if name in _TORCH_CONVERSIONS:
        return functools.partial(_to_torch, real), False

    def construct(*args: object, **kwargs: object) -> object:
        return getattr(sys.modules["torch"], name)(*args, **kwargs)

    def from_data_or_sizes(first: Any, *args: object, **kwargs: object) -> object:
        if as_array(first).shape and not args:
            return _to_torch(real, first, **kwargs)
        return delegate("torch", construct, first, *args, **kwargs)

    if name in _TORCH_CLASSES:
        return from_data_or_sizes, False
    return functools.partial(delegate, "torch", construct), name in _TORCH_BUFFERS


def _to_torch(
    convert: Callable[..., Any], data: object, *args: object, **options: object
) -> CrossedTensor:
    """A conversion keeps the shape, so this holds for every size."""
    options.pop("device", None)
    options.pop("pin_memory", None)
    try:
        source = as_array(data)
        if isinstance(data, CrossedTensor):
            example = sys.modules["torch"].ones(1, dtype=data.dtype)
        elif is_abstract(data):
            example = one_element(data)
        elif all(type(part) in (AbstractNumber, Dim) for part in parts_of([data])):
            example = [one_element(source).item() if source.shape else one_element(source)]
        else:
            example = one_element(source)
        dtype = convert(example, *args, **options).dtype
    except NUMPY_ERRORS as error:
        raise as_ours(error).with_traceback(None) from None
    return CrossedTensor(ShapeDtypeStruct(source.shape, canonical_dtype(dtype)))


def delegate(backend: str, func: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    specs: list[Any] = []

    def take(value: object) -> object:
        if not _is_plain(value):
            specs.append(_spec_for(value))
        return value

    map_arrays(take, (args, kwargs))

    def call(*arrays: object) -> Any:
        supply = iter(arrays)
        given = map_arrays(lambda x: _plain(x) if _is_plain(x) else next(supply), (args, kwargs))
        return func(*given[0], **given[1])

    try:
        with deciding(None), evaluating() as inner:
            found = load_backend(backend).eval_shape(call, tuple(specs), {})
    except InconclusiveError as error:
        give_up(error)
    for sampled in inner.sampled:
        note_sampled(*sampled)
    for note in inner.warnings:
        note_warning(note.code, note.message)
    kind = CrossedTensor if backend == "torch" else CrossedJaxArray
    return map_leaves(lambda x: kind(x) if isinstance(x, ShapeDtypeStruct) else x, found)


def _is_plain(value: Any) -> bool:
    """Known, or a float, whose value can't decide a shape."""
    number = type(value) is AbstractNumber and value.dtype.kind in "fc"
    return number or (is_abstract(value) and value.value is not None)


def _plain(value: Array) -> object:
    return one_element(value) if value.value is None else value.value


def _spec_for(value: Any) -> object:
    if type(value) is Dim:
        return value
    if not is_abstract(value):
        return value.spec
    symbol = symbol_of(value) if value.dtype.kind in "iu" else None
    return symbol if isinstance(symbol, (int, Dim)) else ShapeDtypeStruct(value.shape, value.dtype)


def _operators(apply: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(self: CrossedArray, *others: object) -> object:
        return delegate(self.backend, apply, self, *others)

    return forward, lambda self, other: delegate(self.backend, apply, other, self)


class CrossedArray:
    backend: str
    __array_ufunc__ = None  # NumPy's operators yield to ours

    def __init__(self, spec: ShapeDtypeStruct) -> None:
        self.spec, self.shape, self.ndim = spec, spec.shape, spec.ndim

    def as_numpy_array(self) -> Array:
        return AbstractArray(self.shape, self.spec.dtype)

    def _member(self, owner: Any, name: str) -> object:
        if name.startswith("_") or not hasattr(owner, name):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {name!r}")
        if not callable(getattr(owner, name)):
            return delegate(self.backend, operator.attrgetter(name), self)

        def method(array: object, *args: object, **kwargs: object) -> Any:
            return getattr(array, name)(*args, **kwargs)

        def in_place(*args: object, **kwargs: object) -> CrossedArray:
            spec = delegate(self.backend, method, self, *args, **kwargs).spec
            self.spec, self.shape, self.ndim = spec, spec.shape, spec.ndim
            return self

        return (
            in_place if name[-1] == "_" else functools.partial(delegate, self.backend, method, self)
        )

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __matmul__, __rmatmul__ = _operators(operator.matmul)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]
    __neg__, __invert__ = _operators(operator.neg)[0], _operators(operator.invert)[0]
    __abs__, __getitem__ = _operators(abs)[0], _operators(operator.getitem)[0]
    __iadd__, __isub__ = _operators(operator.iadd)[0], _operators(operator.isub)[0]
    __imul__, __itruediv__ = _operators(operator.imul)[0], _operators(operator.itruediv)[0]
    __setitem__ = _operators(operator.setitem)[0]
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self.as_numpy_array())

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        needs_values(f"a branch on {self!r}")

    def __array__(self, *_: object, **__: object) -> Any:
        needs_values(f"converting {self!r}")

    __index__ = __int__ = __float__ = __array__

    def item(self) -> object:
        return self.as_numpy_array().item()

    def __repr__(self) -> str:
        return f"{self.spec} in {self.backend}"

    def __format__(self, spec: str) -> str:
        return repr(self)


class CrossedTensor(CrossedArray):
    backend = "torch"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance(x, torch.Tensor)`. torch's C++ asks too, and must not be misled."""
        asked = call_sites.calls_isinstance(sys._getframe(1))
        return sys.modules["torch"].Tensor if asked else CrossedTensor

    @property
    def dtype(self) -> Any:
        return to_torch_dtype(self.spec.dtype)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_index(dim, self.ndim)]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> object:
        return product(self.shape)

    def numpy(self, *, force: bool = False) -> Array:
        return self.as_numpy_array()

    def __getattr__(self, name: str) -> Any:
        torch = sys.modules["torch"]
        if name in _TORCH_COPIES:
            return lambda *_, **__: self
        if name in _TORCH_CASTS:
            dtype = getattr(torch.empty(0), name)().dtype
            return lambda: CrossedTensor(ShapeDtypeStruct(self.shape, dtype))
        return self._member(torch.Tensor, name)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Any = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and type(args[0]) is not cls:
            give_up(InconclusiveError("unknown values are written into a real tensor"))
        return delegate("torch", func, *args, **(kwargs or {}))


class CrossedJaxArray(CrossedArray):
    backend = "jax"

    @property
    def dtype(self) -> Any:
        return self.spec.dtype

    @property
    def size(self) -> Any:
        return self.spec.size

    @property
    def at(self) -> _Updater:
        return _Updater(self)

    def __getattr__(self, name: str) -> Any:
        if name == "block_until_ready":
            return lambda: self
        return self._member(sys.modules["jax"].Array, name)


class _Updater:
    """`x.at[index].set(...)` and its like."""

    def __init__(self, array: CrossedJaxArray, index: Any = None) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: object) -> _Updater:
        return _Updater(self._array, index)

    def __getattr__(self, name: str) -> Any:
        def update(array: Any, index: object, *args: object, **kwargs: object) -> object:
            return getattr(array.at[index], name)(*args, **kwargs)

        return functools.partial(delegate, "jax", update, self._array, self._index)
