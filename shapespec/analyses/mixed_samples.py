"""Attention, a recurrence, a softmax or a norm that runs across the samples of a batch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from shapespec.run.axes.factors import Axes, Axis, Dimension, Factor, Meaning, recut_of
from shapespec.run.axes.graph import Op, Vertex
from shapespec.run.axes.marks import Dependence
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.axes.targets import is_prediction
from shapespec.run.kernel.session import Session

_LAYOUT = "pass batch_first=True, or transpose the batch and the time axis"
_AXIS = "name the axis of the classes or features; -1 stays right when axes are added in front"
_Found = tuple[Vertex, int, str, str]  # the node, its axis, what it is, and the help


def listen(session: Session) -> None:
    session.events.on(ForwardPass, partial(_check, session))


def _check(session: Session, forward: ForwardPass) -> None:
    with never_failing():
        for node, axis, what, help in [*_sequences(forward), *_normalised(forward)][:1]:
            known = {(found.code, found.file, found.line) for found in session.report.findings}
            if ("loss-input", *node.source.locate()) in known:  # which says the same
                return
            session.add(
                "warning",
                "mixed-samples",
                f"{what} runs across the batch, so each sample's result depends on the others",
                notes=(f"it runs along axis {axis} of {forward.shape_of(node)}",),
                help=help,
                location=node.source.locate(),
            )


def _data_in(axes: Axes) -> list[Factor]:
    return [factor for axis in axes for factor in axis if factor.is_data]


def _only(axis: Axis) -> Dimension | None:
    is_one = len(axis) == 1 and axis[0].is_whole and recut_of(axis) is None
    return axis[0].dimension if is_one else None


def _sequences(forward: ForwardPass) -> Iterator[_Found]:
    for node, axis in forward.sequences:
        along, axes = _only(axis), forward.factors.of(node)
        if along is None or along.meaning < Meaning.DATA:
            continue
        if node.op is not Op.RECUR and not _is_plain_attention(forward, node, axis):
            continue
        others = {factor.dimension for factor in _data_in(axes)} - {along}
        if forward.is_batch(along) and others:
            is_wrong = True
        elif along.samples is not None and forward.is_batch(along):
            # Rows in their order may be a series, and a table's rows may attend to each other.
            is_alone = all(other == axis for _, other in forward.sequences)
            is_wrong = along.samples.is_shuffled and is_alone and not _has_graph(forward, along)
        else:
            is_wrong = len(others) == 1 and _is_labelled(forward, along, *others)
        if is_wrong and _survives(forward, node, along):
            place = max(n for n, each in enumerate(axes) if each == axis)
            yield node, place, "a recurrence" if node.op is Op.RECUR else "attention", _LAYOUT


def _is_plain_attention(forward: ForwardPass, node: Vertex, axis: Axis) -> bool:
    """The samples ask and answer, and no mask picks neighbours as in a graph."""
    axes = forward.factors.of(node)
    if axes[-2] != axis or (node.op is Op.SOFTMAX and axes[-1] != axis):
        return False
    if node.op is Op.ATTENTION and len(node.inputs) == 3:
        return True
    scores = node.inputs[3 if node.op is Op.ATTENTION else 0]
    gaps, values = Dependence(forward.nodes).gaps_of(scores), scores.values
    hidden = gaps.zero if values is not None and values.dtype == bool else gaps.huge
    if 1 in hidden.shape[-2:]:
        return not hidden.all()
    is_triangle = (hidden[..., 1:] >= hidden[..., :-1]).all() and not hidden[..., -1, :].any()
    return bool(is_triangle)


def _has_graph(forward: ForwardPass, along: Dimension) -> bool:
    return any(node.op is Op.INPUT and node.shape == (along.size,) * 2 for node in forward.nodes)


def _survives(forward: ForwardPass, node: Vertex, along: Dimension) -> bool:
    """A set that is pooled before the last layer is one sample."""
    layers = [x for x in forward.nodes if x.op is Op.PRODUCT and x.inputs[1].is_weight]
    last = max([node, *filter(is_prediction, layers)], key=lambda x: x.serial)
    return any(f.dimension.root is along.root for f in _data_in(forward.factors.of(last)))


def _labelled(forward: ForwardPass) -> Iterator[tuple[Vertex, Vertex]]:
    """Each prediction that meets data of its own size, with that data."""
    for node in forward.nodes:
        if node.op in (Op.PICK, Op.ADD, Op.MULTIPLY) and len(node.inputs) == 2:
            guess, label = sorted(node.inputs, key=lambda x: not x.has_weights)
            is_label = label.has_data and not label.has_weights and label.shape == node.shape
            if is_label and is_prediction(guess):
                yield guess, label


def _is_labelled(forward: ForwardPass, first: Dimension, second: Dimension) -> bool:
    """Without a loader: the first axis has the labels, and nothing reads along the second."""
    if first.place != 0 or any(f.dimension is second for _, a in forward.sequences for f in a):
        return False
    if any(node.op is Op.WINDOW for node in forward.nodes):
        return False
    last = [_data_in(forward.factors.of(guess)) for guess, _ in _labelled(forward)][-1:]
    return [[factor.dimension for factor in factors] for factors in last] == [[first]]


def _normalised(forward: ForwardPass) -> Iterator[_Found]:
    """Scores of pairs, as in a contrastive loss, have no axis of features, and are left alone."""
    kinds = Op.SOFTMAX, Op.LOG_SOFTMAX, Op.NORM, Op.LENGTH
    for node in (x for x in forward.nodes if x.op in kinds and is_prediction(x)):
        axes = forward.factors.of(node.inputs[0])
        has_features = any(factor.is_feature for axis in axes for factor in axis)
        for place in node.detail if has_features else ():
            along = axes[place][0].dimension if axes[place] else None
            if along is None or not axes[place][0].is_whole or recut_of(axes[place]):
                continue
            if sum(f.dimension.root is along.root for f in _data_in(axes)) != 1:
                continue
            if node.op is Op.NORM:
                if forward.is_batch(along):
                    yield node, place, "a layer norm", "normalise over the features only"
            elif len(node.detail) > 1 or _is_pooled(forward, node, along):
                continue
            elif node.op is Op.LENGTH:
                if forward.is_batch(along) and _divides_its_operand(forward, node):
                    yield node, place, "a normalisation", _AXIS
            elif _is_scored(forward, node, along):
                yield node, place, "a softmax", _AXIS


def _is_pooled(forward: ForwardPass, scaled: Vertex, along: Dimension) -> bool:
    """A product that sums over the samples makes a statistic of them, which is then meant."""
    for user, x in forward.after(scaled) if scaled.op is not Op.LOG_SOFTMAX else ():
        summed = [_only(forward.factors.of(x)[n]) for n in user.detail] if user.op is Op.SUM else []
        if summed == [along] and x.op is Op.MULTIPLY and all(y.has_data for y in x.inputs):
            return True
    products = (node for node in forward.nodes if node.op is Op.PRODUCT)
    return any(_only(forward.factors.of(node.inputs[0])[-1]) is along for node in products)


def _divides_its_operand(forward: ForwardPass, node: Vertex) -> bool:
    users = forward.users[node.inputs[0]]
    return any(user.op is Op.DIVIDE and user.serial > node.serial for user in users)


def _is_scored(forward: ForwardPass, node: Vertex, along: Dimension) -> bool:
    """Scores that are also normalised the other way are an assignment."""
    siblings = forward.users[node.inputs[0]]
    if any(x.op in (Op.SOFTMAX, Op.LOG_SOFTMAX) and x.detail != node.detail for x in siblings):
        return False
    if forward.is_batch(along):
        return True
    if along.place != 0 or len(_data_in(forward.factors.of(node))) != 1:
        return False
    if any(
        user.op is Op.PICK and user.detail not in node.detail for user, _ in forward.after(node)
    ):
        return True
    compared = (guess for guess, label in _labelled(forward) if label.size == node.size)
    return node.op is Op.LOG_SOFTMAX and node in compared
