"""Comparing one call under eval_shape with the same call in real NumPy."""

import warnings
from dataclasses import dataclass

import numpy as np

from shapespec import Dim, InconclusiveError, ShapeDtypeStruct, ShapeSpecError, eval_shape
from shapespec.core.dims import depends_on_data, size_bounds, substitute
from shapespec.core.trees import is_array

DTYPES = ["float32", "int32", "float64", "int64", "bool", "uint8", "float16", "int8", "complex64"]
DTYPES += ["uint16", "uint64"]
OTHER_SIZES = {2: 7, 3: 11, 4: 8, 5: 13, 6: 12}


class Unknown:
    """An array argument: real for NumPy and a spec for us. `fill` keeps its values harmless."""

    def __init__(self, shape, dtype, fill="mixed"):
        self.shape, self.dtype, self.fill = tuple(shape), np.dtype(dtype), fill
        self.ndim = len(self.shape)

    def real(self, sizes):
        shape = tuple(sizes.get(n, n) for n in self.shape)
        if self.fill == "identity" and len(shape) > 1:
            return np.broadcast_to(np.eye(*shape[-2:]), shape).astype(self.dtype)
        if self.fill == "mixed":
            return np.random.default_rng(0).integers(0, 3, shape).astype(self.dtype)
        return np.full(shape, 0 if self.fill == "zeros" else 1, self.dtype)

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


class Size:
    """A size argument, which is a named dim where arrays have named dims."""

    def __init__(self, size):
        self.size = size

    def __repr__(self):
        return f"Size({self.size})"


@dataclass
class Call:
    func: object
    args: tuple
    kwargs: dict


class Draw:
    """Arguments that are mostly valid, from Hypothesis's source of randomness."""

    def __init__(self, random):
        self.random = random

    def one(self, *options):
        return options[self.random.randrange(len(options))]

    def int(self, low, high):
        return self.random.randint(low, high)

    def rarely(self):
        return self.int(0, 7) == 7

    def flag(self):
        return self.one(False, True)

    def length(self):
        return self.one(2, 3, 1, 4, 2, 3, 0, 6)

    def size(self):
        return -1 if self.rarely() and self.flag() else Size(self.length())

    def sizes(self):
        return self.size() if self.rarely() else tuple(self.size() for _ in range(self.int(0, 3)))

    def shape(self, ndim=None):
        wanted = self.one(2, 1, 3, 0) if ndim is None or self.rarely() else ndim
        return tuple(self.length() for _ in range(wanted))

    def dtype(self):
        return self.one(*DTYPES)

    def array(self, shape=None, dtype=None, fill="mixed", ndim=None):
        return Unknown(self.shape(ndim) if shape is None else shape, dtype or self.dtype(), fill)

    def near(self, shape):
        """The shape, or one that broadcasts to it, or rarely any."""
        if self.rarely():
            return self.shape()
        return tuple(self.one(n, n, n, 1) for n in shape[self.one(0, 0, 1, 2) :])

    def same(self, shape):
        return self.shape() if self.rarely() else shape

    def operand(self, shape):
        kind = self.int(0, 5)
        if kind == 4:
            return self.one(2, 0.5, True, 300, -1, 1j, np.float32(2), np.int64(2))
        array = self.array(self.near(shape))
        return array.real({}) if kind == 5 else array

    def axis(self, array):
        return self.int(-array.ndim - 1, array.ndim) if self.rarely() else self.good_axis(array)

    def good_axis(self, array):
        return self.int(-array.ndim, max(array.ndim - 1, 0))

    def axes(self, array):
        return self.one(None, self.axis(array), (self.axis(array), self.axis(array)), ())

    def some(self, **options):
        return {name: value for name, value in options.items() if self.flag()}


