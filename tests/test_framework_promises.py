"""Each promise of docs/building-a-framework.md, in the page's order."""

import dataclasses
import inspect
import json
import subprocess
import sys
import typing
import warnings
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import SearchStrategy

import shapespec
from shapespec import ShapeDtypeStruct as S
from shapespec import (
    ShapeSpecError,
    Spec,
    SpecDataset,
    check,
    checked,
    contracts,
    eval_shape,
    spec_of,
    tokens,
)
from shapespec.contracts import (
    ContractError,
    batch_spec,
    diff_specs,
    example,
    join_specs,
    spec_from_json,
    spec_to_json,
    spec_tree,
    strategy,
    unbatch_spec,
)
from tests.static.projects import check_in, module, write

PUBLIC = {
    name: getattr(package, name)
    for package in (shapespec, contracts, tokens)
    for name in package.__all__
}
Ids = Annotated[Any, Spec("int[B, T]")]
IDS = np.ones((2, 6), "int32")


@dataclasses.dataclass
class OnRank:
    rank: int


class Batch(TypedDict):
    ids: Ids
    labels: Ids | OnRank
    mask: NotRequired[Annotated[Any, Spec("bool[B, T]")]]


@dataclasses.dataclass
class Fields:
    ids: Ids


class Pair(NamedTuple):
    ids: Ids


def test_importing_loads_no_framework_but_numpy():
    code = "from shapespec import *; from shapespec.contracts import *"
    code += "; import sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & {"numpy", "jax", "torch", "hypothesis", "pyarrow"} == {"numpy"}


def classes_in(hint):
    yield from [hint] * isinstance(hint, type)
    for argument in typing.get_args(hint):
        yield from classes_in(argument)


def test_the_package_is_typed_and_what_it_returns_can_be_imported():
    assert Path(shapespec.__file__).with_name("py.typed").exists()
    hints, known = [], {**PUBLIC, "SearchStrategy": SearchStrategy}
    for value in PUBLIC.values():
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            assert all(each.annotation is not each.empty for each in parameters), value
            hints.append(eval(value.__annotations__["return"], value.__globals__, known))
        elif dataclasses.is_dataclass(value) or value is ContractError:
            names = vars(sys.modules[value.__module__])
            fields = inspect.get_annotations(value).items()
            hints += [eval(hint, names, known) for name, hint in fields if name[0] != "_"]
    ours = {c for hint in hints for c in classes_in(hint) if c.__module__.startswith("shapespec")}
    assert shapespec.LoaderTrace in ours and ours <= set(PUBLIC.values())


# A good call of each public function. Each argument in turn is then replaced by each bad value.
CALLS = {
    "Dim": {"name": "B"},
    "dims": {"names": "B T"},
    "ShapeDtypeStruct": {"shape": (2,), "dtype": "int32"},
    "Spec": {"text": "int[B]"},
    "SpecDataset": {"sample_spec": Spec("int[3]"), "length": 4},
    "TokenBlocks": {"path": "tokens.npy", "block_size": 2},
    "batch_spec": {"spec": "int[T]"},
    "causal_batch": {"blocks": IDS},
    "check": {"value": IDS, "spec": "int[B, T]"},
    "checked": {"target": lambda: None},
    "diff_specs": {"old": "int[T]", "new": "int[T]"},
    "dummy_batches": {"batch_size": 2, "sequence_length": 4, "vocab_size": 9},
    "eval_shape": {"fn": lambda: None},
    "example": {"spec": "int[T]"},
    "join_specs": {"first": "int[T]", "second": "int[T]"},
    "scan_tokens": {"path": "tokens.npy", "vocab_size": 9},
    "spec_from_json": {"text": spec_to_json("int[T]")},
    "spec_of": {"tree": IDS},
    "spec_to_json": {"spec": "int[T]"},
    "spec_tree": {"spec": "int[T]"},
    "strategy": {"spec": "int[T]"},
    "token_to_char": {"scores": np.ones((1, 1)), "offsets": [(0, 1)], "length": 1},
    "trace_loader": {"loader": [IDS], "progress": False},
    "unbatch_spec": {"spec": "int[T]"},
}
CYCLE = []
CYCLE.append(CYCLE)
BAD = [None, -1, 1.5, "", "int[", b"\xff", object(), [None], {1: 2}, CYCLE, np.ones((2, 2))]


@pytest.mark.parametrize("name", CALLS)
def test_every_error_is_a_shapespec_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("tokens.npy", IDS[0])
    signature, foreign = inspect.signature(PUBLIC[name]), []

    def call(**changes):
        bound = inspect.BoundArguments(signature, {**CALLS[name], **changes})
        bound.apply_defaults()
        result = PUBLIC[name](*bound.args, **bound.kwargs)
        if name in ("SpecDataset", "TokenBlocks", "dummy_batches"):
            next(iter(result), None)

    call()
    for key, parameter in signature.parameters.items():
        is_switch = "bool" in str(parameter.annotation)  # which takes whatever has a truth value
        for bad in () if is_switch or str(parameter).startswith("*") else BAD:
            try:
                with warnings.catch_warnings(action="ignore"):
                    call(**{key: bad})
            except ShapeSpecError:
                pass
            except Exception as error:
                foreign.append(f"{key}={bad!r}: {error!r:.80}")
    assert not foreign, "\n".join(foreign)


def test_every_error_class_of_ours_is_one():
    errors = [v for v in PUBLIC.values() if isinstance(v, type) and issubclass(v, Exception)]
    assert all(issubclass(error, (ShapeSpecError, Warning)) for error in errors) and errors


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, torch.as_tensor, spec_of])
def test_any_takes_every_framework_and_specs(convert):
    assert check({"ids": convert(IDS), "labels": OnRank(3)}, Batch) == {"B": 2, "T": 6}


