import inspect
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapespec import ShapeDtypeStruct, eval_shape
from shapespec.shapes.numpy.coverage import covered, page
from shapespec.shapes.numpy.table import BODIES
from tests.shapes.numpy import cases_math, cases_shapes  # noqa: F401  # they fill CASES
from tests.shapes.numpy.calls import CASES, CHECKED_IN_ANOTHER_ORDER
from tests.shapes.numpy.oracle import Draw, compare

NEEDS_A_FIXED_SIZE = {"cross"}
MORE_EXAMPLES = {"ndarray.__getitem__": 400, "ndarray.__setitem__": 200, "add": 150}


def compare_one(name, source):
    call = source.choice(CASES[name])(Draw(source))
    return compare(call, same_error=not name.startswith(CHECKED_IN_ANOTHER_ORDER))


@pytest.mark.parametrize("name", sorted(covered()))
def test_shape_dtype_and_errors_agree_with_numpy(name):
    @settings(max_examples=MORE_EXAMPLES.get(name, 15))
    @given(st.randoms(use_true_random=False))
    def check(source):
        compare_one(name, source)

    check()


def test_every_rule_is_compared_on_valid_calls_and_with_named_dims():
    assert len(covered()) >= 400
    assert set(CASES) == set(covered())
    for name in CASES:
        source = random.Random(0)
        wanted = (True, name not in NEEDS_A_FIXED_SIZE)
        assert any(compare_one(name, source) == wanted for _ in range(200)), name


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="the page lists functions of NumPy 2.2")
def test_the_docs_list_the_table():
    written = (Path(__file__).parents[3] / "docs" / "numpy-functions.md").read_text("utf-8")
    assert written == page(), "run: python -m shapespec.shapes.numpy.coverage"


def test_a_long_chain_of_selections_stays_cheap_and_bounded():
    def chain(x):
        for _ in range(500):
            x = x[x > 0][1:]
        return x

    assert eval_shape(chain, ShapeDtypeStruct((2000,), "int8")).shape[0].bounds == (0, 1500)


def test_rules_take_every_parameter_under_numpys_name():
    problems = []
    for func, body in BODIES.items():
        ours = inspect.signature(body).parameters
        try:
            theirs = inspect.signature(func).parameters.values()
        except ValueError:
            continue
        kinds = {parameter.kind for parameter in ours.values()}
        ordered = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        ordered = ordered[ordered[:1] == ["func"] :]
        for place, parameter in enumerate(theirs):
            by_name = parameter.name in ours or parameter.VAR_KEYWORD in kinds
            by_place = place < len(ordered) or parameter.VAR_POSITIONAL in kinds
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name != "self":
                required = parameter.default is parameter.empty and place < len(ordered)
                fits = by_place and (parameter.name in ours if required else by_name)
            else:
                fits = by_name or parameter.kind is not parameter.KEYWORD_ONLY
            if not fits:
                problems.append(f"{func.__name__}({parameter.name})")
    assert not problems, f"with NumPy {np.__version__}: {problems}"
