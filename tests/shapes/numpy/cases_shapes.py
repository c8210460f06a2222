"""Calls that make, index, reshape, join and search arrays."""

import io
import operator

import numpy as np

from tests.shapes.numpy.calls import assigned, case, given, simple
from tests.shapes.numpy.cases_math import with_methods
from tests.shapes.numpy.oracle import Size

REAL_TABLE = np.ones((5, 2))

case("zeros ones empty")(lambda d, _: given(d.sizes(), **d.some(dtype=d.dtype())))
case("full")(lambda d, _: given(d.sizes(), d.operand(()), **d.some(dtype="float32")))
simple(
    "zeros_like ones_like empty_like",
    lambda d, a: given(a, **d.some(dtype=d.dtype(), shape=d.sizes())),
)
simple("full_like", lambda d, a: given(a, d.one(1, 0.5, d.array(d.near(a.shape)))))
case("arange")(
    lambda d, _: given(
        *d.one([d.size()], [d.int(-2, 3), d.size()], [d.size(), d.size(), d.one(2, -1, -2, 3)]),
        **d.some(dtype=d.one("int32", "float32")),
    )
)
simple(
    "linspace logspace geomspace",
    lambda d, a: given(d.one(a, 1), 2.0, d.size(), **d.some(axis=d.int(-1, 1), endpoint=False)),
    fill="ones",
)
case("eye tri")(lambda d, _: given(d.size(), **d.some(M=d.size(), k=1, dtype=d.dtype())))
case("identity diag_indices hanning hamming blackman bartlett")(lambda d, _: given(d.size()))
case("kaiser")(lambda d, _: given(d.size(), 2.0))
case("indices")(lambda d, _: given(tuple(map(Size, d.shape())), **d.some(sparse=True)))
case("tril_indices triu_indices")(
    lambda d, _: given(Size(d.length()), d.int(-4, 4), **d.some(m=Size(d.length())))
)
simple("meshgrid", lambda d, a: given(a, d.array(), **d.some(sparse=True, indexing="ij")))
simple("vander", lambda d, a: given(a, **d.some(N=d.size())), ndim=1)
simple("diag diagflat", lambda d, a: given(a, d.int(-3, 3)))


@case("memmap")
def memmap(d, _):
    options = d.some(offset=d.one(0, 2), shape=(Size(d.int(1, 4)), d.one(2, 10**6)))
    return given(__file__, d.one("uint8", "uint16", "int32"), d.one("r", "c"), **options)


@case("array asarray asanyarray asarray_chkfinite ascontiguousarray asfortranarray require")
def conversion(d, name):
    a = d.array()
    data = d.one(a, a, [a, d.array(d.same(a.shape))], [[a], [a]], [Size(2), 0.5], Size(3))
    options = d.some(ndmin=2) if name == "array" else {}
    dtype = d.one("float32", "complex64", "bool", str if data is a else None)
    return given(data, **d.some(dtype=dtype), **options)


simple("astype ndarray.astype", lambda d, a: given(a, d.dtype(), **d.some(copy=False)))
simple("ndarray.astype", lambda d, a: given(a, d.dtype(), casting=d.one("safe", "same_kind")))
simple("ndarray.view", lambda d, a: given(a, d.dtype()))
simple("ndarray.item", lambda d, a: given(a, *d.one([], [], [d.int(-3, 3)], [0, 1])), dtype="f8")
simple("ndarray.tolist", lambda d, a: given(a), dtype="float64")
simple(with_methods("copy ravel nonzero") + " ndarray.flatten", lambda d, a: given(a))
simple("shape ndim size iscomplexobj isrealobj common_type", lambda d, a: given(a))
simple("size", lambda d, a: given(a, d.good_axis(a)), shape=(2, 3))
simple("result_type", lambda d, a: given(a, d.operand(())))
simple("can_cast", lambda d, a: given(a, d.dtype()))
simple("save savez savez_compressed", lambda d, a: given(io.BytesIO(), a))
simple("savetxt", lambda d, a: given(io.StringIO(), a), shape=(2, 3))
case("ndarray.__bool__", through=lambda a: bool(a) if a.ndim else bool(a.size))(
    lambda d, _: given(d.array(d.one((), (2,), (1, 3), (0,))))
)


def index_part(d, size):
    kind = d.int(0, 11)
    if kind < 4:
        ends = [d.one(None, None, d.int(-5, 5), Size(d.length())) for _ in range(2)]
        return slice(*ends, d.one(None, None, 1, 2, -1, -3))
    if kind < 6:
        return d.int(-size - 1, size)
    return d.one(
        None,
        ...,
        d.array(d.one((2,), (2, 1), (), (3,), (0,)), d.one("int32", "uint8", "int64"), "zeros"),
        d.array((2,), d.one("int64", "int64", "float32"), "zeros"),
        d.array(d.one((size,), (size,), (size, 2), ()), "bool", "ones"),
        d.one([0, 1], [], [[0], [-1]], True, np.arange(size) > 0, 0.5, np.int64(0)),
    )


