"""One pass as the analyses see it: its attention and recurrences, its batch and its time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from shapespec.run.axes.factors import Axis, Dimension, Factors, Meaning
from shapespec.run.axes.graph import POINTWISE, Op, Vertex, leading_to
from shapespec.run.axes.names import Names
from shapespec.run.axes.targets import NextInputs, is_prediction, next_inputs

_PASSING = POINTWISE | {Op.RESHAPE, Op.PERMUTE, Op.BROADCAST}


class ForwardPass:
    """The event for a pass that is about to be differentiated, with all that its losses need."""

    def __init__(self, losses: Sequence[Vertex], factors: Factors | None = None) -> None:
        self.losses, self.factors = losses, factors or Factors()
        self.nodes = nodes = leading_to(losses)
        self.users: dict[Vertex, list[Vertex]] = {node: [] for node in nodes}
        for node in nodes:
            self.factors.of(node)
            for x in node.inputs:
                self.users[x].append(node)

    @cached_property
    def next_inputs(self) -> list[NextInputs]:
        return next_inputs(self.nodes)

    @cached_property
    def rows(self) -> set[Dimension]:
        """Where labels are the next inputs along one axis, the other one holds the samples."""
        pairs = (each for each in self.next_inputs if each.rank == 2)
        axes = (self.factors.of(each.entry)[1 - each.time] for each in pairs)
        return {axis[0].dimension for axis in axes if len(axis) == 1}

    def is_batch(self, dimension: Dimension) -> bool:
        """A loader may also hand out steps of time, along which the labels are then shifted."""
        if dimension.meaning is not Meaning.BATCH:
            return dimension in self.rows
        times = (self.factors.of(each.entry)[each.time] for each in self.next_inputs)
        return not any(f.dimension.root is dimension.root for axis in times for f in axis)

    def after(self, node: Vertex) -> Iterator[tuple[Vertex, Vertex]]:
        """The first nodes that do more than rearrange or scale a result, each with its operand."""
        pending, seen = [node], {node}
        for each in pending:
            for user in self.users[each]:
                if user.op not in _PASSING:
                    yield user, each
                elif user not in seen and len(seen) < 64:
                    seen.add(user)
                    pending.append(user)

    @cached_property
    def sequences(self) -> list[tuple[Vertex, Axis]]:
        """Each attention and recurrence, with the axis along which it runs."""
        found = []
        for node in filter(is_prediction, self.nodes):
            if node.op is Op.RECUR:
                found.append((node, self.factors.of(node)[node.detail[0]]))
            elif node.op is Op.ATTENTION:
                found.append((node, self.factors.of(node.inputs[1])[-2]))
            elif node.op is Op.SOFTMAX and len(node.detail) == 1:
                axis = self.factors.of(node)[node.detail[0]]
                if any(self._weighs(user, x, axis) for user, x in self.after(node)):
                    found.append((node, axis))
        return found

    def _weighs(self, user: Vertex, operand: Vertex, axis: Axis) -> bool:
        if user.op is not Op.PRODUCT or not all(map(is_prediction, user.inputs)):
            return False
        return self.factors.of(operand)[-1 if operand is user.inputs[0] else -2] == axis

    @cached_property
    def names(self) -> Names:
        names = Names(self.factors)
        self.add_names(names)
        return names

    def add_names(self, names: Names) -> None:
        """Without a loader or labels to go by, the batch is the first axis of the first layer."""
        of, guesses = self.factors.of, [node for node in self.nodes if is_prediction(node)]
        times = [of(each.entry)[each.time] for each in self.next_inputs]
        times += [axis for _, axis in self.sequences]
        for node in guesses:
            if node.op is Op.TAKE and node.inputs[0].is_weight and len(node.shape) == 3:
                first, second = of(node)[:2]
                times.append(first if first in times and second not in times else second)
        wholes = [axis[0].dimension for axis in times if len(axis) == 1 and axis[0].is_whole]
        found = [d for d in wholes if d.meaning is Meaning.DATA and not self.is_batch(d)]
        every = [f.dimension for node in self.nodes for axis in of(node) for f in axis]
        batches = [d for d in dict.fromkeys(every) if self.is_batch(d) and d.parent is None]
        batches = batches or [*self.rows]
        if not batches and guesses and guesses[0].shape[:1] != (1,):
            leading = [f for axis in of(guesses[0])[:-1] for f in axis if f.is_data]
            roots = {dimension.root for dimension in found}
            batches = [f.dimension for f in leading if f.dimension.root not in roots][:1]
        for dimension in batches:
            if dimension.size == batches[0].size:
                names.give(dimension, "B")
        unnamed = (dimension for dimension in found if not names.knows_kin_of(dimension))
        for name, dimension in zip("TS", unnamed, strict=False):
            names.give(dimension, name)

    def shape_of(self, node: Vertex) -> str:
        return f"[{', '.join(map(self.names.text_of, self.factors.of(node)))}]"
