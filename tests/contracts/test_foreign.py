import dataclasses
import typing

import jax
import jax.numpy as jnp
import jaxtyping as jt
import numpy as np
import pytest
import torch
from beartype import beartype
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


def outcomes(fn, *args):
    """Whether jaxtyping accepts a call, and whether we do, twice, as the second call is quicker."""
    found = []
    ours = checked(fn)
    for call in (jt.jaxtyped(typechecker=beartype)(fn), ours, ours):
        try:
            call(*args)
            found.append(True)
        except TypeError:
            found.append(False)
    return found


@settings(max_examples=80, deadline=None)
@given(shaped(), shaped(), shaped())
def test_we_agree_on_calls_and_their_results(first, second, result):
    def fn(x: first[0], y: second[0]) -> result[0]:
        return result[1]

    assert len(set(outcomes(fn, first[1], second[1]))) == 1


@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (4, 3), (5, 2, 3), (3,)])
@pytest.mark.parametrize("axes", ["*v", "*#v"])
def test_a_result_is_held_to_what_the_arguments_broadcast_to(axes, shape):
    wide = jt.Float[np.ndarray, "*#v"]

    def fn(x: wide, y: wide) -> jt.Float[np.ndarray, axes]:
        return array(shape)

    assert len(set(outcomes(fn, array((2, 1)), array((3,))))) == 1


def test_the_axes_of_fields_belong_to_one_instance():
    row = jt.Float[np.ndarray, "n"]

    @checked
    @dataclasses.dataclass
    class Series:
        size: int
        x: row
        y: jt.Float[np.ndarray, "{size-1}"]  # noqa: F821

    def total(a: Series, b: Series, c: row): ...

    short, long = Series(2, array(2), array(1)), Series(9, array(3), array(8))
    assert outcomes(total, short, long, array(4)) == [True] * 3
    with pytest.raises(ContractError, match=r"Series.y: .* size=2"):
        Series(2, array(2), array(2))


PAIR = (array(1), array(2))


@pytest.mark.parametrize("structure", ["T", "T ...", "... T", "T T"])
@pytest.mark.parametrize(
    "second", [PAIR, PAIR[::-1], [*PAIR], PAIR[:1], (PAIR, PAIR), {"a": PAIR}, ([PAIR[0]], PAIR[1])]
)
def test_we_agree_on_the_structure_of_trees(structure, second):
    leaf = jt.Float[np.ndarray, "?n"]

    def fn(x: jt.PyTree[leaf, "T"], y: jt.PyTree[leaf, structure]): ...  # noqa: F821

    assert len(set(outcomes(fn, PAIR, second))) == 1


def test_no_type_check_counts_on_either_side():
    def fn(x: jt.Float[np.ndarray, ""]):  # noqa: F722
        return x

    assert typing.no_type_check(checked(fn))("text") == "text"
    assert checked(typing.no_type_check(fn)) is fn


def test_a_field_is_not_judged_before_its_converter_has_run():
    eqx = pytest.importorskip("equinox")
    scalar = jt.Int[jax.Array, ""]

    @checked
    class Counter(eqx.Module):
        step: scalar
        count: scalar = eqx.field(converter=jnp.asarray)

    assert Counter(jnp.array(1), 2).count == 2
    with pytest.raises(ContractError, match=r"Counter\.step"):
        Counter(1, 2)