def test_a_spec_tree_is_any_nesting_of_any_kind_of_leaf():
    tree = {"a": [Spec("int[T]"), ("int[T]",)], "b": Fields(S((6,), "int32"))}
    assert check({"a": [IDS, (IDS,)], "b": Fields(IDS)}, batch_spec(tree)) == {"B": 2, "T": 6}
    assert diff_specs(unbatch_spec(batch_spec(tree)), tree) == []


def test_the_tree_of_a_type_has_optional_keys_and_only_arrays():
    ids = Spec("int[B, T]")
    assert spec_tree(Batch) == {"ids": ids, "labels": ids, "mask": Spec("bool[B, T]")}


def test_leading_axes_must_agree():
    with pytest.raises(ShapeSpecError):
        unbatch_spec({"a": "int[B, T]", "b": "int[3, T]"})


def test_a_join_fits_both_and_a_diff_has_a_line_for_each_leaf():
    first, second = ({"a": np.ones((n, 2)), "b": np.ones(n), "c": np.ones(1)} for n in (3, 4))
    joined = join_specs(spec_of(first), spec_of(second))
    assert [check(value, joined) for value in (first, second)] == [{"n1": 3}, {"n1": 4}]
    assert [line[0] for line in diff_specs(spec_of(first), spec_of(second))] == ["a", "b"]


@pytest.mark.parametrize("cls", [Fields, Pair])
def test_json_has_a_version_and_names_no_class_to_import(cls):
    text = spec_to_json(cls)
    tree = spec_from_json(text)
    assert json.loads(text)["version"] == 1 and __name__ not in text
    assert dataclasses.is_dataclass(tree) and not isinstance(tree, cls)
    assert check(Fields(IDS), tree) == check(Pair(IDS), tree) == {"B": 2, "T": 6}


def test_an_example_is_nearest_to_zero_and_each_dim_has_its_own_size():
    spec = ["int[A, B] in 5..9", "int[C] in -9..-2", "float[C]"]
    values = example(spec, backend="torch", A=7)
    assert [value.unique().item() for value in values] == [5, -2, 0]
    sizes = check(values, spec)
    assert sizes["A"] == 7 and sizes["B"] != sizes["C"] and max(sizes["B"], sizes["C"]) < 17


def test_a_spec_shows_its_parts():
    spec = Spec("int32[B, 4] in 0..9 on cuda")
    assert (spec.dtype, spec.range, spec.device) == ("int32", (0, 9), "cuda")
    assert list(map(str, spec.dims)) == ["B", "4"]


@pytest.mark.parametrize("spec", [Spec("int[B, T]"), Batch, Fields])
def test_a_declaration_goes_straight_in(spec):
    check(example(spec), spec)
    check(SpecDataset(spec, 3, sizes={"B": 2, "T": 6})[0], spec)
    check(eval_shape(lambda batch: batch, spec), spec)


def test_a_family_an_ellipsis_and_a_union_stand_for_one_member():
    spec = Annotated[Any, Spec("float[..., 3]")] | Annotated[Any, Spec("int[T]")]
    sample = SpecDataset(spec, 1, sizes={"batch": 2})[0]
    for found in (example(spec), sample, eval_shape(lambda x: x, spec)):
        assert (found.dtype, found.ndim, found.shape[1]) == ("float32", 2, 3)


@settings(max_examples=20, deadline=None, database=None)
@given(strategy(["int[B, T]", "bool[T, B]"], backend="torch", B=2))
def test_a_drawn_value_has_one_size_for_a_dim(value):
    assert value[0].shape == value[1].shape[::-1] and len(value[0]) == 2 and value[0].is_cpu


@pytest.mark.parametrize("library", ["attrs", "pydantic"])
def test_other_libraries_classes_are_checked_as_dataclasses_are(library):
    package = pytest.importorskip(library)
    members = {"__annotations__": {"ids": Ids}, "__module__": __name__}
    if library == "pydantic":
        cls = type("Model", (package.BaseModel,), members)
    else:
        cls = package.define(type("Model", (), members))
    assert check(cls(ids=IDS), cls) == {"B": 2, "T": 6}
    with pytest.raises(ContractError) as caught:
        check(cls(ids=IDS[0]), cls)
    assert [mismatch.path for mismatch in caught.value.mismatches] == ["value.ids"]


class Own:
    shape, dtype, device = (3,), "int32", "cuda:1"

    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2, 3])


def test_an_array_class_of_your_own():
    def with_range(ends):
        return type("Ranged", (Own,), {"shapespec_value_range": lambda self: ends})()

    for _ in range(2):
        assert check(Own(), "int[N] in 1..3 on cuda:1") == {"N": 3}
        assert check(with_range((7, 8)), "int[3] in 7..8") == {}
        assert check(with_range(None), "int[3] in 7..8") == {}
        for spec in ("int[3] on cpu", "int[3] in 1..2", "int[3] in 7..8"):
            with pytest.raises(ContractError):
                check(Own(), spec)
        with pytest.raises(ContractError, match=r"7\.\.8"):
            check(with_range((7, 8)), "int[3] in 1..3")


def test_a_check_that_is_off_costs_nothing_and_is_still_read(tmp_path):
    def fn(x: Ids): ...

    assert checked(enabled=False)(fn) is fn is not checked(enabled=True)(fn)
    source = """
        from shapespec import checked
        Rows = Annotated[Array, Spec("float[B, D]")]
        @checked(enabled=False)
        def bad(x: Rows) -> Rows: return x.T
    """
    write(tmp_path, {"model.py": module(source)})
    assert [finding.code for finding in check_in(tmp_path, ".").findings] == ["contract"]
