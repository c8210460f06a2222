"""Calls of ufuncs, reductions, products and random draws."""

import operator

import numpy as np

from shapespec.shapes.numpy.families.random import DISTRIBUTIONS
from tests.shapes.numpy.calls import IN_PLACE, OPERATORS, case, given, in_place, simple
from tests.shapes.numpy.oracle import Size

UFUNCS = {u.__name__: u for u in vars(np).values() if isinstance(u, np.ufunc)}


@case(" ".join(name for name, ufunc in UFUNCS.items() if not ufunc.signature))
def ufunc(d, name):
    a = d.array(dtype=d.one("M8[s]", "m8[s]") if name == "isnat" else None)
    inputs = [a, *(d.operand(a.shape) for _ in range(UFUNCS[name].nin - 1))][:: d.one(1, -1)]
    outs = tuple(d.array(d.same(a.shape)) for _ in range(UFUNCS[name].nout))
    options = {"out": outs, "where": d.array(d.near(a.shape), "bool"), "dtype": d.dtype()}
    if any(type(x) is int for x in inputs):
        del options["where"]  # NumPy 2.4 crashes on np.greater(-1, unsigned, where=...)
    return given(*inputs, **{key: value for key, value in options.items() if d.rarely()})


@case("add", through=lambda a, b, apply: apply(a, b))
@case("ndarray.__eq__", through=lambda a, b, _: a == b)
@case("ndarray.__ne__", through=lambda a, b, _: a != b)
def operators(d, _):
    a = d.array()
    return given(*[a, d.operand(a.shape)][:: d.one(1, -1)], d.one(*OPERATORS))


@case("multiply", through=in_place)
def in_place_operators(d, _):
    a = d.array()
    return given(a, d.operand(a.shape), d.one(*IN_PLACE))


@case("power", through=operator.pow)
def power_operator(d, _):
    return given(d.array(), d.one(2, 0.5, -1, 1, 0, 3, 2.0))


@case("matmul vecdot matvec vecmat dot inner ndarray.dot vdot outer kron")
@case("linalg.matmul linalg.vecdot linalg.tensordot")
def product(d, name):
    a = d.array()
    inner = a.shape[-1:] + ((d.length(),) if name in ("matmul", "vecmat", "dot") else ())
    b = d.array(d.same(d.near(a.shape[:-2]) + inner) if name != "vdot" else d.same(a.shape))
    options = d.some(axis=d.axis(a), keepdims=True) if name == "vecdot" else {}
    return given(a, b, **options)


@case("tensordot")
def tensordot(d, _):
    a = d.array()
    axes = d.one(0, 1, 2, (d.good_axis(a), 0), ([0, 1], [1, 0]))
    return given(a, d.array(d.one(a.shape, a.shape[::-1], a.shape[-1:])), axes)


@case("einsum")
def einsum(d, _):
    text = d.one("ij,jk->ik", "bij,bjk", "...i,...i->...", "ii->i", "i...,i", "ji", "i,j", "ij->")
    sizes = {label: d.length() for label in "bijk."}
    terms = text.replace("...", ".").partition("->")[0].split(",")
    shapes = [d.same(tuple(d.one(*[sizes[c]] * 5, 1) for c in term)) for term in terms]
    if text == "ji" and d.flag():
        return given(d.array(shapes[0]), [1, 0], *d.one([], [[0]], [[..., 1, 0]]))
    return given(text, *map(d.array, shapes))


@case("cross")
def cross(d, _):
    shape = d.shape(1)
    a, b = d.array((*shape, 3), "float32"), d.array((*d.near(shape), d.one(3, 3, 4)), "int8")
    return given(a, b)


@case("convolve correlate")
def convolve(d, _):
    return given(d.array(ndim=1), d.array(ndim=1), **d.some(mode=d.one("full", "same", "valid")))


REDUCIBLE = [np.add, np.maximum, np.logical_or, np.multiply, np.subtract]


@case("ufunc.reduce")
def reduce(d, _):
    a = d.array()
    return given(d.one(*REDUCIBLE), a, **d.some(axis=d.axes(a), keepdims=True, initial=0))


