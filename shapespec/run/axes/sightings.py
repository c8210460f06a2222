"""Arrays as `shapespec shapes` has seen them, and the names that their axes turn out to have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shapespec.contracts.arrays import framework_of
from shapespec.contracts.dtype_sets import name_of_dtype
from shapespec.report.locations import Location
from shapespec.run.axes.factors import Axes, Factors
from shapespec.run.axes.graph import Op, Vertex, VertexOf
from shapespec.run.axes.names import Names
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.kernel.bus import Events

_MAX_WAITING = 20_000
_MAX_OTHER_PASSES = 8
AxisNames = tuple[str | None, ...]


@dataclass(eq=False, slots=True)
class Sighting:
    dtype: str
    shape: tuple[Any, ...]
    framework: str | None
    names: AxisNames = ()  # once a pass has told them
    declared: AxisNames = ()  # by a spec
    node: Vertex | None = None
    line: Location | None = None  # which has made it

    @property
    def is_named(self) -> bool:
        return any(self.names)


class Sightings:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._waiting: list[Sighting] = []
        events.on(ForwardPass, self.name_waiting)

    def of(self, array: Any, line: Location | None = None, *, to_name: bool = True) -> Sighting:
        dtype, shape = name_of_dtype(array.dtype), tuple(array.shape)
        seen = Sighting(dtype, shape, framework_of(type(array)), line=line)
        if to_name and len(self._waiting) < _MAX_WAITING:
            seen.node = next(iter(self._events.ask(VertexOf(array))), None)
            if seen.node is not None or seen.framework == "jax":
                self._waiting.append(seen)
        return seen

    def name_waiting(self, forward: ForwardPass | None = None) -> None:
        """Arrays that lead to no loss, as in an evaluation, end passes of their own."""
        waiting, self._waiting = self._waiting, []
        factors = forward.factors if forward else Factors()
        nodes = _traced(forward, [seen for seen in waiting if seen.node is None])
        nodes |= {seen: [seen.node] for seen in waiting if seen.node is not None}
        axes = {seen: [factors.of(node) for node in found] for seen, found in nodes.items()}
        names = Names(factors)
        for seen, found in axes.items():
            for axis, name in zip(found[0], seen.declared, strict=False):
                if name and len(axis) == 1 and len(set(found)) == 1:
                    names.give(axis[0].dimension, name)
        if forward is not None:
            forward.add_names(names)
        read, room = set(forward.nodes if forward else ()), _MAX_OTHER_PASSES
        for seen in reversed(waiting):
            node = seen.node
            if not room or node is None or node in read or not node.has_data:
                continue
            if not any(_agreed(names, axes[seen])):
                other = ForwardPass([node], factors)
                other.add_names(names)
                read.update(other.nodes)
                room -= node.has_weights
        for seen, found in axes.items():
            seen.names, seen.node = _agreed(names, found), None


def _agreed(names: Names, candidates: Sequence[Axes]) -> AxisNames:
    columns = ({names.of(axis) for axis in column} for column in zip(*candidates, strict=True))
    return tuple(column.pop() if len(column) == 1 else None for column in columns)


def _traced(forward: ForwardPass | None, waiting: list[Sighting]) -> dict[Sighting, list[Vertex]]:
    """JAX has rewritten its program since we saw the tracers, so they go by shape and by line."""
    by_shape = defaultdict[object, list[Vertex]](list)
    for node in forward.nodes if forward and waiting else ():
        if (node.has_data and node.has_weights) or node.op in (Op.WEIGHT, Op.INPUT):
            by_shape[node.shape].append(node)
    lines = {node: node.source.locate() for nodes in by_shape.values() for node in nodes}
    found = {}
    for seen in waiting:
        if nodes := by_shape.get(seen.shape):
            found[seen] = [node for node in nodes if lines[node] == seen.line][-1:] or nodes
    return found
