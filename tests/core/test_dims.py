import copy
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shapespec import Dim, InconclusiveError, ShapeDtypeStruct, ShapeSpecError, dims
from shapespec.core.dims import (
    ceil_div,
    decide_equal,
    fresh_dim,
    max_dim,
    min_dim,
    parse_dim,
    same_size,
    size_bounds,
    substitute,
    variables,
)

B, T, N = dims("B T N")
M = Dim("M", multiple_of=8)
NAMED = {"B": B, "T": Dim("T", min=0, max=20), "M": Dim("M", min=5, multiple_of=4)}
SIZES = st.fixed_dictionaries(
    {"B": st.integers(1, 40), "T": st.integers(0, 20), "M": st.integers(2, 9).map(lambda n: 4 * n)}
)
OPERATIONS = [(op, op) for op in (operator.add, operator.sub, operator.mul, operator.floordiv)]
OPERATIONS += [(operator.mod,) * 2, (min_dim, min), (max_dim, max), (ceil_div, ceil_div)]
TREES = st.recursive(
    st.sampled_from(list(NAMED)) | st.integers(-3, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)


def value(tree, names, side):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    try:
        return tree[0][side](value(tree[1], names, side), value(tree[2], names, side))
    except ZeroDivisionError:
        assume(False)


@settings(max_examples=400)
@given(TREES, SIZES)
def test_an_expression_has_the_value_that_integers_give(tree, sizes):
    real, size = value(tree, sizes, 1), value(tree, NAMED, 0)
    assert substitute(size, sizes) == real
    assert eval(str(size), dict(sizes)) == real
    assert substitute(parse_dim(str(size)), {**sizes}) == real or sizes["T"] == 0
    assert size_bounds(size)[0] <= real <= size_bounds(size)[1]


@settings(max_examples=400)
@given(TREES, TREES, SIZES)
def test_every_decision_holds_for_integers(left, right, sizes):
    real = value(left, sizes, 1), value(right, sizes, 1)
    a, b = value(left, NAMED, 0), value(right, NAMED, 0)
    assert decide_equal(a, b) in (None, real[0] == real[1])
    assert not same_size(a, b) or (real[0] == real[1] and hash(a) == hash(b))
    for test in (operator.lt, operator.le, operator.gt, operator.ge, lambda x, _: bool(x)):
        try:
            answer = test(a, b)
        except InconclusiveError:
            continue
        assert answer == test(*real)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((T - 1) + 1, T),
        (2 * B * T // 2, B * T),
        ((N + 8) // 8, N // 8 + 1),
        (T // 8 * 8 + T % 8, T),
        (T // 2 // 3, T // 6),
        (T // 2 + (T + 1) // 2, T),
        (-(-T // 8), (T + 7) // 8),
        (T.ceil_div(B), (T + B - 1) // B),
        ((B * T + B) // (T + 1), B),
        (B * T // (2 * B), T // 2),
        ((T + 8 * B) % 8, T % 8),
        (T % 8 % 4, T % 4),
        (T.min(B), B.min(T)),
        ((T + 1).min(9), T.min(8) + 1),
        (T.max(B).min(T), T),
        (T.min(8).min(4), T.min(4)),
        (M // 8 * 8, M),
        (M // 8 * 2, M // 4),
        (np.int64(2) * T, T + T),
        (T**2, T * T),
    ],
)
def test_equal_expressions_have_one_form(left, right):
    assert left == right and hash(left) == hash(right) and str(left) == str(right)


def test_a_constant_result_is_a_plain_int():
    results = [T - T, (T + 3) - T, M % 4, 2 * T % 2, Dim("S", max=7) // 8, T.min(1)]
    assert results == [0, 3, 0, 0, 0, 1] and {type(n) for n in results} == {int}


def test_orders_follow_from_bounds():
    assert T > 0 and T + 1 > T and B * T >= B and T % 8 < 8 and T // 2 <= T and T % B < B
    assert M >= 8 and T.min(B) <= B and ceil_div(T, 8) * 8 >= T and T // B <= T and T > 0.5
    assert np.int64(0) < T and fresh_dim("n", 0, B * T) <= B * T


@pytest.mark.parametrize(
    ("question", "advice"),
    [
        (lambda: T > 4, 'Dim("T", min=5) or Dim("T", max=4)'),
        (lambda: Dim("T", max=99) - 1 >= 7, 'Dim("T", min=8, max=99)'),
        (lambda: bool(T % 8), 'Dim("T", multiple_of=8)'),
        (lambda: T < B, "add a bound"),
        (lambda: int(T), "fixed size"),
        (lambda: range(T), "fixed size"),
        (lambda: float(T), "fixed size"),
    ],
)
def test_an_open_question_names_the_bound_to_add(question, advice):
    with pytest.raises(InconclusiveError) as caught:
        question()
    assert advice in str(caught.value)


def test_one_name_is_one_dim_whatever_its_bounds():
    bounded = Dim("T", min=4, max=9)
    assert bounded == T != B and {T: 1}[bounded] == 1 and T != "T" and T != 1
    assert (T // 2).bounds == (0, None) and (bounded // 2).bounds == (2, 4)
    assert (bounded + T).bounds == (8, 18)
    assert [(str(v), v.bounds) for v in variables(bounded * B)] == [("B", (1, None)), ("T", (4, 9))]


def test_dims_survive_copying_and_another_process():
    size = (B * M + 1).min(T) // 3
    assert copy.deepcopy(size) == size and pickle.loads(pickle.dumps(M)) % 8 == 0
    script = (
        "import pickle, sys; from shapespec import Dim, dims; B, T = dims('B T'); "
        "size = (B * Dim('M', multiple_of=8) + 1).min(T) // 3; "
        "assert {size: 1}[pickle.load(sys.stdin.buffer)]"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(size), check=True)


def test_substitution():
    assert (B * T).subs(B=2) == 2 * T and (B - T).subs({B: T, "T": "B + 1"}) == T - B - 1
    spec = ShapeDtypeStruct((B, "T - 1", 3), "int8")
    assert spec.subs(B=2, T=np.int64(5), other=1) == ShapeDtypeStruct((2, 4, 3), "int8")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Dim("2x"),
        lambda: Dim("B T"),
        lambda: Dim("lambda"),
        lambda: Dim(3),
        lambda: Dim("T", min=-1),
        lambda: Dim("T", min=1.5),
        lambda: Dim("T", min=5, max=4),
        lambda: Dim("T", max=7, multiple_of=8),
        lambda: Dim("T", multiple_of=0),
        lambda: dims(" "),
        lambda: T // 0,
        lambda: T / 2,
        lambda: M.subs(M=12),
        lambda: T.subs(T=-1),
        lambda: T.subs(T=2.0),
    ],
)
def test_nonsense_is_refused(make):
    with pytest.raises(ShapeSpecError):
        make()


def test_the_parser_reads_python_and_jax():
    assert parse_dim(" 2*(B + 1) - -T//2 % 3") == 2 * (B + 1) - -T // 2 % 3
    assert parse_dim("floordiv(T + 1, 2)*B^2 + mod(T, 3)") == (T + 1) // 2 * B * B + T % 3
    assert parse_dim("max(B, T, 4)") == B.max(T).max(4) and parse_dim("1_024") == 1024


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("B $ T", 3),
        ("B +", 4),
        ("(B", 3),
        ("", 1),
        ("f(B)", 1),
        ("2B", 2),
        ("B.", 3),
    ],
)
def test_the_parser_points_at_the_bad_character(text, column):
    with pytest.raises(ShapeSpecError, match=f"column {column}") as caught:
        parse_dim(text)
    assert str(caught.value).splitlines()[-1] == " " * (column + 1) + "^"


@pytest.mark.parametrize(
    "text",
    [
        "B+" * 2000 + "1",
        "(" * 500 + "B" + ")" * 500,
        "-" * 500 + "B",
        "9**64**64",
        "((9**64)**64)**64",
        "(a+b+c+d+e+f)**30",
        "9" * 100,
        "T" + "%B%(N+1)" * 200,
        "T" + "//B" * 600,
        "__import__('os')",
    ],
)
def test_text_past_a_limit_is_refused(text):
    with pytest.raises(ShapeSpecError):
        parse_dim(text)
