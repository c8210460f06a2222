"""One grammar of dims: the same text means the same everywhere, and what we print reads back."""

import ast
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shapespec import (
    Dim,
    InconclusiveError,
    ShapeDtypeStruct,
    ShapeSpecError,
    Spec,
    check,
    eval_shape,
)
from shapespec.contracts import ContractError, spec_from_json, spec_to_json
from shapespec.core.dims import parse_declared, parse_dim
from shapespec.core.dims.expressions import parse_expression
from tests.core.test_dims import NAMED, TREES, value

FORMS = ["({} + {})", "{} - {}", "{}*{}", "({})//({})", "{} % ({})", "min({}, {})", "-{} + +{}"]
FORMS += ["max({}, {}, 3)", "ceil(({})/({}))", "floor(({})/({}))", "cdiv({}, {})", "mod({}, {})"]
FORMS += ["ceil_div({}, {})", "floordiv({}, {})", "({})^2 + {}", "({})**2*({})", "2**B*({} + {})"]
TEXTS = st.recursive(
    st.sampled_from(["B", "T", "1", "2", "3", "8"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=6,
)
PYTHON = {
    "ceil": math.ceil,
    "floor": math.floor,
    "mod": lambda a, b: a % b,
    "floordiv": lambda a, b: a // b,
    **dict.fromkeys(["cdiv", "ceil_div"], lambda a, b: math.ceil(Fraction(a, b))),
}


def struct(*shape):
    return ShapeDtypeStruct(shape, "int8")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("ceil(T/8)", 2),
        ("floor(T/8)", 1),
        ("cdiv(T,8)", 2),
        ("ceildiv(T, 8)", 2),
        ("T^2", 144),
        ("2*T^2", 288),
        ("mod(T,5)", 2),
        ("floordiv(T, 5)", 2),
        ("+T", 12),
        ("T/3", 4),
        ("T/cp", 6),
        ("cp**T", 4096),
        ("min(T, 20, 19, 18, 17, 16, 15, 14, 13, 9,)", 9),
        ("007 + 1_0", 17),
        ("T" + "+1" * 900, 912),
        ("(" * 99 + "T" + ")" * 99, 12),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_text_means_the_same_everywhere(text, size):
    sizes = {"T": 12, "cp": 2}
    assert struct(text).subs(sizes) == struct(size) == struct("n").subs(n=text).subs(sizes)
    check(struct(size), f"int8[{text}]", **sizes)
    with pytest.raises(ContractError):
        check(struct(size + 1), f"int8[{text}]", **sizes)


@settings(max_examples=300)
@given(TEXTS, st.integers(1, 6), st.integers(1, 20))
def test_a_text_has_pythons_value_and_reads_back(text, b, t):
    sizes = {"B": b, "T": t}
    try:
        expected = eval(text.replace("^", "**"), {**PYTHON, **sizes})
    except ZeroDivisionError:
        assume(False)
    size, spelled = parse_dim(text), parse_expression(text)
    assert spelled.evaluate(sizes) == expected
    assert (size if isinstance(size, int) else size.subs(sizes)) == expected
    assert parse_dim(str(size)) == size == parse_dim(spelled.text)
    assert spelled.text == ast.unparse(ast.parse(spelled.text)).replace(" ", "")
    if not isinstance(size, int):
        assert Spec(str(Spec(f"int8[{text}]"))) == Spec(f"int8[{text}]")
        assert Spec(str(struct(size))) == Spec(struct(size))


@settings(max_examples=300)
@given(TREES)
def test_a_computed_dim_reads_back(tree):
    plain = value(tree, {name: Dim(name) for name in NAMED}, 0)
    assert parse_dim(str(plain)) == plain
    bounded = value(tree, NAMED, 0)
    assert parse_declared(str(bounded), NAMED.values()) == bounded
    if isinstance(bounded, Dim):
        assert spec_from_json(spec_to_json(struct(bounded))) == struct(bounded)
        assert Spec(str(Spec(struct(bounded)))) == Spec(struct(bounded))


@pytest.mark.parametrize("text", ["T/2", "T/cp", "(T + 2)/cp", "1 + 3*T/(3*cp)"])
def test_an_exact_division_leaves_no_remainder(text):
    for spec in (struct(text), spec_from_json(spec_to_json(struct(text)))):
        assert spec.subs(T=8, cp=2) == spec.subs(cp=2).subs(T="2*n").subs(n=4)
        for sizes in ([{"T": 7, "cp": 2}], [{"T": 7}, {"cp": 2}], [{"cp": 2}, {"T": 7}]):
            with pytest.raises(ShapeSpecError, match=r"not divisible|multiple_of=2"):
                spec.subs(sizes[0]).subs(sizes[-1])
    assert "==0" in str(Spec(struct(text)))


@pytest.mark.parametrize("name", ["in", "config.width", "{width}"])
def test_a_name_that_only_text_can_give(name):
    spec = struct(f"2*{name} + 1")
    assert spec.subs({name: 3}) == struct(7)
    assert struct(str(spec.shape[0])) == spec == spec_from_json(spec_to_json(spec))
    assert eval_shape(lambda x: x + 1, spec, backend="jax") == spec


def test_the_new_forms_go_through_eval_shape():
    assert eval_shape(lambda x: np.tile(x, 2), struct("T/2")) == struct("T")
    assert eval_shape(lambda x: x[1:], struct("2**N")) == struct("2**N - 1")
    assert eval_shape(abs, struct("ceil(T/8)"), backend="jax") == struct("cdiv(T, 8)")
    with pytest.raises(InconclusiveError, match="exponent"):
        eval_shape(abs, struct("2**N"), backend="jax")


@pytest.mark.parametrize("text", ["T <= 8", "None", "7/2", "2**-1", "ceil(T)", "1.5", "min(T)"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ShapeSpecError):
        struct(text)