simple("ufunc.accumulate", lambda d, a: given(d.one(*REDUCIBLE), a, **d.some(axis=d.axis(a))))
simple("ufunc.outer", lambda d, a: given(d.one(*REDUCIBLE, np.divmod), a, d.array()))


@case("ufunc.reduceat")
def reduceat(d, _):
    a, indices = d.array(), d.one([0, 1], [0], d.array((d.length(),), "int64", "zeros"))
    return given(np.add, a, indices, **d.some(axis=d.axis(a)))


@case("ufunc.at")
def at(d, _):
    a, indices = d.array(dtype="float32"), d.array(None, "int32", "zeros")
    return given(np.add, a, indices, d.array(d.near(indices.shape + a.shape[1:]), "float32"))


def with_methods(names):
    return " ".join(f"{n} ndarray.{n}" if hasattr(np.ndarray, n) else n for n in names.split())


@case(with_methods("sum prod nansum nanprod mean nanmean std var nanstd nanvar"))
def total(d, name):
    a = d.array()
    options = d.some(axis=d.axes(a), keepdims=True, where=d.array(d.near(a.shape), "bool"))
    if d.rarely():
        options["dtype"] = "float64"
    elif d.rarely() and "nan" not in name:
        options = {"axis": 0, "out": d.array(d.same(a.shape[1:]), "float64")}
    return given(a, **options, **d.some(ddof=1) if name[-3:] in ("std", "var") else {})


@case(with_methods("max min amax amin nanmax nanmin"))
def extreme(d, _):
    a = d.array()
    return given(a, **d.some(axis=d.axes(a), keepdims=True, initial=0))


simple(
    with_methods("any all ptp count_nonzero"),
    lambda d, a: given(a, **d.some(axis=d.axes(a), keepdims=True)),
)
simple(
    with_methods("argmax argmin nanargmax nanargmin median nanmedian"),
    lambda d, a: given(a, **d.some(axis=d.axis(a), keepdims=True)),
)


@case("percentile quantile nanpercentile nanquantile")
def quantile(d, _):
    a = d.array(dtype=d.one("float32", "int32", "float64"))
    return given(a, d.one(0.5, [0.1, 0.9]), **d.some(axis=d.axis(a), keepdims=True))


@case("average")
def average(d, _):
    a = d.array(tuple(n or 1 for n in d.shape()))
    weights = d.array(d.one(a.shape, a.shape[:1], (5,)), "float32", "ones")
    return given(a, **d.some(axis=d.axis(a), weights=weights, returned=True, keepdims=True))


simple(with_methods("trace diagonal"), lambda d, a: given(a, d.int(-3, 3), d.axis(a), d.axis(a)))
simple("trapezoid", lambda d, a: given(a, **d.some(x=d.array(a.shape[-1:], "float32"))))
simple(
    with_methods("cumsum cumprod nancumsum nancumprod"),
    lambda d, a: given(a, **d.some(axis=d.axis(a), dtype="float32")),
)
simple(
    "cumulative_sum cumulative_prod",
    lambda d, a: given(a, **d.some(axis=d.axis(a), include_initial=True)),
)
simple(
    "diff",
    lambda d, a: given(
        a, **d.some(n=d.int(0, 3), axis=d.axis(a), prepend=0, append=d.array(d.same(a.shape)))
    ),
)
simple("ediff1d", lambda d, a: given(a, **d.some(to_end=d.array(None, a.dtype), to_begin=[1, 2])))
simple("gradient", lambda d, a: given(a, **d.some(axis=d.axis(a), edge_order=2)), dtype="int32")
simple("cov corrcoef", lambda d, a: given(a, **d.some(y=d.array(a.shape), rowvar=False)))
simple(
    "apply_along_axis",
    lambda d, a: given(d.one(np.sum, np.cumsum, lambda row: np.outer(row, row)), d.axis(a), a),
)