def index(d, a):
    parts = tuple(index_part(d, size) for size in (*a.shape, 2)[: d.int(0, a.ndim + d.rarely())])
    if d.rarely():
        return d.array(a.shape, "bool")
    return parts[0] if len(parts) == 1 and d.flag() else parts


@case("ndarray.__getitem__", through=operator.getitem)
def getitem(d, _):
    a = d.array()
    return given(a, index(d, a))


@case("ndarray.__getitem__", through=lambda ids: REAL_TABLE[ids, ::-1])
def getitem_of_a_real_array(d, _):
    return given(d.one(d.array(None, "int32"), slice(Size(d.length())), d.array((5,), "bool")))


@case("ndarray.__setitem__", through=assigned)
def setitem(d, _):
    a = d.array()
    value = d.one(1, 0.5, 300, d.array((), "int8"), d.array(d.near(a.shape[1:]), "int8"))
    return given(a, index(d, a), value)


def indices(d, shape=None):
    return d.array(shape, d.one("int64", "int32", "uint8"), "zeros")


simple(
    "take ndarray.take",
    lambda d, a: given(a, d.one(indices(d), [0, 2], -2), **d.some(axis=d.axis(a), mode="clip")),
)
simple("take_along_axis", lambda d, a: given(a, indices(d, d.near(a.shape)), d.axis(a)))
simple(
    "put_along_axis",
    lambda d, a: given(a, indices(d, d.same(a.shape)), d.array(d.near(a.shape)), d.axis(a)),
)
simple("put ndarray.put", lambda d, a: given(a, d.one(indices(d), [0, 4]), 1))
simple("putmask place", lambda d, a: given(a, d.array(d.same(a.shape), "bool"), d.one(1, [1, 0])))
simple("copyto", lambda d, a: given(a, d.operand(a.shape)))
simple("ndarray.fill fill_diagonal", lambda d, a: given(a, d.one(1, d.array((), "int8"))))
simple("compress", lambda d, a: given(d.array((2,), "bool"), a, **d.some(axis=0)), shape=(2, 3))
simple("ndarray.compress", lambda d, a: given(a, [True, False, d.flag()], **d.some(axis=d.axis(a))))
simple("extract", lambda d, a: given(d.array(a.shape), a))
simple("ix_", lambda d, a: given(a, d.array((d.length(),), "bool"), [0]), ndim=1, dtype="int64")
case("unravel_index")(lambda d, _: given(indices(d), (Size(3), 2)))
case("ravel_multi_index")(lambda d, _: given((indices(d, (2,)), indices(d)), (Size(3), 2)))


@case("reshape ndarray.reshape")
def reshape(d, name):
    a = d.array()
    sizes = tuple(map(Size, a.shape))
    shape = d.one(-1, (-1, *sizes[1:]), sizes[::-1], (-1, 2), (1, *sizes), d.sizes(), (-1, -1))
    spread = name != "reshape" and shape and type(shape) is tuple and d.flag()
    return given(a, *shape) if spread else given(a, shape)


simple("resize broadcast_to", lambda d, a: given(a, d.one(d.sizes(), (2, *map(Size, a.shape)))))
simple(
    with_methods("transpose"),
    lambda d, a: given(a, *d.one([], [tuple(range(a.ndim))[::-1]], [(d.axis(a), d.axis(a))])),
)
simple(with_methods("swapaxes moveaxis rollaxis"), lambda d, a: given(a, d.axis(a), d.axis(a)))
simple("moveaxis", lambda d, a: given(a, (0, -1), (d.axis(a), d.axis(a))), ndim=3)
simple("matrix_transpose atleast_1d atleast_2d atleast_3d fliplr flipud", lambda d, a: given(a))
simple(with_methods("squeeze flip"), lambda d, a: given(a, d.axes(a)))
simple("expand_dims", lambda d, a: given(a, d.one(d.axis(a), (0, -1), (1, 4))))
simple("broadcast_arrays", lambda d, a: given(a, d.array(d.near(a.shape))))
simple("broadcast_shapes", lambda d, a: given(*(tuple(map(Size, d.near(a.shape))) for _ in "ab")))
simple("roll", lambda d, a: given(a, d.size(), **d.some(axis=d.axis(a))))
simple("rot90", lambda d, a: given(a, d.int(-2, 3), **d.some(axes=(d.axis(a), d.axis(a)))))
simple(
    "lib.stride_tricks.sliding_window_view",
    lambda d, a: given(a, *d.one([Size(d.length()), d.axis(a)], [(1, 1)], [(2, 1), (0, 0)])),
)
simple("lib.stride_tricks.as_strided", lambda d, a: given(a, (Size(2), 1), (0, 0)), shape=(3,))
simple("packbits", lambda d, a: given(a, **d.some(axis=d.axis(a))))
simple("unpackbits", lambda d, a: given(a, **d.some(axis=d.axis(a), count=5)), dtype="uint8")


