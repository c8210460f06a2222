import dataclasses
import json
from collections.abc import Iterator
from typing import Annotated, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import Inexact, Key

from shapespec import Dim, ShapeDtypeStruct, ShapeSpecError, Spec, check, spec_of
from shapespec.contracts import (
    ContractError,
    batch_spec,
    diff_specs,
    example,
    join_specs,
    spec_from_json,
    spec_to_json,
    spec_tree,
    unbatch_spec,
)


class Sample(TypedDict):
    ids: Annotated[torch.Tensor, Spec("int64[T+1] in 1..V-1")]
    mask: NotRequired[Annotated[np.ndarray, Spec("bool[T]")] | None]
    name: str


@dataclasses.dataclass(frozen=True)
class State:
    weights: Inexact[jax.Array, "i o"]  # noqa: F722
    key: Key[jax.Array, ""]  # noqa: F722
    step: int = 7


class Pair(NamedTuple):
    x: object
    y: object


AXES = ["B", "T", "T+1", "2*B", "T/4", "3", "_", "T<=64", "B>=9", "D%H==0", "#B"]
specs = st.builds(
    lambda dtype, axes, run, clause: Spec(f"{dtype}[{', '.join([*run, *axes])}] {clause}"),
    st.sampled_from(["int", "int32|uint8", "float", "bfloat16", "any"]),
    st.lists(st.sampled_from(AXES), max_size=3),
    st.sampled_from([(), (), ("...",), ("*lead",)]),
    st.sampled_from(["", "in 1..9", "in 0..B", "on cpu"]),
)


def test_batching_agrees_with_the_default_collate():
    sample = {"ids": torch.zeros(5).long(), "xy": Pair(torch.zeros(()), torch.zeros(2, 3))}
    batch = spec_of(torch.utils.data.default_collate([sample] * 4))
    assert batch_spec(spec_of(sample), 4) == batch
    assert unbatch_spec(batch) == spec_of(sample)


def test_batching_a_type():
    batch = {"ids": Spec("int64[B, T+1] in 1..V-1"), "mask": Spec("bool[B, T]"), "name": str}
    assert batch_spec(Sample) == batch
    assert unbatch_spec(batch) == spec_tree(Sample)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: unbatch_spec({"loss": "float[]"}), "loss is float"),
        (lambda: unbatch_spec({"a": "int[4]", "b": "int[5]"}), "4 in a and 5 in b"),
        (lambda: join_specs({"a": "int[4]"}, {"b": "int[4]"}), "only one has a"),
        (lambda: join_specs({"a": "int[4]"}, {"a": None}), "and None at a"),
        (lambda: spec_tree(list[Sample]), "no fixed set of leaves"),
        (lambda: spec_tree({"a": "int[4"}), "a: bad spec"),
        (lambda: example("int[T<=4] where T>5"), "no sizes"),
        (lambda: example("int[T]", backend="tf"), "backend"),
        (lambda: example("uint8[T] in 300..400"), "can't make"),
    ],
)
def test_refusals_name_their_cause(call, words):
    with pytest.raises(ShapeSpecError, match=words):
        call()


def test_a_join_keeps_axes_that_vary_together():
    joined = join_specs(["int32[8, 5]", "bool[8]"], ["int64[3, 5]", "bool[3]"])
    assert joined == [Spec("int32|int64[n1, 5]"), Spec("bool[n1]")]
    assert join_specs("int[B] in 0..5", "int[B] in -1..3") == Spec("int[B] in -1..5")
    assert join_specs("int[B]", "int[B, 1]") == Spec("int[B] | int[B, 1]")


@given(st.tuples(specs, specs), st.tuples(specs, specs))
def test_a_join_fits_what_either_side_fits(first, second):
    joined = join_specs(first, second)
    for side in (first, second):
        assert isinstance(check(example(side), joined), dict)


def test_diff():
    old = {"position_ids": ShapeDtypeStruct((4, 32), "int64"), "same": "int8[B,T]", "gone": None}
    new = {"position_ids": np.zeros((4, 64), "int64"), "same": "int8[B, T]", "x": ["bool[]"]}
    assert diff_specs(old, new) == [
        "position_ids: int64[4, 32] -> int64[4, 64]",
        "gone: None -> absent",
        "x[0]: absent -> bool[]",
    ]
    assert diff_specs(Sample, Sample) == []


def test_json_both_ways():
    length = Dim("T", max=64, multiple_of=8)
    tree = {
        "a": (ShapeDtypeStruct((2, length + 1), "bfloat16"), [Spec("int[...] in 0..9"), None]),
        "b": {1: "train", None: 2.5},
        "c": str,
    }
    back = spec_from_json(spec_to_json(tree).encode("utf-8-sig"))
    assert back == tree
    assert back["a"][0].shape[1].bounds == (9, 65)


def test_a_class_comes_back_from_json_as_its_fields():
    loaded = spec_from_json(spec_to_json(State))
    assert check(example(State), loaded) == {"i": 3, "o": 5}
    with pytest.raises(ContractError, match="weights: missing"):
        check(Pair(1, 2), loaded)


KEYS = ["dict", "items", "tuple", "value", "type", "shape", "dtype", "dims", "class", "fields"]
json_data = st.recursive(
    st.sampled_from([None, 1, True, "int[B]", "x", "str", "B"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=12,
)


@given(json_data)
def test_damaged_json_gives_our_error_or_a_tree(data):
    try:
        tree = spec_from_json(json.dumps({"version": 1, "spec": data}))
    except ShapeSpecError:
        return
    text = spec_to_json([tree])
    assert spec_to_json(spec_from_json(text)) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "not the JSON"), ('{"version": 2}', "version 2"), ("[" * 10**5, "too deep")],
)
def test_unreadable_json(text, words):
    with pytest.raises(ShapeSpecError, match=words):
        spec_from_json(text)


@given(st.lists(specs, max_size=3), st.sampled_from(["numpy", "torch"]))
def test_an_example_conforms(tree, backend):
    assert isinstance(check({"x": example(tree, backend=backend)}, {"x": tree}), dict)


def test_examples_of_types():
    sample = example(Sample, T=4, V=10)
    assert sample["ids"].tolist() == [1] * 5 and isinstance(sample["mask"], np.ndarray)
    assert example(State).step == 7
    assert check(next(example(Iterator[Sample])), Sample) == {"T": 3}
    assert check(example("float32[N] in 0.1..0.2"), "float32[N] in 0.1..0.2") == {"N": 3}
