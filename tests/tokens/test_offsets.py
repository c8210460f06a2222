import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shapespec import Dim, ShapeDtypeStruct, ShapeSpecError, eval_shape, spec_of
from shapespec.tokens import token_to_char

NO = -np.inf
SCORES = np.array([1, 2, 3, 4, 5, 6], "float32")
OFFSETS = [(0, 0), (0, 1), (0, 1), (2, 4), (4, 5), (0, 0)]
IDS = [0, 10, 11, 12, 3, 2]
EXPECTED = [3, NO, NO, 4, NO, NO]
CONVERT = [np.asarray, jnp.asarray, torch.tensor]

spans = st.tuples(st.integers(0, 9), st.integers(0, 9)).map(sorted).map(tuple)


@given(st.lists(st.tuples(spans, st.integers(0, 12))), st.sets(st.integers(0, 12)))
def test_equals_a_plain_loop(items, special):
    offsets, ids = [span for span, _ in items], [token for _, token in items]
    scores, expected = [float(n) for n in range(len(items))], [NO] * 9
    for (start, end), token, score in zip(offsets, ids, scores, strict=True):
        if start < end and token not in special:
            expected[end - 1] = score
    words, special_words = list(map(str, ids)), list(map(str, special))
    for result in (
        token_to_char(scores, offsets, 9, tokens=ids, special=special),
        token_to_char(scores, offsets, 9, tokens=words, special=iter(special_words)),
        token_to_char(scores, np.array(offsets), 9, tokens=np.array(words), special=special_words),
        token_to_char(torch.tensor(scores), offsets, 9, tokens=np.array(ids), special=special),
    ):
        assert result.tolist() == expected


@pytest.mark.parametrize("scores_as", CONVERT)
@pytest.mark.parametrize("others_as", [list, *CONVERT])
@pytest.mark.parametrize("labels", [(), (1,), (2,)])
def test_frameworks_and_label_axes(scores_as, others_as, labels):
    scores = scores_as(np.tile(SCORES, (*labels, 1)).T.copy())
    result = token_to_char(scores, others_as(OFFSETS), 6, tokens=others_as(IDS), special=[0, 2, 3])
    assert (type(result), result.dtype) == (type(scores), scores.dtype)
    assert result.tolist() == np.tile(EXPECTED, (*labels, 1)).T.tolist()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ml_dtypes.bfloat16, "i4", "bool"])
def test_a_float_dtype_is_kept(dtype):
    scores = SCORES.astype(dtype)
    result = token_to_char(scores, OFFSETS, 6)
    assert result.dtype == ("f8" if dtype in ("i4", "bool") else dtype)
    assert float(result[1]) == NO
    assert token_to_char(spec_of(scores), OFFSETS, 6) == spec_of(result)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64", ">i8"])
def test_offsets_of_any_integer_dtype_are_left_unchanged(dtype):
    offsets = np.array(OFFSETS, dtype)
    assert token_to_char(SCORES, offsets, 6, tokens=IDS, special=3).tolist() == EXPECTED
    assert list(map(tuple, offsets.tolist())) == OFFSETS


@pytest.mark.parametrize("convert", CONVERT)
def test_empty_and_all_special_input(convert):
    assert token_to_char(convert(np.zeros((0, 2))), [], 3).tolist() == [[NO, NO]] * 3
    assert token_to_char(convert([]), convert([]), 0).tolist() == []
    special = {"tokens": ["<s>", "</s>"], "special": ["<s>", "</s>", None]}
    assert token_to_char(convert([1.0, 2.0]), [(0, 0), (0, 0)], 0, **special).tolist() == []
    assert token_to_char(convert([1.0, 2.0]), [(-1, -1), (0, 9)], 2, **special).tolist() == [NO, NO]


def test_one_special_string_is_not_a_set_of_letters():
    result = token_to_char([1, 2], [(0, 1), (1, 4)], 4, tokens=["s", "<s>"], special="<s>")
    assert result.tolist() == [1, NO, NO, NO]


