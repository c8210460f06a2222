import jax
import jax.numpy as jnp
import jaxtyping as jt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shapespec import check, checked
from shapespec.contracts import ContractError

FAMILIES = [jt.Shaped, jt.Num, jt.Real, jt.Inexact, jt.Float, jt.Complex, jt.Integer, jt.Int]
FAMILIES += [jt.UInt, jt.Bool, jt.Float32, jt.BFloat16, jt.Int32, jt.UInt8, jt.Key]
DTYPES = ["bool", "uint8", "int8", "int32", "float16", "bfloat16", "float32", "complex64"]
CLASSES = [np.ndarray, torch.Tensor, jax.Array]
AXES = st.sampled_from(["a", "b", "#a", "#b", "_", "_c", "1", "2", "#2", "rows=3", "in"])
RUNS = st.sampled_from(["...", "*v", "*#v", "#*v", "*_", "*a"])
SUMS = st.sampled_from(["a+1", "a*b", "a//2", "a/2", "b-a", "min(a,b)", "#a+b", "a**2"])


def array(shape, dtype="float32", cls=np.ndarray):
    if cls is torch.Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype))
    zeros = np.zeros(shape, jnp.dtype(dtype))
    return jax.device_put(zeros) if cls is jax.Array else zeros


@st.composite
def shaped(draw, axes=AXES):
    """An annotation and an array whose rank is mostly right, so that both verdicts are common."""
    words = draw(st.lists(axes, max_size=3))
    rank = len(words) + draw(st.sampled_from([0] * 9 + [1]))
    if draw(st.booleans()):
        words.insert(draw(st.integers(0, len(words))), draw(RUNS))
        rank = max(0, rank + draw(st.integers(-1, 2)))
    shape = draw(st.lists(st.sampled_from([1, 2, 2, 2, 3, 0]), min_size=rank, max_size=rank))
    return jt.Float[np.ndarray, " ".join(words)], array(shape)


def verdicts(pairs):
    with jt.jaxtyped("context"):
        theirs = all(isinstance(value, hint) for hint, value in pairs)
    ours = set()
    for _ in range(2):
        try:
            check([value for _, value in pairs], [hint for hint, _ in pairs])
            ours.add(True)
        except ContractError:
            ours.add(False)
    return ours, {theirs}


@settings(max_examples=400)
@given(st.lists(shaped(), min_size=1, max_size=3))
def test_we_agree_on_shapes(pairs):
    ours, theirs = verdicts(pairs)
    assert ours == theirs


@settings(max_examples=200)
@given(st.integers(0, 4), st.integers(0, 3), shaped(SUMS))
def test_we_agree_on_expressions(a, b, pair):
    ours, theirs = verdicts([(jt.Float[np.ndarray, "a b"], array((a, b))), pair])
    assert ours == theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_we_agree_on_dtypes_and_classes(family):
    values = [array((), dtype, cls) for dtype in DTYPES for cls in CLASSES]
    for value in (*values, jax.random.key(0), np.float32(1), 1.0):
        for cls in CLASSES:
            ours, theirs = verdicts([(family[cls, ""], value)])
            assert ours == theirs, (value, cls)


def test_arguments_in_braces_nesting_and_trees():
    row = jt.Float[np.ndarray, "{size}+1"]

    @checked
    def fn(size: int, tree: jt.PyTree[jt.Float[row, "b"]], b: int = -1): ...  # noqa: F821

    fn(2, {"x": [array((4, 3)), None], "y": array((4, 3))})
    with pytest.raises(ContractError, match=r'tree\["y"\]: .* size=2'):
        fn(2, {"x": [array((4, 3))], "y": array((4, 2))})


def test_python_in_an_annotation_is_not_run():
    assert check(array((2, 3)), jt.Float[np.ndarray, "b {1/0}{x}"]) == {"b": 2}
