"""A reshape where a transpose was meant, and merged axes that meet in different orders."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from shapespec.report.findings import Finding
from shapespec.run.axes.factors import Axis, Factor, Meaning, Recut, recut_of, size_of, with_strides
from shapespec.run.axes.graph import Op, Vertex
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.kernel.session import Session

_TRANSPOSE = "transpose or permute to move an axis; a reshape leaves the elements in their order"
_ORDER = "merge both in the same order: transpose first, or use repeat_interleave for repeat"


def listen(session: Session) -> None:
    session.events.on(ForwardPass, partial(_check, session))


def _check(session: Session, forward: ForwardPass) -> None:
    """Only the first is reported, since all that follows it is out of order too."""
    with never_failing():
        found = [*_misused(forward), *_misaligned(forward)]
        if found:
            session.add_finding(min(found, key=lambda pair: pair[0].serial)[1])


def _misused(forward: ForwardPass) -> Iterator[tuple[Vertex, Finding]]:
    for node, axis in forward.sequences:
        if (recut := recut_of(axis)) and _is_no_sequence(forward, recut):
            yield node, _of_reshape(forward, recut, node, "positions")
    for node in forward.nodes:
        if (read := _read_as_features(node)) is not None:
            axis = forward.factors.of(read[0])[read[1]]
            recut = recut_of(axis) or _tangled_part(axis)
            if recut and _are_no_features(forward, recut):
                use = "classes" if node.op is Op.PICK else "features"
                yield node, _of_reshape(forward, recut, node, use)
        elif node.op in (Op.PRODUCT, Op.ATTENTION):
            recut = recut_of(forward.factors.of(node.inputs[0])[-1])
            if recut and recut.is_tangled and recut.twin and recut.twin.is_feature:
                yield node, _of_reshape(forward, recut, node, "features")


def _tangled_part(axis: Axis) -> Recut | None:
    """A later reshape may have added the heads. One that flattens it all has done no harm."""
    parts = [factor for factor in axis if factor.recut and factor.recut.is_tangled]
    recut = parts[0].recut if parts else None
    return recut if recut and size_of(parts) < size_of(recut.before) else None


def _read_as_features(node: Vertex) -> tuple[Vertex, int] | None:
    if node.op is Op.PRODUCT and node.inputs[1].is_weight:
        return node.inputs[0], -1
    if node.op is Op.PRODUCT and node.inputs[0].is_weight:
        return node.inputs[1], -2
    if node.op is Op.WINDOW and len(node.inputs) == 2:
        return node.inputs[0], 1
    if node.op is Op.PICK and not node.inputs[1].has_weights and node.shape[node.detail] == 1:
        return node.inputs[0], node.detail
    return None


def _is_no_sequence(forward: ForwardPass, recut: Recut) -> bool:
    """A window is a part of the positions, and sub-tokens are all of them with some features."""
    twin, axis = recut.twin, recut.axis
    if twin is None or not twin.is_data or twin in axis:
        return False
    if recut.is_tangled or any(forward.is_batch(factor.dimension) for factor in axis):
        return True
    return any(factor.is_feature for factor in axis)


def _are_no_features(forward: ForwardPass, recut: Recut) -> bool:
    """A patch has some positions, but it has all the features of each."""
    axis, twin = recut.axis, recut.twin
    if recut.is_tangled:
        return True
    if not any(factor.is_data for factor in axis):
        return False
    if any(forward.is_batch(factor.dimension) for factor in axis):
        return True
    if any(factor.is_feature and factor not in axis for factor in recut.before):
        return True
    if twin is None or twin in axis or any(factor.is_feature for factor in recut.before):
        return False
    return not recut.is_last or recut.before[-1] not in axis


def _of_reshape(forward: ForwardPass, recut: Recut, user: Vertex, use: str) -> Finding:
    node, first = recut.node, recut.before[0]
    if first.dimension.meaning is Meaning.COPY and first.merged_by is not None:
        message = "copies are laid one whole after the other, and are then read as side by side"
        notes = (
            f"the axis is {_spelt(forward, recut.before)}",
            f"at {node.source.locate()} it is split, as in {list(node.shape)}",
        )
        where = first.merged_by.source.locate()
        return Finding("warning", "scrambled-axes", message, *where, notes, _ORDER)
    has_batch = any(forward.is_batch(factor.dimension) for factor in recut.before)
    is_mixed = has_batch and (
        recut.is_tangled or any(forward.is_batch(factor.dimension) for factor in recut.axis)
    )
    effect = "mixes the samples of the batch" if is_mixed else "scrambles the axes"
    return Finding(
        "warning",
        "mixed-samples" if is_mixed else "scrambled-axes",
        f"a reshape of {forward.shape_of(node.inputs[0])} to {list(node.shape)} {effect}",
        *node.source.locate(),
        (f"at {user.source.locate()}, elements of another axis are then taken for {use}",),
        _TRANSPOSE,
    )


def _misaligned(forward: ForwardPass) -> Iterator[tuple[Vertex, Finding]]:
    for node, first, second in forward.factors.meetings:
        for one, other in ((first, second), (second, first)):
            if recut := _stands_in(one, other):
                yield node, _of_reshape(forward, recut, node, "those of the same size")
                break
        else:
            if _are_out_of_order(first, second):
                yield node, _of_order(forward, node, first, second)


def _stands_in(axis: Axis, other: Axis) -> Recut | None:
    """Does a part of `axis` that only has the size of a dimension meet that dimension?"""
    for factor, stride in with_strides(axis):
        recut = factor.recut
        if recut is None or recut.twin is None or recut.axis[-1] != factor:
            continue
        if not recut.twin.is_data or recut.twin in axis or not set(recut.axis) <= set(axis):
            continue
        if any(s == stride and _is_like(f, recut.twin) for f, s in with_strides(other)):
            return recut
    return None


def _is_like(first: Factor, second: Factor) -> bool:
    """Inputs and labels that come apart from each other have their axes in the same places."""
    one, other = first.dimension, second.dimension
    if first.size != second.size or not (first.is_whole and second.is_whole):
        return False
    is_input = one.meaning is other.meaning is Meaning.DATA and one.place is not None
    return one is other or (is_input and one.place == other.place)


def _are_out_of_order(first: Axis, second: Axis) -> bool:
    sizes = [[factor.size for factor in axis] for axis in (first, second)]
    is_permuted = sizes[0] != sizes[1] and sorted(sizes[0]) == sorted(sizes[1])
    for factor in filter(lambda factor: factor.is_data, first):
        scales = [
            {
                stride / each.low
                for each, stride in with_strides(axis)
                if each.dimension is factor.dimension or (is_permuted and _is_like(each, factor))
            }
            for axis in (first, second)
        ]
        differs = len(scales[0]) == len(scales[1]) == 1 and scales[0] != scales[1]
        if differs and not _are_all_pairs(first, second, factor):
            return True
    return False


def _are_all_pairs(first: Axis, second: Axis, factor: Factor) -> bool:
    """One side repeats each element and the other the whole, as often as there are elements."""
    return all(
        any(f.dimension.meaning is Meaning.COPY and f.size == factor.size for f in axis)
        for axis in (first, second)
    )


def _of_order(forward: ForwardPass, node: Vertex, *axes: Axis) -> Finding:
    merges = [next((f.merged_by for f in axis if f.merged_by), None) for axis in axes]
    # Copies are more often in the wrong order than what they are made to fit.
    ranks = [
        (merge is not None, axis[0].dimension.meaning is Meaning.COPY, merge.serial if merge else 0)
        for axis, merge in zip(axes, merges, strict=True)
    ]
    blamed = merges[ranks.index(max(ranks))] or node
    notes = [
        f"one is {_spelt(forward, axis)}" + (f", from {merge.source.locate()}" if merge else "")
        for axis, merge in zip(axes, merges, strict=True)
    ]
    return Finding(
        "warning",
        "scrambled-axes",
        "two merged axes meet in different orders, so elements are paired with the wrong ones",
        *blamed.source.locate(),
        (*notes, f"they meet at {node.source.locate()}"),
        _ORDER,
    )


def _spelt(forward: ForwardPass, axis: Axis) -> str:
    def word(factor: Factor) -> str:
        is_copy = factor.dimension.meaning is Meaning.COPY
        return f"{factor.size} copies" if is_copy else forward.names.text_of((factor,))

    return " by ".join(map(word, axis))