def test_gradients_and_jit():
    scores = torch.tensor(SCORES, requires_grad=True)
    token_to_char(scores, OFFSETS, 6).clamp(min=0).sum().backward()
    assert scores.grad.tolist() == [0, 0, 1, 1, 1, 0]
    jitted = jax.jit(lambda s, o, t: token_to_char(s, o, 6, tokens=t, special=[0, 2, 3]))
    assert jitted(SCORES, np.array(OFFSETS), np.array(IDS)).tolist() == EXPECTED


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([(0, 1)], "scores has 2 tokens"),
        ([], "scores has 2 tokens"),
        ([(0, 1), (1, 5)], "token 1 run past the text: they end at 5, and its length is 4"),
        ([(0, 1), (5, 5)], "past the text"),
        ([(0, 1), (3, 2)], "end before they start"),
        ([(-1, 1), (1, 2)], "token 0 are negative"),
        ([(0, 1), (1, -1)], "negative"),
        ([(0, 1), (1, 2.5)], "integers"),
        ([(0, 1, 2), (1, 2, 3)], "offsets must"),
        ([[(0, 1), (1, 2)]], "offsets must"),
        ([1, 2], "offsets must"),
    ],
)
def test_bad_offsets(convert, offsets, words):
    with pytest.raises(ShapeSpecError, match=words):
        token_to_char([0.5, 0.25], convert(offsets), 4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"length": "some text"}, r"len\(text\)"),
        ({"length": -1}, "at least 0"),
        ({"scores": 0.5}, "axis of tokens"),
        ({"scores": ["a"] * 6}, "real numbers"),
        ({"offsets": None}, "offsets must"),
        ({"offsets": [*OFFSETS[:4], (0, 1, 2), (3,)]}, "offsets must"),
        ({"special": [0]}, "needs tokens="),
        ({"tokens": IDS[1:]}, "tokens must have the shape"),
        ({"tokens": "abcdef"}, "tokens lists"),
        ({"tokens": IDS, "special": ["<s>"]}, "never match"),
        ({"tokens": list("abcdef"), "special": [0]}, "never match"),
    ],
)
def test_other_bad_input(change, words):
    with pytest.raises(ShapeSpecError, match=words):
        token_to_char(**{"scores": SCORES, "offsets": OFFSETS, "length": 6} | change)


def test_on_specs():
    scores, offsets = ShapeDtypeStruct(("N", "L"), "float16"), ShapeDtypeStruct(("N", 2), "int64")
    assert token_to_char(scores, offsets, "C") == ShapeDtypeStruct(("C", "L"), "float16")
    with pytest.raises(ShapeSpecError, match="offsets must have the shape"):
        token_to_char(scores, ShapeDtypeStruct(("N + 1", 2), "int64"), 9)
    with pytest.raises(ShapeSpecError, match="past the text"):
        token_to_char(spec_of(SCORES), OFFSETS, 4)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize(("count", "length"), [(6, 20), ("N", 20), ("N", Dim("C"))])
@pytest.mark.filterwarnings("ignore:the result was checked only")
def test_inside_eval_shape(backend, count, length):
    specs = [((count, 3), "float16"), ((count, 2), "int32"), ((count,), "int32")]
    result = eval_shape(
        lambda s, o, t, size: token_to_char(s, o, size, tokens=t, special=[0, 2]),
        *(ShapeDtypeStruct(*spec) for spec in specs),
        length,
        backend=backend,
    )
    assert result == ShapeDtypeStruct((length, 3), "float16")


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_abstract_scores_with_real_offsets(backend):
    result = eval_shape(token_to_char, spec_of(SCORES), OFFSETS, 7, backend=backend)
    assert result == ShapeDtypeStruct((7,), "float32")


def test_pandas_columns():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(OFFSETS).assign(score=SCORES, token=list(map(str, IDS)))
    result = token_to_char(table.score, table[[0, 1]], 6, tokens=table.token, special=["3"])
    assert result.tolist() == EXPECTED


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("convert", [list, np.array])
def test_real_offsets_are_verified_inside_eval_shape(backend, convert):
    scores, options = spec_of(SCORES), {"tokens": convert(IDS), "special": [0], "backend": backend}
    assert eval_shape(token_to_char, scores, convert(OFFSETS), 5, **options).shape == (5,)
    with pytest.raises(ShapeSpecError, match="past the text"):
        eval_shape(token_to_char, scores, convert(OFFSETS), 4, **options)
