"""The record of how an unknown array was made, and replaying it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Data = NDArray[Any]
Fills = Mapping["Node", Data]
Values = dict["Node", Any]  # each in its framework's own form

# The elements that patches may copy for one question, and for one float, which most jobs only log.
_MAX_PATCHED, _MAX_PATCHED_FOR_SCORE = 1 << 29, 1 << 23


class Effect(Enum):
    """What a cheap operation does with numbers, where that matters for a draw."""

    PICKS = auto()  # gives positions, as argmax, top-k and sampling do
    COUNTS = auto()  # sums up or tests a whole array
    SQUASHES = auto()  # takes scores to 0..1


class Source(NamedTuple):
    """What the numbers that fill a node may be."""

    bounds: tuple[int, int] | None = None  # of integers
    sign: int = 0  # of floats: 1 for 0..1, -1 for negative ones
    distinct_along: int | None = None  # an axis of positions that don't repeat
    is_replicated: bool = False  # the same on every rank, as a weight is
    seed: int | None = None  # agreed between ranks
    is_diagonal: bool = False


POSITIVE_WEIGHT = Source(sign=1, is_replicated=True)


class Recipe(NamedTuple):
    inputs: Sequence[Node]
    run: Callable[[Sequence[Any]], Any]
    effect: Effect | None = None
    is_patch: bool = False  # it copies a large array to change a small part


class Node:
    """One array of a record. An engine's subclass says how it was made."""

    __slots__ = ()

    shape: tuple[int, ...]
    kind: Literal["f", "i", "b"]
    value: Any  # None until it is drawn
    is_exact: bool

    def recipe(self) -> Recipe | None:
        """None for a source."""
        raise NotImplementedError

    def is_cut_off(self) -> bool:
        """Of a source: whether only its size made it one, so that a draw may not fit its inputs."""
        return False

    def costly_recipe(self) -> Recipe | None:
        """Of one that is cut off: a recipe, if it can be replayed where that is worth the time."""
        return None

    def source(self) -> Source:
        return Source()

    def make_source(self) -> None:
        """Forget how it was made, as its operation can't be replayed."""
        raise NotImplementedError

    def keep(self, value: Any) -> None:
        """Fix its value for good, and let go of its inputs."""
        self.value = value
        self.make_source()

    def from_numpy(self, data: Data) -> Any:
        return data

    def to_numpy(self, value: Any) -> Data:
        data: Data = value
        return data

    def without_nan(self, value: Any) -> Any:
        """The very same object if it has none."""
        raise NotImplementedError


class ReplayError(Exception):
    """A real kernel refuses these numbers, or makes NaN of them."""

    def __init__(self, node: Node, is_nan: bool) -> None:
        self.node, self.is_nan = node, is_nan


class Question:
    """All that has to be filled and replayed to know one node."""

    def __init__(self, node: Node, *, at_any_cost: bool = False) -> None:
        self.node = node
        self.sources: list[Node] = []
        self.exact: list[Node] = []
        self.recipes: dict[Node, Recipe] = {}  # each after its inputs
        self._settled: Values = {}
        self._walk(at_any_cost)

    def _walk(self, at_any_cost: bool) -> None:
        seen: set[Node] = set()
        is_score = self.node.kind == "f" and math.prod(self.node.shape) == 1
        room = _MAX_PATCHED_FOR_SCORE if is_score else _MAX_PATCHED
        pending: list[tuple[Node, Recipe | None]] = [(self.node, None)]
        while pending:
            node, recipe = pending.pop()
            if recipe is not None:
                self.recipes[node] = recipe
            elif node not in seen:
                seen.add(node)
                if node.value is not None:
                    self._settled[node] = node.value
                    self.exact += [node] * node.is_exact
                    continue
                recipe = node.recipe() or (node.costly_recipe() if at_any_cost else None)
                if recipe is not None and recipe.is_patch and not at_any_cost:
                    room -= math.prod(node.shape)
                    recipe = recipe if room >= 0 else None
                if recipe is None:
                    self.sources.append(node)
                else:
                    pending.append((node, recipe))
                    pending += ((each, None) for each in reversed(recipe.inputs))

    def has(self, effect: Effect) -> bool:
        return any(recipe.effect is effect for recipe in self.recipes.values())

    def is_guess(self) -> bool:
        """Whether it is a truth value that no real numbers may give, for want of a replay."""
        is_truth = self.node.kind == "b" and math.prod(self.node.shape) == 1
        return is_truth and any(source.is_cut_off() for source in self.sources)

    def nearest_first(self) -> Iterator[Node]:
        """The nodes that are still open, by their distance from the one that is asked for."""
        found = {self.node: None}
        queue = [self.node]
        for node in queue:
            if node.value is None:
                yield node
            for each in self.recipes[node].inputs if node in self.recipes else ():
                if each not in found:
                    found[each] = None
                    queue.append(each)

    def replay(self, fills: Fills, *, mend_nan: bool = False) -> Values:
        """Every node's value for these numbers. Nothing is kept."""
        values = self._settled | {node: node.from_numpy(fills[node]) for node in self.sources}
        for node, recipe in self.recipes.items():
            try:
                value = recipe.run([values[each] for each in recipe.inputs])
            except Exception as error:
                raise ReplayError(node, is_nan=False) from error
            values[node] = node.without_nan(value) if node.kind == "f" else value
            if values[node] is not value and not mend_nan:
                raise ReplayError(node, is_nan=True)
        return values

    def try_replay(self, fills: Fills) -> Values | None:
        try:
            return self.replay(fills)
        except ReplayError:
            return None

    def keep(self, values: Values) -> None:
        for node in (*self.sources, *self.recipes):
            node.keep(values[node])
