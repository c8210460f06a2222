"""A prediction that depends on the later input which is its label, or on another document."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shapespec.run.axes.factors import recut_of
from shapespec.run.axes.graph import POINTWISE, REDUCTIONS, Array, Op, Vertex
from shapespec.run.axes.marks import MAX_ELEMENTS, Dependence
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.axes.targets import NextInputs, exact_values
from shapespec.run.kernel.session import Session

_MASK = "hide every later position before the softmax: is_causal=True, or -inf above the diagonal"
_NORM = "normalise each position by itself, as a layer norm over the features does"
_HELP = {
    Op.ATTENTION: _MASK,
    Op.SOFTMAX: f"take the softmax over the keys, and {_MASK}",
    Op.WINDOW: "pad on the left only, by (kernel_size - 1) * dilation",
    Op.NORM: _NORM,
    Op.BATCH_NORM: _NORM,
    Op.RECUR: "run the recurrence forwards only",
    Op.RESHAPE: "transpose to move an axis; a reshape leaves the elements in their order",
}


class _Probe(NamedTuple):
    """Does the prediction at one place depend on the input at another, in the same row?"""

    row: int
    marked: int
    read: int


def listen(session: Session) -> None:
    session.events.on(ForwardPass, partial(_check, session))


def _check(session: Session, forward: ForwardPass) -> None:
    with never_failing():
        by_loss = defaultdict[Vertex, list[_Trial]](list)
        dependence = Dependence(forward.nodes)
        for target in forward.next_inputs:
            by_loss[target.comparison.node].append(_Trial(forward, dependence, target))
        for trials in by_loss.values():
            _check_labels(session, trials)
            _check_documents(session, forward, trials[0])


def _check_labels(session: Session, trials: list[_Trial]) -> None:
    """An autoencoder embeds its tokens twice, and only its encoder sees them all."""
    leaks = []
    for trial in trials:
        leak = trial.first_dependent(trial.on_labels())
        if leak is None and trial.reaches_loss:
            return
        leaks += [(trial, leak)] * (leak is not None)
    for trial, probe in leaks[:1]:
        assert probe is not None
        node, loss = trial.crossing(probe), trial.target.comparison.node
        session.add(
            "warning",
            "scrambled-axes" if node.op is Op.RESHAPE else "future-leak",
            f"{_name(node)} lets a position see the later input that is its label",
            notes=(
                f"the prediction at position {probe.read} depends on the input at {probe.marked}",
                f"its result is {trial.forward.shape_of(node)}",
                f"the labels are at {loss.source.locate()}",
            ),
            help=_HELP.get(node.op, "compute each position from itself and earlier ones only"),
            location=node.source.locate(),
        )


def _check_documents(session: Session, forward: ForwardPass, trial: _Trial) -> None:
    probes = list(_on_documents(forward, trial.target))[:8]
    if probes and (probe := trial.first_dependent(probes)) is not None:
        node = trial.crossing(probe)
        session.add(
            "warning",
            "mixed-samples",
            f"{_name(node)} lets a packed document see the one before it",
            notes=(
                f"the positions start again at {probe.marked + 1} in row {probe.row}, and yet the "
                f"prediction at {probe.read} depends on the input at {probe.marked}",
            ),
            help="mask attention between documents, or give the kernel their lengths",
            location=node.source.locate(),
        )


def _name(node: Vertex) -> str:
    return f"`{node.source.name.strip('_').removeprefix('native_')}`"


def _on_documents(forward: ForwardPass, target: NextInputs) -> Iterator[_Probe]:
    """Positions that count up from 0 several times in a row, and not to one fixed period."""
    ids, probes = target.inputs[..., 0], list[_Probe]()
    for node in forward.nodes:
        values = exact_values(node) if node.size in (ids.size, ids.shape[1]) else None
        if values is None or values.dtype.kind not in "iu" or ids.shape[1] not in node.shape:
            continue
        places = target.by_position(values)[..., 0] if node.size == ids.size else values.ravel()
        places = np.broadcast_to(places, ids.shape).astype(np.int64)
        restarts = (places[:, 1:] == 0) & (places[:, :-1] > 0)
        counts = (places[:, 1:] == places[:, :-1] + 1) | (places[:, 1:] == 0)
        if not counts.all() or np.array_equal(places, ids):
            continue
        if not restarts.any() and any(_embeds(user, node) for user in forward.users[node]):
            return  # the row has positions of its own, so the others count within its parts
        if len(np.unique(places[:, :-1][restarts])) > 1 or restarts.sum() == 1:
            probes += [
                _Probe(int(row), int(end), int(end) + 1)
                for row, end in np.argwhere(restarts[:, :-1] & (places[:, 2:] == 1))
                if end + 1 < target.counted.shape[1] and target.counted[row, end + 1]
            ]
    yield from dict.fromkeys(probes)


def _embeds(user: Vertex, ids: Vertex) -> bool:
    return user.op is Op.TAKE and user.inputs[0].is_weight and user.inputs[1] is ids


class _Trial:
    def __init__(self, forward: ForwardPass, dependence: Dependence, target: NextInputs) -> None:
        self.forward, self.target, self._dependence = forward, target, dependence
        self._rows, self._length = target.inputs.shape[:2]
        self.reaches_loss = False

    def on_labels(self) -> list[_Probe]:
        """Both ends, and neighbours in the middle, since a leak may stay within a chunk."""
        counted = self.target.counted & self._weighed()[:, : self.target.counted.shape[1]]
        places = np.flatnonzero(counted.any(0))
        middle = len(places) // 2
        chosen = dict.fromkeys([*places[middle : middle + 4], *places[:2], *places[-2:]])
        shift = self.target.shift
        return [_Probe(int(counted[:, t].argmax()), int(t) + shift, int(t)) for t in chosen]

    def _weighed(self) -> Array:
        """Leave out labels that a mask takes out of the loss right away."""
        node, kept = self.target.comparison.node, np.ones((self._rows, self._length), bool)
        pending, labels = [node], self.target.comparison.labels
        for each in pending:
            for user in self.forward.users[each]:
                if user.size in (labels.size, node.size) and len(pending) < 16:
                    pending.append(user)
            if each.op is Op.MULTIPLY and each.size == labels.size:
                zero = np.broadcast_to(self._dependence.gaps_of(each).zero, each.shape)
                zero = np.asarray(self.target.by_position(zero).all(-1))
                kept[:, : zero.shape[1]] &= ~zero
        return kept

    def first_dependent(self, probes: list[_Probe]) -> _Probe | None:
        """All rows are marked at first, which keeps the marks small."""
        seen = self._follow(probes, has_all_rows=True) if probes else None
        for bit, probe in enumerate(probes):
            if seen is not None and seen[probe.row, probe.read] >> bit & 1:
                is_small = self._rows * self._length**2 <= MAX_ELEMENTS
                alone = self._follow([probe], has_all_rows=False) if is_small else seen >> bit
                if alone[probe.row, probe.read] & 1 and self._is_trained(probe):
                    return probe
        return None

    def _start(self, probes: list[_Probe], has_all_rows: bool) -> dict[Vertex, Array]:
        mark = np.zeros((1 if has_all_rows else self._rows, self._length), np.uint8)
        for bit, probe in enumerate(probes):
            mark[0 if has_all_rows else probe.row, probe.marked] |= 1 << bit
        entry = self.target.entry
        mark = mark[0] if self.target.rank == 1 else mark if self.target.time else mark.T
        return {entry: mark.reshape(mark.shape + (1,) * (len(entry.shape) - mark.ndim))}

    def _follow(self, probes: list[_Probe], *, has_all_rows: bool) -> Array:
        comparison = self.target.comparison
        start = self._start(probes, has_all_rows)
        (mark,) = self._dependence.follow(start, [comparison.node], self._is_no_summary)
        self.reaches_loss |= bool(mark.any())
        shape = comparison.node.shape
        if comparison.is_one_hot:
            mark, shape = np.bitwise_or.reduce(mark, -1), shape[:-1]
        by_position = self.target.by_position(np.broadcast_to(mark, shape))
        return np.asarray(np.bitwise_or.reduce(by_position, -1))

    def _is_no_summary(self, node: Vertex, mark: Array) -> bool:
        """A layer that gets one vector for a whole sequence may be an autoencoder's."""
        is_layer = node.op is Op.PRODUCT and node.inputs[1].is_weight
        if not is_layer or node.size // node.shape[-1] > self._rows:
            return True
        x = node.inputs[0]
        while x.op in POINTWISE | {Op.RESHAPE, Op.PERMUTE}:
            x = max(x.inputs, key=lambda each: (each.has_weights and each.has_data, each.size))
        return x.op not in REDUCTIONS | {Op.SLICE, Op.PRODUCT} or self._is_unrolled

    @property
    def _is_unrolled(self) -> bool:
        """Whether the job's own loop makes the positions one by one."""
        nodes = self.forward.nodes
        return any(x.op is Op.CONCAT and len(x.inputs) >= self._length - 1 for x in nodes)

    def _is_trained(self, probe: _Probe) -> bool:
        """Whether that label counts in the loss, which a mask over a prompt may prevent."""
        comparison = self.target.comparison
        places = self.target.by_position(np.arange(comparison.labels.size))
        mark = np.zeros(comparison.labels.size, np.uint8)
        mark[places[probe.row, probe.read]] = 1
        shape = comparison.node.shape
        mark = mark.reshape((*shape[:-1], 1) if comparison.is_one_hot else shape)
        later = {comparison.node}
        for node in self.forward.nodes:
            if not later.isdisjoint(node.inputs):
                later.add(node)
        losses = [loss for loss in self.forward.losses if loss in later]
        return all(m.any() for m in self._dependence.follow({comparison.node: mark}, losses))

    def crossing(self, probe: _Probe) -> Vertex:
        """The first node in which the mark stands on the far side of where it started."""
        factors, found = self.forward.factors, list[Vertex]()
        roots = {f.dimension.root for f in factors.of(self.target.entry)[self.target.time]}
        far = slice(probe.marked) if probe.read < probe.marked else slice(probe.marked + 1, None)

        def watch(node: Vertex, mark: Array) -> bool:
            axes = factors.of(node)
            for recut in filter(None, map(recut_of, axes)):
                if recut.twin is not None and recut.twin.dimension.root in roots:
                    found.append(recut.node)
            times = [
                len(axis) == 1 and axis[0].dimension.root in roots and size >= self._length - 1
                for axis, size in zip(axes, node.shape, strict=True)
            ]
            pairs = zip(times, mark.shape, strict=True)
            part = mark[tuple(far if is_time and n > 1 else slice(None) for is_time, n in pairs)]
            if any(times) and part.any():
                found.append(node)
            return not found

        loss = self.target.comparison.node
        self._dependence.follow(self._start([probe], True), [loss], watch)
        node = found[0] if found else loss
        pooled = (x for x in node.inputs if x.op in REDUCTIONS and node.op in POINTWISE)
        return next(pooled, node)