def _map(convert, value):
    if type(value) in (list, tuple):
        return type(value)(_map(convert, item) for item in value)
    if type(value) is dict:
        return {key: _map(convert, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*_map(convert, (value.start, value.stop, value.step)))
    return convert(value)


def _run_real(call, sizes):
    def real(value):
        if isinstance(value, Size):
            return sizes.get(value.size, value.size)
        if isinstance(value, Unknown):
            return value.real(sizes)
        return value.copy() if isinstance(value, np.ndarray) else value

    args, kwargs = _map(real, (call.args, call.kwargs))
    try:
        return call.func(*args, **kwargs)
    except Exception as error:
        return error


def _run_abstract(call, named):
    def size(n):
        return Dim(f"N{n}") if named and n > 1 else n

    specs = {}

    def collect(value):
        if isinstance(value, Unknown):
            specs[id(value)] = ShapeDtypeStruct(map(size, value.shape), value.dtype)

    def traced(arrays):
        def argument(value):
            return size(value.size) if isinstance(value, Size) else arrays.get(id(value), value)

        args, kwargs = _map(argument, (call.args, call.kwargs))
        return call.func(*args, **kwargs)

    _map(collect, (call.args, call.kwargs))
    try:
        return eval_shape(traced, specs)
    except Exception as error:
        return error


def _assert_fits(ours, real, names):
    if isinstance(real, (tuple, list)):
        assert type(ours) is type(real) and len(ours) == len(real), (ours, real)
        for pair in zip(ours, real, strict=True):
            _assert_fits(*pair, names)
    elif isinstance(ours, ShapeDtypeStruct):
        real = np.asarray(real)
        assert (ours.ndim, ours.dtype) == (real.ndim, real.dtype), (ours, real.dtype, real.shape)
        for size, expected in zip(ours.shape, real.shape, strict=True):
            size = substitute(size, names)
            assert isinstance(size, int) or depends_on_data(size), size
            assert size_bounds(size)[0] <= expected <= size_bounds(size)[1], (ours, real.shape)
    else:
        assert not is_array(real), (ours, real)
        assert (substitute(ours, names) if isinstance(ours, Dim) else ours) == real, (ours, real)


def _assert_agrees(ours, real, names, same_error):
    if not isinstance(real, Exception):
        if isinstance(ours, Exception):
            raise AssertionError(f"NumPy accepts it, we raise {ours!r}") from ours
        _assert_fits(ours, real, names)
    else:
        assert isinstance(ours, ShapeSpecError), f"NumPy raises {real!r}, we give {ours!r}"
        assert not isinstance(ours, InconclusiveError), f"NumPy raises {real!r}, we {ours!r}"
        kinds = [kind for kind in type(real).__mro__ if kind.__module__ == "builtins"]
        assert isinstance(ours, kinds[0]) or not same_error, f"NumPy raises {real!r}, we {ours!r}"


def compare(call, same_error=True):
    """Returns whether NumPy accepted the call, and whether we derived it for named dims."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        real, ours = _run_real(call, {}), _run_abstract(call, named=False)
        if isinstance(ours, InconclusiveError) and "depends on data" in str(ours):
            return False, False
        _assert_agrees(ours, real, {}, same_error)
        named = _run_abstract(call, named=True)
        if isinstance(named, InconclusiveError):
            return not isinstance(real, Exception), False
        runs = [(real, {n: n for n in OTHER_SIZES}), (_run_real(call, OTHER_SIZES), OTHER_SIZES)]
        if isinstance(named, Exception):  # then it must be wrong at some size
            runs.append((_run_real(call, {2: 5, 3: 7, 4: 9, 5: 11, 6: 13}), {}))
            assert isinstance(named, ShapeSpecError), repr(named)
            assert any(isinstance(run, Exception) for run, _ in runs), repr(named)
        else:
            for run, sizes in runs:
                names = {f"N{n}": size for n, size in sizes.items()}
                _assert_agrees(named, run, names, same_error)
    return not isinstance(real, Exception), not isinstance(named, Exception)
