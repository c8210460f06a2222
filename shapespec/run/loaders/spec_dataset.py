"""`SpecDataset`: seeded random samples of a spec, for a job that has no data."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from shapespec.contracts.patterns import Pattern
from shapespec.contracts.structs import as_structs
from shapespec.core.dims import Dim, substitute, variables
from shapespec.core.dtypes import is_integer, to_torch_dtype
from shapespec.core.errors import ShapeSpecError, SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct, spec_of
from shapespec.core.trees import Path, format_path, leaves_with_paths, map_with_paths
from shapespec.report.settings import did_you_mean

_Range = tuple[int, int] | range
_MAX_ATTEMPTS = 1000
_EXTREME_ODDS = 8  # one draw in this many is the least value, and one the greatest


class SampleIndexError(ShapeSpecError, IndexError):
    """An index is past the end of a dataset."""


class SpecDataset:
    """A map-style dataset of `length` samples that fit a tree of specs.

    >>> ids = ShapeDtypeStruct((Dim("T", min=2, max=9),), "int64")
    >>> data = SpecDataset({"ids": ids}, 1000, ranges={"ids": range(50257)})
    >>> len(data[1]["ids"]), int(data[1]["ids"].max())
    (9, 50256)

    `ranges` holds the values of integer fields (0 and 1 by default) and `sizes` those of named
    dims (their bounds by default). Each is a `range`, or a pair with both ends included. A `Spec`,
    or a TypedDict or dataclass of them, brings its own ranges and bounds.
    """

    def __init__(
        self,
        sample_spec: object,
        length: int,
        *,
        ranges: Mapping[Any, _Range] | _Range | None = None,
        sizes: Mapping[str | Dim, _Range | int] | None = None,
        seed: int = 0,
        backend: Literal["numpy", "torch"] = "numpy",
    ) -> None:
        if str(backend) not in ("numpy", "torch"):
            raise SpecValueError(f'backend must be "numpy" or "torch", got {backend!r}')
        if not isinstance(sizes, Mapping | None):
            raise SpecTypeError(f"sizes maps names to sizes, got a {type(sizes).__name__}")
        exact = {str(name): size for name, size in (sizes or {}).items() if type(size) is int}
        declared = as_structs(sample_spec, fixed=exact)
        self.spec = spec_of(declared.tree)
        self._length, self._seed = _natural("length", length), _natural("seed", seed)
        self._backend = backend
        leaves = leaves_with_paths(self.spec)
        specs = {path: leaf for path, leaf in leaves if isinstance(leaf, ShapeDtypeStruct)}
        if not specs:
            raise SpecTypeError(
                'a sample spec needs an array, such as {"ids": ShapeDtypeStruct((128,), "int64")}'
            )
        self._patterns = {
            p: found for p, s in specs.items() if (found := declared.patterns.get(id(s)))
        }
        self._ranges = _field_ranges(specs, ranges)
        names = {name for pattern in self._patterns.values() for name in pattern.names}
        self._exact = {name: size for name, size in exact.items() if name in names}
        others = {
            name: size for name, size in (sizes or {}).items() if str(name) not in self._exact
        }
        self._sizes = _dim_sizes(specs, others)
        for name in sorted(
            names - {*self._sizes, *self._exact, *(n for n in names if n[0] == "*")}
        ):
            raise SpecValueError(f'{name} has no size; give one, as in sizes={{"{name}": 100}}')
        if backend == "torch":
            for spec in specs.values():
                to_torch_dtype(spec.dtype)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"SpecDataset({self.spec!r}, {self._length})"

    def __getitem__(self, index: int) -> Any:
        try:
            index = range(self._length)[operator.index(index)]
        except IndexError:
            raise SampleIndexError(f"no sample {index} among {self._length}") from None
        except TypeError:
            raise SpecTypeError(f"an index is an int, got {type(index).__name__}") from None
        rng = np.random.default_rng([self._seed, index])
        sizes = self._draw_sizes(rng, index)

        def sample(path: Path, leaf: object) -> Any:
            if not isinstance(leaf, ShapeDtypeStruct):
                return leaf
            shape = [int(substitute(size, sizes)) for size in leaf.shape]
            if min(shape, default=0) < 0:
                raise SpecValueError(f"{leaf} has a negative size where {sizes}")
            ends = self._ranges.get(path) or _declared_ends(self._patterns.get(path), sizes, leaf)
            values = _values(rng, index, shape, leaf.dtype, ends)
            return _as_tensor(values) if self._backend == "torch" else values

        return map_with_paths(sample, self.spec)

    def _draw_sizes(self, rng: np.random.Generator, index: int) -> dict[str, int]:
        """Conditions that tie several dims together are met by drawing again."""
        conditions = [each for pattern in self._patterns.values() for each in pattern.conditions]
        for attempt in range(_MAX_ATTEMPTS):
            sizes = self._exact | {
                name: options[_draw(rng, index + 2 * attempt, 0, len(options) - 1)]
                for name, options in self._sizes.items()
            }
            if all(condition.evaluate(sizes) for condition in conditions):
                return sizes
        raise SpecValueError("found no sizes that meet the spec's conditions; give narrower ones")


def _declared_ends(
    pattern: Pattern | None, sizes: dict[str, int], spec: ShapeDtypeStruct
) -> tuple[Any, Any] | None:
    """An open end lies 1 beyond the other, or at 0."""
    if pattern is None or not pattern.has_range:
        return (0, 1) if is_integer(spec.dtype) else None
    low, high = (end.evaluate(sizes) if end else None for end in (pattern.low, pattern.high))
    low = min(0, (high or 0) - 1) if low is None else low
    high = max(low, 0) + 1 if high is None else high
    return (math.ceil(low), math.floor(high)) if spec.dtype.kind in "iub" else (low, high)


def _draw(rng: np.random.Generator, index: int, low: int, high: int) -> int:
    """The first two samples have the two extremes, and so do many of the others."""
    choice = index if index < 2 else int(rng.integers(_EXTREME_ODDS))
    if choice < 2:
        return (low, high)[choice]
    return low + int(rng.integers(high - low, endpoint=True, dtype=np.uint64))


def _values(
    rng: np.random.Generator,
    index: int,
    shape: list[int],
    dtype: np.dtype[Any],
    ends: tuple[int, int] | None,
) -> np.ndarray[Any, Any]:
    if ends is None:
        if dtype.kind in "USO":
            return np.full(shape, "a", dtype)
        noise = rng.random(shape, np.float32)
        return np.asarray(noise < 0.5 if dtype.kind == "b" else noise).astype(dtype, copy=False)
    if not is_integer(dtype) and dtype.kind != "b":  # rounding must not leave the range
        return np.asarray(ends[0] + rng.uniform(0.01, 0.99, shape) * (ends[1] - ends[0])).astype(
            dtype
        )
    wide = np.int64 if ends[0] < 0 else np.uint64
    values = np.asarray(rng.integers(*ends, size=shape, dtype=wide, endpoint=True)).astype(dtype)
    if values.size == 1:
        values[...] = _draw(rng, index, *ends)
    elif values.size:  # at the front, so that they survive a truncating collator
        values.flat[0], values.flat[1] = ends[::-1] if index % 2 else ends
    return values


def _as_tensor(values: np.ndarray[Any, Any]) -> object:
    import torch

    if values.dtype.kind in "biufc" and values.dtype.isbuiltin == 1:
        return torch.from_numpy(values)
    return torch.from_numpy(values.astype(np.float32)).to(to_torch_dtype(values.dtype))


def _natural(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise SpecTypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 0:
        raise SpecValueError(f"{name} must not be negative, got {value}")
    return int(value)


def _ends(what: str, given: Any) -> tuple[int, int]:
    if isinstance(given, range) and given.step == 1:
        given = given.start, given.stop - 1
    try:
        if isinstance(given, range):
            raise TypeError
        low, high = map(operator.index, given)
    except (TypeError, ValueError):
        raise SpecTypeError(
            f"{what} is a pair (lowest, highest) of ints or a range with the step 1, got {given!r}"
        ) from None
    if low > high:
        raise SpecValueError(f"{what} is empty: {low}..{high}")
    return low, high


def _field_ranges(
    specs: dict[Path, ShapeDtypeStruct], given: object
) -> dict[Path, tuple[int, int]]:
    integers = [path for path, spec in specs.items() if is_integer(spec.dtype)]
    ranges: dict[Path, tuple[int, int]] = {}
    if given is None:
        return ranges
    for key, ends in (
        given.items() if isinstance(given, Mapping) else ((p, given) for p in integers)
    ):
        paths = [
            p for p in integers if key in (p, *p[-1:], format_path(p), format_path(p, "batch"))
        ]
        if not paths:
            hint = did_you_mean(str(key), [str(path[-1]) for path in integers if path])
            raise SpecValueError(f"ranges names {key!r}, which is no integer field{hint}")
        for path in paths:
            name, dtype = format_path(path, "sample"), specs[path].dtype
            low, high = ranges[path] = _ends(f"the range of {name}", ends)
            if dtype.kind in "iu" and not np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max:
                raise SpecValueError(f"{name} is {dtype}, which can't hold {low}..{high}")
    return ranges


def _dim_sizes(specs: dict[Path, ShapeDtypeStruct], given: Mapping[Any, Any]) -> dict[str, range]:
    declared: dict[str, list[Dim]] = {}
    for spec in specs.values():
        for dim in (dim for size in spec.shape for dim in variables(size)):
            declared.setdefault(str(dim), []).append(dim)
    limits = {str(name): ends for name, ends in given.items()}
    for name in limits.keys() - declared.keys():
        raise SpecValueError(f"sizes names {name!r}, which is no dim{did_you_mean(name, declared)}")
    sizes = {}
    for name, dims in declared.items():
        bounds = [dim.bounds for dim in dims]
        if name in limits:
            ends = limits[name]
            bounds.append(_ends(f"the size of {name}", (ends, ends) if type(ends) is int else ends))
        tops = [high for _, high in bounds if high is not None]
        if not tops:
            raise SpecValueError(
                f'{name} has no upper bound; use Dim("{name}", max=...) '
                f'or sizes={{"{name}": (1, 512)}}'
            )
        step = int(np.lcm.reduce([dim.multiple_of for dim in dims]))
        sizes[name] = range(-(-max(low for low, _ in bounds) // step) * step, min(tops) + 1, step)
        if not sizes[name]:
            raise SpecValueError(f"no size fits all the bounds of {name}")
    return sizes
