"""Whole functions as people write them, each also run on real arrays."""

import math
import pickle
import traceback
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from shapespec import Dim, InconclusiveError, ShapeSpecError, dims, eval_shape, spec_of
from shapespec import ShapeDtypeStruct as S
from shapespec.core.trees import map_leaves

B, T = dims("B T")
IDS = S((B, T), "int32")
TABLE = np.ones((50, 8), "float32")
RNG = np.random.default_rng(0)


def padded(ids):
    out = np.full((len(ids), ids.shape[1] + 2), -100, dtype=np.int64)
    out[:, 1:-1] = ids
    return {"ids": out, "mask": out != -100}


def mask_tokens(ids):
    labels = ids.copy()
    chosen = np.random.binomial(1, np.full(labels.shape, 0.15), size=labels.shape).astype(bool)
    labels[~chosen] = -100
    ids[chosen] = np.random.randint(0, 50, size=np.count_nonzero(chosen))
    return ids, labels


def to_multiple(ids):
    extra = -ids.shape[1] % 8
    return np.pad(ids, ((0, 0), (0, extra))).reshape(len(ids), -1, 8)


def attention(ids):
    x = TABLE[ids]
    scores = np.einsum("btd,bsd->bts", x, x) / math.sqrt(x.shape[-1])
    scores = np.where(np.tril(np.ones((ids.shape[1],) * 2, bool)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ x


def scalar_total(ids):
    total = ids.sum()
    total += 0.5
    return total, bool(f"{total:.2f}")


FUNCTIONS = [
    padded,
    mask_tokens,
    to_multiple,
    attention,
    scalar_total,
    lambda x: x.astype("float32") / x.shape[1] ** 0.5,
    lambda x: x.astype("float32") / np.sqrt(x.shape[1]),
    lambda x: x.astype("float16") * x.max().item(),
    lambda x: x.astype("float32") / np.prod(x.shape),
    lambda x: np.zeros(math.ceil(x.shape[1] / 4)),
    lambda x: np.zeros(np.ceil(x.shape[1] / 4).astype(int)),
    lambda x: np.zeros(np.array(x.shape)[1]),
    lambda x: x[:, : min(x.shape[1], 6)],
    lambda x: x[:, -4:],
    lambda x: x[:, : x.shape[1] // 2],
    lambda x: x[np.arange(len(x)), x.argmax(1)],
    lambda x: np.arange(x.shape[1])[None, :].repeat(x.shape[0], axis=0),
    lambda x: np.tile(TABLE[0], (len(x), 1)),
    lambda x: np.broadcast_to(TABLE[0], (*x.shape, 8)),
    lambda x: TABLE.take(x, axis=0),
    lambda x: TABLE[0].repeat(len(x)),
    lambda x: np.mean([x, x], axis=0),
    lambda x: np.array([x[0].sum(), 1.5]),
    lambda x: np.eye(3, dtype="float32")[x],
    lambda x: RNG.normal(size=x.shape) + RNG.permutation(x.shape[1]),
    lambda x: x[np.random.permutation(len(x))],
    lambda x: x.astype(ml_dtypes.bfloat16) * 2,
    lambda x: np.zeros(x.shape, [("a", "i2"), ("b", "f4", 3)])["b"],
    lambda x: x[:, 0] if isinstance(x, np.ndarray) and not np.isscalar(x) else None,
    lambda x: x[0] if np.isscalar(x.sum()) else None,
    lambda x: np.ones(np.arange(4).sum()) if np.zeros(3).sum() == 0 else None,
    lambda x: x[:, np.array([True, False, True]).nonzero()[0] * 0],
    lambda x: np.asarray(a=x, dtype="int8"),
    lambda x: np.float32(x) / math.sqrt(x.shape[1]) * np.float16(len(x)),
    lambda x: np.zeros(np.int64(x.shape[1]), np.float32 if np.int32 is x.dtype.type else None),
    lambda x: np.array(x, copy=np._CopyMode.IF_NEEDED).flat[1:],
    lambda x: np.random.sample(x.shape),
]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_the_named_result_holds_at_real_sizes(fn):
    named = eval_shape(fn, IDS)
    for sizes in ({"B": 1, "T": 1}, {"B": 3, "T": 5}, {"B": 2, "T": 16}):
        concrete = IDS.subs(sizes)
        real = spec_of(fn(np.ones(concrete.shape, "int32")))
        assert eval_shape(fn, concrete) == real
        assert substituted(named, sizes) == real


def substituted(tree, sizes):
    return map_leaves(lambda x: x.subs(sizes) if isinstance(x, S) else x, tree)


def test_samples_of_different_lengths_are_padded_to_the_longest():
    def collate(samples):
        out = np.zeros((len(samples), max(len(sample) for sample in samples)), "int64")
        for row, sample in enumerate(samples):
            out[row, : len(sample)] = sample
        lengths = np.array([len(sample) for sample in samples])
        return out, np.arange(lengths.max()) < lengths[:, None]

    ids, mask = eval_shape(collate, [S((name,), "int32") for name in ("L", "M", "N")])
    assert ids == S((3, "max(L, M, N)"), "int64") and mask.shape == ids.shape


def test_random_windows_of_a_memmap_have_the_size_of_the_window(tmp_path):
    path = tmp_path / "train.bin"
    np.zeros(1000, "uint16").tofile(path)

    def get_batch(block):
        data = np.memmap(path, dtype=np.uint16, mode="r")
        starts = np.random.randint(len(data) - block, size=4)
        return np.stack([data[i + 1 : i + 1 + block].astype(np.int64) for i in starts])

    assert eval_shape(get_batch, 64) == S((4, 64), "int64")
    assert eval_shape(get_batch, Dim("T", max=512)) == S((4, "T"), "int64")


def test_no_file_is_made_or_changed(tmp_path):
    kept = tmp_path / "kept.bin"
    kept.write_bytes(b"12345678")

    def write(ids):
        np.memmap(kept, "int32", "w+", shape=ids.shape)[:] = ids
        np.memmap(kept, "int32", "r+")[:] = 0
        np.save(tmp_path / "new.npy", ids)

    eval_shape(write, IDS)
    assert [path.name for path in tmp_path.iterdir()] == ["kept.bin"]
    assert kept.read_bytes() == b"12345678"


def test_nothing_large_is_allocated():
    def huge(x):
        return np.ones((10**6, 10**6)) @ x + np.random.randn(10**6, 1) + np.arange(10**6)[:, None]

    eval_shape(lambda: None)
    tracemalloc.start()
    found = eval_shape(huge, S((10**6, 10**6), "float32"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == S((10**6, 10**6), "float64") and peak < 1_000_000


class TestSizesFromData:
    def test_they_are_fresh_and_bounded(self):
        kept, distinct = eval_shape(lambda x: (x[x > 0], np.unique(x)), S((4, 5), "int32"))
        assert kept.shape[0].bounds == (0, 20) and distinct.shape[0].bounds == (1, 20)
        assert kept.shape != distinct.shape
        assert eval_shape(lambda x: x[x > 0], IDS).shape[0] <= B * T

    def test_equal_masks_select_equally_many(self):
        found = eval_shape(lambda x, y: x[x != 0] + y[x != 0] + np.nonzero(x != 0)[0], IDS, IDS)
        assert found.ndim == 1
        assert eval_shape(lambda x: x[x[:, 0] > 0] + x[x[:, 0] > 0], IDS).shape[1] == T

    def test_other_masks_do_not(self):
        with pytest.raises(InconclusiveError, match="depends on data"):
            eval_shape(lambda x: x[x > 0] + x[x > 1], IDS)
        with pytest.raises(InconclusiveError, match="depends on data"):
            eval_shape(lambda x: x[x[:, 0] > 0] + x[x[:, -1] > 0], IDS)

    @pytest.mark.parametrize("target", ["x", "mask"])
    def test_a_write_changes_the_mask(self, target):
        def fn(x):
            mask = x > 0
            before = x[mask]
            (x if target == "x" else mask)[0][...] = 0
            return np.stack([before, x[x > 0 if target == "x" else mask]])

        with pytest.raises(InconclusiveError):
            eval_shape(fn, IDS)

    @pytest.mark.parametrize(
        "write",
        [
            lambda out, x: out.__setitem__(0, x[0]),
            lambda out, x: out[:1].__iadd__(x[0]),
            lambda out, x: np.copyto(out.reshape(2, 2).T, x[0]),
            lambda out, x: np.add.at(out, x, 1),
            lambda out, x: out[: x[0]].fill(1),
            lambda out, x: np.split(out, 2)[0].fill(x[0]),
            lambda out, x: np.random.shuffle(out),
        ],
    )
    def test_known_values_are_forgotten_once_unknown_ones_are_written(self, write):
        def fn(x):
            out = np.zeros(4)
            alias = out[::-1]
            assert alias[alias > 0].shape == (0,)
            write(out, x)
            return alias[alias > 0]

        assert eval_shape(fn, S((3,), "int32")).shape[0].bounds == (0, 4)

    def test_a_random_draw_never_decides_a_shape(self):
        assert eval_shape(lambda: np.zeros(np.random.randint(2, 9))).shape[0].bounds == (2, 8)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else None, "a branch on bool"),
        (lambda x: int(x.max()), "depends on values"),
        (lambda x: x if x.shape[0] == 1 else None, r'Dim\("B", min=2\)'),
        (lambda x: x if x.shape[1] > 512 else None, r'Dim\("T", min=513\)'),
        (lambda x: x.squeeze(), "B == 1"),
        (lambda x: x[:, 5], r'Dim\("T", min=6\)'),
        (lambda x: x[0].reshape(-1, 8), r'Dim\("T", multiple_of=8\)'),
        (lambda x: TABLE[: x.shape[1], 0] + x, r'Dim\("T", max=50\)'),
        (lambda x: list(x), "a loop over"),
        (lambda x: range(len(x)), "a plain int is needed"),
        (lambda x: np.polyfit(x, x, 1), "numpy.polyfit has no shape rule"),
        (lambda x: x.tobytes(), "numpy.ndarray.tobytes has no shape rule"),
        (lambda x: memoryview(x), "needs real arrays"),
        (lambda x: x.__array_interface__, "converts int32"),
        (lambda x: np.mgrid[: len(x), :3], "needs real arrays|a plain int is needed"),
        (lambda x: np.zeros(3).flat.__setitem__(0, x.sum()), "depends on values"),
        (lambda x: TABLE.__setitem__(0, x.sum()), "made outside the function"),
        (lambda x: np.add(TABLE, x.sum(), out=TABLE), "made outside the function"),
        (lambda x: np.random.rand() < 0.5 or None, "a branch on"),
    ],
)
def test_what_cannot_be_followed_is_inconclusive_and_says_why(fn, message):
    with pytest.raises(InconclusiveError, match=message):
        eval_shape(fn, IDS)
    assert (TABLE == 1).all()


def test_swallowing_an_inconclusive_error_does_not_give_a_result():
    def fn(x):
        try:
            return x if x.any() else x.T
        except Exception:
            return None

    with pytest.raises(InconclusiveError):
        eval_shape(fn, IDS)


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda x: x + x.T, ValueError),
        (lambda x: x[:, 1:] + x, ValueError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x.sum(2), np.exceptions.AxisError),
        (lambda x: x.__iadd__(0.5), TypeError),
        (lambda x: x + 2**40, OverflowError),
        (lambda x: np.linalg.inv(x[0]), np.linalg.LinAlgError),
        (lambda x: np.broadcast_to(x, (2, *x.shape)).fill(0), ValueError),
        (lambda x: np.memmap("no such file", mode="r"), FileNotFoundError),
    ],
)
def test_an_error_has_numpys_type_and_the_users_line(fn, kind):
    with pytest.raises(kind):
        fn(np.ones((2, 3), "int32"))
    with pytest.raises(kind) as caught:
        eval_shape(fn, IDS)
    error = caught.value
    assert isinstance(error, ShapeSpecError) and not isinstance(error, InconclusiveError)
    assert fn.__code__ in [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is type(error) and str(copy) == str(error)


def test_a_real_argument_keeps_its_values_and_is_not_changed():
    def fn(x, keep):
        chosen = x[keep]
        keep[:] = x > 0
        return chosen

    keep = np.array([True, False, True])
    assert eval_shape(fn, S((3,), "int8"), keep) == S((2,), "int8")
    assert keep.tolist() == [True, False, True]


def test_a_ragged_list_is_an_error_only_where_numpy_refuses_it():
    def ragged(x, dtype):
        return np.asarray([x, x[1:]], dtype=dtype)

    assert ragged(np.ones(3), object).shape == (2,)
    with pytest.raises(InconclusiveError, match="object array"):
        eval_shape(ragged, S((T,), "int32"), object)
    with pytest.raises(ValueError, match="inhomogeneous"):
        eval_shape(ragged, S((T,), "int32"), None)
