import functools
import itertools

import pytest

from shapespec.core.objects import attributes_of, closure_of, members_of, wrapped_by
from shapespec.core.walking import autograd_nodes, breadth_first


def test_each_object_comes_once_and_the_nearest_first():
    far, near = [], []
    root = [[far, near], near]
    far.append(root)
    assert [*map(id, breadth_first([root], iter))] == [*map(id, (root, root[0], near, far))]


def test_objects_that_are_made_on_the_way_are_not_taken_for_earlier_ones():
    walk = breadth_first([[0]], lambda held: [[held[0] + 1]])
    assert [held[0] for held in itertools.islice(walk, 50)] == [*range(50)]


def test_the_limit_counts_what_was_looked_into():
    def inside(number):
        return [] if number % 2 else [number + 1, number + 2]

    assert [*breadth_first([0], inside, key=lambda _: None, limit=2)] == [0, 1, 2, 3, 4]


def test_autograds_nodes_come_with_their_least_distance():
    torch = pytest.importorskip("torch")
    weight = torch.ones(2, requires_grad=True)
    nodes = autograd_nodes([(weight.exp().exp() + weight).sum(), torch.ones(2)])
    names = [(type(node).__name__[:3], distance) for node, distance in nodes]
    assert names == [("Sum", 0), ("Add", 1), ("Exp", 2), ("Acc", 2), ("Exp", 3)]


def test_an_object_is_read_without_running_its_code():
    class Unhashable(type):
        __hash__ = None

    class Holder:
        __slots__ = ("__dict__", "kept", "unset")

        def __getattribute__(self, name):
            raise AssertionError(name)

    holder, odd = Holder(), Unhashable("Odd", (), {})()
    holder.kept, holder.other, odd.value = 1, 2, 3
    assert attributes_of(holder) == {"kept": 1, "other": 2} and attributes_of(odd) == {"value": 3}
    assert members_of([5, 6, 7], 2) == {0: 5, 1: 6} and len(members_of(holder, 1)) == 1


def test_closures_and_wrappers():
    def function():
        return early, late

    early = 1
    assert closure_of(function) == {"early": 1}
    late = 2
    assert wrapped_by(functools.partial(function, 3, size=4)) == [function, 3, 4]
    assert wrapped_by(property(function)) == wrapped_by(staticmethod(function)) == [function]
