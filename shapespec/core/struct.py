"""`ShapeDtypeStruct`, an array without its values."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shapespec.core.dtypes import KNOWN_SPELLINGS, canonical_dtype, dtype_name, to_torch_dtype
from shapespec.core.errors import InconclusiveError, SpecTypeError, SpecValueError
from shapespec.core.trees import is_array, map_leaves

if TYPE_CHECKING:
    from shapespec.core.dims import Dim

MAX_RANK = 64  # NumPy's limit
_PLAIN = False, None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ShapeDtypeStruct:
    """The shape and dtype of an array.

    >>> ShapeDtypeStruct((8, 128), "int32")
    int32[8, 128]

    JAX's `weak_type` and `sharding` are carried along, and take no part in equality.
    """

    __slots__ = ("__weakref__", "_of_jax", "dtype", "shape")

    shape: tuple[int | Dim, ...]
    dtype: np.dtype[Any]

    __array_ufunc__ = None  # so that `array == spec` is False, and no attempt to convert it

    def __init__(
        self,
        shape: Iterable[int | str | Dim],
        dtype: object = None,
        *,
        weak_type: bool = False,
        sharding: object = None,
    ) -> None:
        if weak_type or sharding is not None:
            _set_of_jax(self, (bool(weak_type), sharding))
        if type(shape) is tuple and len(shape) <= MAX_RANK:
            for size in shape:
                if type(size) is not int or size < 0:
                    shape = _normalised_shape(shape)
                    break
        else:
            shape = _normalised_shape(shape)
        _set_shape(self, shape)
        try:
            _set_dtype(self, KNOWN_SPELLINGS[dtype])
        except (KeyError, TypeError):
            _set_dtype(self, canonical_dtype(dtype))

    @classmethod
    def from_array(cls, array: Any) -> ShapeDtypeStruct:
        """The spec of any array, of jax's struct or of a meta tensor."""
        if not is_array(array):
            raise SpecTypeError(f"a {type(array).__name__} has no shape and dtype")
        return cls(tuple(array.shape), array.dtype, **jax_attributes(array))

    @property
    def weak_type(self) -> bool:
        """Whether it promotes as a Python number does."""
        return bool(getattr(self, "_of_jax", _PLAIN)[0])

    @property
    def sharding(self) -> Any:
        return getattr(self, "_of_jax", _PLAIN)[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | Dim:
        sizes: tuple[Any, ...] = self.shape
        product: int | Dim = math.prod(sizes)
        return product

    @property
    def nbytes(self) -> int | Dim:
        return self.size * self.dtype.itemsize

    def subs(
        self, mapping: Mapping[Any, Any] | None = None, /, **sizes: object
    ) -> ShapeDtypeStruct:
        """The spec with named dims replaced, as in `spec.subs(B=8)`. Other names stay."""
        shape = [n if isinstance(n, int) else n.subs(mapping, **sizes) for n in self.shape]
        return ShapeDtypeStruct(shape, self.dtype, **jax_attributes(self))

    def to_jax(self) -> Any:
        """The same as a `jax.ShapeDtypeStruct`, which some libraries insist on."""
        import jax

        return jax.ShapeDtypeStruct(
            self._concrete_shape("to_jax()"), self.dtype, **jax_attributes(self)
        )

    def to_torch(self) -> Any:
        """A tensor of this spec on torch's meta device."""
        import torch

        shape = self._concrete_shape("to_torch()")
        return torch.empty(shape, dtype=to_torch_dtype(self.dtype), device="meta")

    def _concrete_shape(self, needed_by: str) -> tuple[int, ...]:
        sizes = tuple(size for size in self.shape if isinstance(size, int))
        if len(sizes) != len(self.shape):
            raise SpecTypeError(f"{needed_by} needs sizes, but {self} has named dims")
        return sizes

    def __len__(self) -> int:
        if not self.shape:
            raise SpecTypeError(f"len() of the 0-d spec {self}")
        if not isinstance(self.shape[0], int):
            raise SpecTypeError(f"len() of {self} is not a number; use .shape[0]")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ShapeDtypeStruct):
            try:
                return self.shape == other.shape and (
                    self.dtype is other.dtype or self.dtype == other.dtype
                )
            except InconclusiveError:  # inside eval_shape; specs compare by their spelling
                return False
        return NotImplemented

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def __reduce__(self) -> tuple[Any, ...]:
        """A sharding names this process's devices, so it is not pickled."""
        cls = partial(type(self), weak_type=True) if self.weak_type else type(self)
        return cls, (self.shape, self.dtype)

    def __copy__(self) -> ShapeDtypeStruct:
        return self

    def __deepcopy__(self, memo: object) -> ShapeDtypeStruct:
        return self

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise SpecTypeError(f"{self} is a spec and holds no values, so it can't become an array")