simple("where", lambda d, a: given(a, *[d.operand(a.shape) for _ in range(d.one(2, 2, 2, 0))]))
simple("clip ndarray.clip", lambda d, a: given(a, d.operand(a.shape), d.one(None, 1, 2.5)))
simple("round around ndarray.round", lambda d, a: given(a, **d.some(decimals=d.int(-1, 2))))
simple("fix isposinf isneginf sinc i0 isreal iscomplex nan_to_num", lambda d, a: given(a))
simple("real imag angle ndarray.conj ndarray.conjugate", lambda d, a: given(a))
simple("unwrap", lambda d, a: given(a, **d.some(axis=d.axis(a))), dtype="float32")
simple("isclose allclose array_equal array_equiv", lambda d, a: given(a, d.operand(a.shape)))
simple("polyval", lambda d, a: given(d.array((d.int(1, 3),)), a))
simple("tril triu", lambda d, a: given(a, d.int(-1, 1)))
simple("interp", lambda d, a: given(a, d.array((3,), "float32"), d.array(d.same((3,)))))
simple(
    "select",
    lambda d, a: given([d.array(d.near(a.shape), "bool")] * 2, [a, d.operand(a.shape)]),
)
simple(
    "choose ndarray.choose",
    lambda d, a: given(d.array(d.near(a.shape), "int32", "zeros"), [a, d.array(d.near(a.shape))]),
)


@case(
    "linalg.inv linalg.cholesky linalg.matrix_power linalg.det linalg.slogdet linalg.eigh "
    "linalg.eigvalsh linalg.solve linalg.pinv linalg.svd linalg.qr "
    "linalg.matrix_norm linalg.matrix_rank linalg.svdvals linalg.matrix_transpose"
)
def matrices(d, name):
    side = d.int(1, 4)
    shape = (*d.shape(d.int(0, 1))[:1], side, d.one(side, side, d.int(1, 4)))
    a = d.array(shape[d.one(0, 0, 0, 0, 2) :], d.one("float32", "int32", "complex64"), "identity")
    return {
        "linalg.matrix_power": given(a, 2),
        "linalg.solve": given(a, d.array(d.one((side,), (side, 2), (5, 2)), "float64")),
        "linalg.svd": given(a, d.flag(), d.flag()),
        "linalg.qr": given(a, d.one("reduced", "complete", "r", "raw")),
    }.get(name, given(a))


simple(
    "linalg.norm linalg.vector_norm", lambda d, a: given(a, **d.some(axis=d.axis(a), keepdims=True))
)
simple(
    "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft",
    lambda d, a: given(a, **d.some(n=Size(d.length()), axis=d.good_axis(a))),
)
simple(
    "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn",
    lambda d, a: given(a, **d.one({}, {"axes": (1, 0)}, {"s": (4, Size(3)), "axes": (0, -1)})),
    ndim=2,
)
simple("fft.fftshift fft.ifftshift", lambda d, a: given(a, **d.some(axes=0)), ndim=2)
case("fft.fftfreq fft.rfftfreq")(lambda d, _: given(Size(d.length())))


def draws(names):
    owners = [np.random.Generator, np.random.RandomState]
    return " ".join(
        f"random.{owner.__name__}.{name}"
        for owner in owners
        for name in names.split()
        if hasattr(owner, name)
    )


@case(draws(" ".join(DISTRIBUTIONS)))
def distribution(d, name):
    shape = d.shape()
    names = DISTRIBUTIONS[name.rpartition(".")[2]].split()
    parameters = [d.one(1, d.array(d.near(shape), "int32", "ones")) for _ in names]
    return given(*parameters, **d.some(size=tuple(map(Size, shape))))


case(draws("rand randn"))(lambda d, _: given(*(d.size() for _ in range(d.int(0, 2)))))
case(draws("integers randint"))(
    lambda d, _: given(d.one(0, 1), d.size(), **d.some(size=d.sizes(), dtype=d.one("i4", "u1")))
)
case(draws("choice"))(
    lambda d, _: given(
        d.one(Size(d.length()), d.array((d.length(),)), d.array(ndim=2, dtype="float32")),
        **d.some(size=d.sizes(), replace=False),
    )
)
case(draws("permutation"))(lambda d, _: given(d.one(Size(d.length()), d.array(d.shape(2) or (2,)))))
case(draws("shuffle permuted"))(lambda d, _: given(d.array(d.shape(2) or (2,))))
case(draws("dirichlet"))(lambda d, _: given(d.array((3,), "float32", "ones"), d.sizes()))
case(draws("multinomial"))(lambda d, _: given(5, d.array((3,), "float64", "zeros"), d.sizes()))
