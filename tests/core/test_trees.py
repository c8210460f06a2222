import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import jax
import numpy as np
import pytest
import torch

from shapespec import ShapeDtypeStruct, ShapeSpecError, spec_of
from shapespec.core.trees import format_path, leaves_with_paths

ARRAY, SPEC = np.zeros((2, 3), "int32"), ShapeDtypeStruct((2, 3), "int32")
Pair = namedtuple("Pair", "ids name")


@dataclasses.dataclass(frozen=True)
class Batch:
    ids: object

    def __post_init__(self):
        self.ids.sum()


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, child):
        self.child = child

    def tree_flatten(self):
        return (self.child,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize(
    "kind", [dict, OrderedDict, UserDict, MappingProxyType, lambda items: defaultdict(list, items)]
)
def test_mappings_keep_their_type_and_order(kind):
    tree = kind({"z": ARRAY, "a": None})
    result = spec_of(tree)
    assert type(result) is type(tree) and list(result.items()) == [("z", SPEC), ("a", None)]
    assert tree["z"] is ARRAY


def test_other_containers_and_leaves():
    marker = object()
    pair, batch, node, rest = spec_of(
        [Pair(ARRAY, "x"), Batch(ARRAY), Node({"k": ARRAY}), (marker, Batch, torch.tensor(ARRAY))]
    )
    assert pair == Pair(SPEC, "x") and batch.ids == SPEC and node.child == {"k": SPEC}
    assert rest == (marker, Batch, SPEC)


def test_paths_read_as_python():
    leaves = leaves_with_paths({"x": [Pair(1, 2)], 3: None})
    paths = [format_path(path, "batch") for path, _ in leaves]
    assert paths == ['batch["x"][0].ids', 'batch["x"][0].name', "batch[3]"]


def test_cyclic_and_deep_trees_are_refused_and_shared_ones_are_quick():
    cyclic, deep, shared = {"items": []}, [], [ARRAY]
    cyclic["items"].append(cyclic)
    for _ in range(100_000):
        deep = [deep]
    for _ in range(100):
        shared = [shared, shared]
    with pytest.raises(ShapeSpecError, match="cyclic"):
        spec_of(cyclic)
    with pytest.raises(ShapeSpecError, match="too deep"):
        spec_of(deep)
    assert len(spec_of(shared)) == 2
