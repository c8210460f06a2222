import dataclasses
import functools
import sys
import textwrap
import types
import warnings

import numpy as np
import pytest

from shapespec import Dim, ShapeSpecError, dims, eval_shape, register_rule
from shapespec import ShapeDtypeStruct as S
from shapespec.shapes import rules
from shapespec.shapes.eval_shape import default_backend, evaluate
from shapespec.shapes.evaluation import (
    SampledShapeWarning,
    ShapeSpecWarning,
    note_sampled,
    note_warning,
)

X = S(("B", 3), "float32")
BACKENDS = ["numpy", "jax", "torch"]
pytestmark = pytest.mark.filterwarnings("ignore::shapespec.shapes.evaluation.SampledShapeWarning")


@pytest.fixture(autouse=True)
def no_rules_are_left():
    before = dict(rules.REGISTERED), dict(rules._by_name)
    yield
    for registry, entries in zip((rules.REGISTERED, rules._by_name), before, strict=True):
        registry.clear()
        registry.update(entries)


@dataclasses.dataclass
class Batch:
    ids: object
    split: str


@pytest.mark.parametrize("backend", BACKENDS)
def test_trees_and_plain_arguments_pass_through(backend):
    def fn(batch, axis, *, scale):
        return {"sum": [batch.ids.sum(axis) * scale], "split": batch.split, "none": None}

    found = eval_shape(fn, Batch(X, "train"), 1, scale=2.0, backend=backend)
    assert found == {"sum": [S(("B",), "float32")], "split": "train", "none": None}


def test_the_default_backend_follows_the_function():
    import jax
    import torch

    linear = torch.nn.Linear(3, 2)
    assert default_backend(linear) == default_backend(functools.partial(linear.forward)) == "torch"
    assert default_backend(jax.jit(abs)) == "jax" and default_backend(abs) == "numpy"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eval_shape(X, abs), "needs a function first"),
        (lambda: eval_shape(abs, X, backend="tf"), "backend must be one of"),
        (lambda: eval_shape(max, Dim("T", max=3), Dim("T", min=4)), "no size is both"),
        (lambda: register_rule("nodot", abs), "dotted name"),
        (lambda: register_rule(3, abs), "a rule is for a function"),
        (lambda: register_rule(abs, 3), "a rule is a function"),
    ],
)
def test_wrong_use_is_explained(call, message):
    with pytest.raises(ShapeSpecError, match=message):
        call()


def test_a_bound_holds_for_every_dim_of_that_name():
    found = eval_shape(lambda a, b: b[7], S((Dim("T", min=8),), "int8"), S(("T", 2), "int8"))
    assert found == S((2,), "int8")


def test_specs_and_dims_still_compare_and_hash_inside():
    B, T = dims("B T")

    def fn():
        return S((B,), "int8") == S((T,), "int8"), {B: 1, T: 2}[T], B + 1 == 1 + B, B == 0

    assert eval_shape(fn) == (False, 2, True, False)


def test_the_functions_own_error_is_left_alone():
    def fn(x):
        raise KeyError(f"Dim 0 of {x} is mine")

    with pytest.raises(KeyError) as caught:
        eval_shape(fn, X)
    assert type(caught.value) is KeyError


def test_notes_are_warnings_in_public_and_data_inside():
    def fn():
        note_sampled([{"B": 2}], "a reason")
        note_warning("narrowed-dtype", "a message")

    with pytest.warns(ShapeSpecWarning) as caught:
        eval_shape(fn)
    assert [type(w.message) for w in caught] == [SampledShapeWarning, ShapeSpecWarning]
    assert "only at B=2" in str(caught[0].message) and caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        evaluation = evaluate(fn)
    assert evaluation.sampled[0].sizes == [{"B": 2}]
    assert evaluation.warnings[0].code == "narrowed-dtype"


def opaque(x, copies=2):
    return np.frombuffer(bytes(memoryview(x)) * copies, x.dtype)


def opaque_rule(x, copies=2):
    assert type(x) is S
    return S((x.size * copies,), x.dtype)


class Pipeline:
    def __call__(self, x):
        return self.encode(x)

    def encode(self, x):
        return opaque(x, copies=3) + 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rule_replaces_an_opaque_function_only_inside_eval_shape(backend):
    original = opaque
    stand_in = register_rule(opaque, opaque_rule)
    assert eval_shape(Pipeline(), X, backend=backend) == S(("9*B",), "float32")
    assert eval_shape(opaque, X, backend=backend) == S(("6*B",), "float32")
    steps = [stand_in]
    assert eval_shape(lambda x: steps[0](x), X, backend=backend) == S(("6*B",), "float32")
    assert opaque is original and stand_in(np.ones(2, "int8")).tolist() == [1] * 4


def test_a_rule_reaches_a_closure_and_needs_no_array_argument():
    def load(path):
        raise FileNotFoundError(path)

    register_rule(load, lambda path: S(("T",), "float32"))
    assert eval_shape(lambda: load("a.wav")[::2]) == S(("(T + 1)//2",), "float32")


def test_a_rule_for_a_numpy_function_adds_or_replaces_one():
    @register_rule(np.polyfit)
    def polyfit(x, y, deg):
        return S((deg + 1,), "float64")

    register_rule("numpy.exp", lambda x: S((7,), "int8"))
    assert eval_shape(lambda x: np.polyfit(x[0], x[0], 2), X) == S((3,), "float64")
    assert eval_shape(lambda x: np.exp(x), X) == S((7,), "int8")
    assert np.exp(np.zeros(1)) == 1


def test_a_dotted_name_may_be_registered_before_its_module_is_imported(monkeypatch):
    register_rule("fast_kernels.attend", lambda q: q)
    assert rules.find_rule("fast_kernels.attend") is not None
    kernels = types.ModuleType("fast_kernels")
    kernels.attend = original = lambda q: 1 / 0
    monkeypatch.setitem(sys.modules, "fast_kernels", kernels)
    assert eval_shape(lambda q: kernels.attend(q), X) == X
    assert kernels.attend is original and rules.find_rule(original) is not None


def test_a_rule_reaches_a_partial_of_its_function():
    register_rule(opaque, opaque_rule)
    thrice = functools.partial(opaque, copies=3)
    assert eval_shape(thrice, X) == eval_shape(lambda x: thrice(x), X) == S(("9*B",), "float32")


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_rule_for_a_method_applies_and_leaves_its_class_as_it_was(backend):
    class Features:
        bins = 5

        def compute(self, x):
            raise OSError("compiled")

        @staticmethod
        def clean(x):
            raise OSError("compiled")

        def __call__(self, x):
            return self.compute(self.clean(x))

    before, features = dict(vars(Features)), Features()
    register_rule(Features.compute, lambda self, x: S((x.shape[0], self.bins), x.dtype))
    register_rule(Features.clean, lambda x: x)
    for fn in (features, features.compute, lambda x: Features().compute(x)):
        assert eval_shape(fn, X, backend=backend) == S(("B", 5), "float32")
    assert vars(Features) == before


@pytest.mark.parametrize("target", [textwrap.TextWrapper.wrap, "textwrap.TextWrapper.wrap"])
def test_a_rule_for_a_method_of_a_library(target):
    register_rule(target, lambda self, x: S((self.width,), x.dtype))
    assert eval_shape(lambda x: textwrap.wrap(x, 7), X) == S((7,), "float32")
    assert textwrap.wrap("a b", 1) == ["a", "b"]
