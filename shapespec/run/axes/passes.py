"""One pass as the analyses see it: its attention and recurrences, its batch and its time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from shapespec.run.axes.factors import Axis, Dimension, Factors, Meaning, size_of
from shapespec.run.axes.graph import POINTWISE, Flow, Op, leading_to
from shapespec.run.axes.targets import NextInputs, is_prediction, next_inputs

_PASSING = POINTWISE | {Op.RESHAPE, Op.PERMUTE, Op.BROADCAST}


class ForwardPass:
    """The event for a pass that is about to be differentiated, with all that its losses need."""

    def __init__(self, losses: Sequence[Flow]) -> None:
        self.losses, self.factors = losses, Factors()
        self.nodes = nodes = leading_to(losses)
        self.users: dict[Flow, list[Flow]] = {node: [] for node in nodes}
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
        return dimension.meaning is Meaning.BATCH or dimension in self.rows

    def after(self, node: Flow) -> Iterator[tuple[Flow, Flow]]:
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
    def sequences(self) -> list[tuple[Flow, Axis]]:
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

    def _weighs(self, user: Flow, operand: Flow, axis: Axis) -> bool:
        if user.op is not Op.PRODUCT or not all(map(is_prediction, user.inputs)):
            return False
        return self.factors.of(operand)[-1 if operand is user.inputs[0] else -2] == axis

    @cached_property
    def names(self) -> dict[Dimension, str]:
        """Of whole dimensions. The longest-lived form of each gets the plain name."""
        times = [self.factors.of(each.entry)[each.time] for each in self.next_inputs]
        batches = [*self.rows]
        for node in self.nodes:
            if node.op is Op.TAKE and node.inputs[0].is_weight and len(node.shape) == 3:
                first, second = self.factors.of(node)[:2]
                is_second = any(axis == first for _, axis in self.sequences)
                times.append(first if is_second and not self._has_batch(first) else second)
        times += [axis for _, axis in self.sequences]
        found = [axis[0].dimension for axis in times if len(axis) == 1 and axis[0].is_whole]
        found = [d for d in found if d.meaning is Meaning.DATA and not self.is_batch(d)]
        names = dict.fromkeys(found[:1], "T")
        first = next((node for node in self.nodes if is_prediction(node)), None)
        for node in filter(is_prediction, self.nodes):
            batches += [
                factor.dimension
                for axis in self.factors.of(node)
                for factor in axis
                if factor.dimension.meaning is Meaning.BATCH
                or (node is first and factor.is_data and factor.dimension not in found)
            ][:1]
        batches.sort(key=lambda dimension: not self.is_batch(dimension))
        return names | dict.fromkeys(batches[:1], "B")

    def _has_batch(self, axis: Axis) -> bool:
        return any(self.is_batch(factor.dimension) for factor in axis)

    def name_of(self, dimension: Dimension) -> str | None:
        for named, name in self.names.items():
            is_batch = named.meaning is dimension.meaning is Meaning.BATCH
            if dimension.root is named.root or (is_batch and dimension.parent is None):
                more = 0 if is_batch and dimension.parent is None else dimension.size - named.size
                return f"{name}{more:+}" if abs(more) in (1, 2) else None if more else name
        return None

    def text_of(self, axis: Axis) -> str:
        """Such as `B*T`, `B*4`, or the size where no factor has a name."""
        names = [self.name_of(f.dimension) if f.is_whole else None for f in axis]
        if not any(names):
            return str(size_of(axis))
        parts = [name or str(factor.size) for name, factor in zip(names, axis, strict=True)]
        return "*".join(p if p.isalnum() or len(parts) == 1 else f"({p})" for p in parts)

    def shape_of(self, node: Flow) -> str:
        return f"[{', '.join(map(self.text_of, self.factors.of(node)))}]"