# The slots' own setters get past the frozen `__setattr__` at half the cost of `object`'s.
_new = object.__new__
_set_shape = vars(ShapeDtypeStruct)["shape"].__set__
_set_dtype = vars(ShapeDtypeStruct)["dtype"].__set__
_set_of_jax = vars(ShapeDtypeStruct)["_of_jax"].__set__


def jax_attributes(array: Any) -> dict[str, Any]:
    """An array that is not committed to its device may still go anywhere, so it has no sharding."""
    cls: type = type(array)
    if not _has_jax_attributes(cls):
        return {}
    is_placed = getattr(array, "committed", True)
    sharding = getattr(array, "sharding", None) if is_placed else None
    return {"weak_type": array.weak_type, "sharding": sharding}


@lru_cache(maxsize=256)
def _has_jax_attributes(cls: type) -> bool:
    """A tracer has `full_lower`, and raises when it is asked for a placement."""
    return hasattr(cls, "weak_type") and not hasattr(cls, "full_lower")


def spec_of(tree: object) -> Any:
    """The same tree with each array replaced by its spec; other leaves pass through.

    A table, such as Arrow's, becomes a dict by column, with its rows as the first axis.

    >>> spec_of({"ids": np.zeros((2, 3), "int32"), "split": "train"})
    {'ids': int32[2, 3], 'split': 'train'}
    """
    if type(tree) is not dict and isinstance(tree, Mapping):
        return _of_table(tree) or map_leaves(_leaf_spec, tree)
    return map_leaves(_leaf_spec, tree)


def _leaf_spec(leaf: Any) -> object:
    if type(leaf) is np.ndarray and (dtype := KNOWN_SPELLINGS.get(leaf.dtype)) is not None:
        spec = _new(ShapeDtypeStruct)  # its shape needs no check
        _set_shape(spec, leaf.shape)
        _set_dtype(spec, dtype)
        return spec
    if type(leaf) is ShapeDtypeStruct:
        return leaf
    if type(leaf).__name__ == "ArrayImpl":  # JAX's, whose properties each ask its `aval`
        aval, sharding = leaf.aval, leaf.sharding if leaf.committed else None
        return ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)
    if is_array(leaf):
        return ShapeDtypeStruct(tuple(leaf.shape), leaf.dtype, **jax_attributes(leaf))
    columns = None if type(leaf).__module__ == "builtins" else _of_table(leaf)
    return leaf if columns is None else columns


def _of_table(value: object) -> object:
    from shapespec import integrations

    return integrations.answer_of_maker("spec_of", value)


def _normalised_shape(shape: Any) -> tuple[int | Dim, ...]:
    try:
        if isinstance(shape, (str, bytes, Mapping, Set)):
            raise TypeError
        sizes = tuple(islice(shape, MAX_RANK + 1))
    except TypeError:
        raise SpecTypeError(f"a shape is a sequence such as (8, 128), got {shape!r}") from None
    if len(sizes) > MAX_RANK:
        raise SpecValueError(f"a shape has at most {MAX_RANK} axes")
    return tuple([_normalised_size(size, axis) for axis, size in enumerate(sizes)])


def _normalised_size(size: Any, axis: int) -> int | Dim:
    if type(size) is not int:
        from shapespec.core.dims import Dim, own_size, parse_dim

        size = parse_dim(size) if isinstance(size, str) else own_size(size)
        if isinstance(size, Dim):
            return size
        try:
            if isinstance(size, bool) or "bool" in str(getattr(size, "dtype", "")):
                raise TypeError
            size = int(operator.index(size))
        except TypeError:
            raise SpecTypeError(
                f"axis {axis} must be an int or a named dim, got {type(size).__name__} {size!r}"
            ) from None
    if size < 0:
        raise SpecValueError(f"axis {axis} is negative ({size}); name a size that is not known")
    return int(size)