@case("concatenate stack vstack hstack dstack column_stack")
def join(d, name):
    a = d.array()
    other = d.one(a.shape, a.shape, (d.length(), *a.shape[1:]), d.shape())
    arrays = d.one([a, d.array(other)], (a, d.array(other).real({}), a), [a], d.array(ndim=3))
    options = d.some(axis=d.axis(a)) if name in ("concatenate", "stack") else {}
    if name != "column_stack" and d.rarely():
        options["dtype"] = d.dtype()
    return given(arrays, **options)


simple("concatenate", lambda d, a: given([a, d.operand(())], axis=None))
simple("append", lambda d, a: given(a, d.operand(a.shape), **d.some(axis=d.axis(a))))
simple("block", lambda d, a: given(d.one([a, a], [[a, a], [a, a]], [[a], [d.array()]], [a, [a]])))
case("r_", through=lambda *key: np.r_[key])(
    lambda d, _: given(d.array(ndim=1), d.one(0, 0.5, [1], slice(1, Size(3))))
)
case("c_", through=lambda *key: np.c_[key])(
    lambda d, _: given(d.array((3,)), d.array(d.same((3, d.length()))))
)


def cuts(d):
    return d.one(1, 2, 3, [1], [Size(2), -1], [3, 1, 9], [])


simple("split array_split", lambda d, a: given(a, cuts(d), d.axis(a)))
simple("vsplit hsplit dsplit", lambda d, a: given(a, cuts(d)))
simple("unstack", lambda d, a: given(a, axis=d.axis(a)))
simple("tile", lambda d, a: given(a, tuple(Size(d.length()) for _ in range(d.int(0, 3)))))
simple(
    with_methods("repeat"),
    lambda d, a: given(
        a, d.one(d.size(), [2], [1, 2], d.array(a.shape[:1], "int64")), **d.some(axis=d.axis(a))
    ),
)
simple(
    "pad",
    lambda d, a: given(
        a,
        d.one(d.size(), (1, Size(2)), [(0, Size(3))] * a.ndim, ((1,), (2,)), [(1, 2)], 0.5, 0),
        **d.some(mode=d.one("constant", "edge", "reflect", "wrap", "bad")),
    ),
    ndim=2,
)
simple(
    "delete",
    lambda d, a: given(
        a, d.one(0, -3, [0, 1], [0, -2], slice(1, None, 2), indices(d)), **d.some(axis=d.axis(a))
    ),
)
simple(
    "insert",
    lambda d, a: given(
        a,
        d.one(0, 3, [1], [0, 1]),
        d.one(1, d.array(d.near(a.shape[1:]), "int8")),
        **d.some(axis=d.axis(a)),
    ),
)

simple(with_methods("sort argsort"), lambda d, a: given(a, **d.some(axis=d.axis(a))))
simple("sort argsort", lambda d, a: given(a, axis=None))
simple(with_methods("partition argpartition"), lambda d, a: given(a, d.int(-3, 3), d.axis(a)))
simple("lexsort", lambda d, a: given(d.one([a, d.array(d.same(a.shape))], d.array((2, 3)))))
simple(with_methods("searchsorted"), lambda d, a: given(a, d.operand((2, 3))), ndim=1)
simple("digitize", lambda d, a: given(a, d.array(None, "float32", "ones", ndim=1)))
simple("flatnonzero argwhere unique_values unique_counts", lambda d, a: given(a))
simple("unique_inverse unique_all", lambda d, a: given(a))
simple("trim_zeros", lambda d, a: given(a), ndim=1)
simple("unique", lambda d, a: given(a, d.flag(), d.flag(), d.flag(), **d.some(axis=d.axis(a))))
simple("isin union1d intersect1d setdiff1d setxor1d", lambda d, a: given(a, d.array()))
simple(
    "bincount",
    lambda d, a: given(
        a, **d.some(weights=d.array(d.one(a.shape, (5,)), "f4"), minlength=d.size())
    ),
    ndim=1,
    dtype="int32",
)
simple(
    "histogram",
    lambda d, a: given(a, **d.some(bins=d.one(d.size(), [0, 1, 5], "auto"), density=True)),
    dtype="float32",
)
