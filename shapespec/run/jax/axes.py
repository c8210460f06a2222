"""Writing the forward part of a jitted gradient down as the graph of `run/axes`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import jax
import numpy as np

from shapespec.core.trees import leaves_with_paths
from shapespec.run.axes.graph import Array, Builder, Op, Provenance, Samples, Sliding, Vertex
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.jax import private
from shapespec.run.jax.interpreter import Values, evaluate
from shapespec.run.jax.kernels import ELEMENTWISE, IDENTITIES
from shapespec.run.jax.plans import CALLS, UPDATE_SCOPE, survey_of
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.values import Value, data_of, is_key, may_be_known, storage_dtype
from shapespec.run.kernel.events import Batch, Shape
from shapespec.run.kernel.session import Session

_MAX_PROGRAMS = 8
_MAX_EQUATIONS = 20_000  # with loops written out
_MAX_TURNS = 2  # of a loop that collects nothing, such as one over layers or steps
_POINTWISE = {
    **dict.fromkeys(ELEMENTWISE, Op.STEP),
    **dict.fromkeys(("neg", "abs", "sqrt", "rsqrt", "square", "reduce_precision"), Op.KEEP),
    **dict.fromkeys(("tanh", "erf", "erfc", "sin", "cos", "log1p", "expm1"), Op.CURVE),
    **dict.fromkeys(("exp", "exp2", "logistic"), Op.EXP),
    **dict.fromkeys(("add", "add_any", "sub"), Op.ADD),
    **{"mul": Op.MULTIPLY, "div": Op.DIVIDE, "log": Op.LOG, "erf_inv": Op.STEP},
}
_REDUCTIONS = {
    "reduce_sum": Op.SUM,
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_or", "reduce_and"), Op.EXTREME),
    **dict.fromkeys(("argmax", "argmin"), Op.EXTREME),
}


class Gradients:
    """Reads each program that holds a gradient once."""

    def __init__(self, session: Session, value_of: Callable[[Any], Value | None]) -> None:
        self._events, self._value_of = session.events, value_of
        self._read: WeakSet[Any] = WeakSet()
        self._count = 0
        self._batch: dict[Shape, Samples] = {}
        session.events.on(Batch, self._note_batch)

    def _note_batch(self, event: Batch) -> None:
        if event.source is not None and (count := len(event.source.indices or ())):
            with never_failing():
                shapes = (getattr(leaf, "shape", ()) for _, leaf in leaves_with_paths(event.batch))
                samples = Samples(event.origin, event.source.shuffles)
                self._batch = {
                    tuple(s): samples for s in shapes if s and s[0] == count not in s[1:2]
                }

    def note_call(self, closed: Any, values: Values) -> None:
        if self._count >= _MAX_PROGRAMS or closed.jaxpr in self._read:
            return
        if not survey_of(closed.jaxpr).has_gradient or not self._events.wants(ForwardPass):
            return
        self._read.add(closed.jaxpr)
        self._count += 1
        with never_failing(), np.errstate(all="ignore"):
            reader = _Reader(self._value_of)
            reader.run(closed, self._arguments(closed, values), [], is_differentiated=False)
            if losses := reader.losses():
                self._events.emit(ForwardPass(losses))

    def _arguments(self, closed: Any, values: Values) -> list[Vertex]:
        """A weight comes back, updated or as its gradient."""
        returned = Counter((aval.shape, aval.dtype) for aval in closed.out_avals)
        b, nodes = Builder(Provenance("input", lambda: site_of([]).location)), []
        for aval, value in zip(closed.in_avals, values, strict=True):
            is_float = not is_key(aval.dtype) and jax.numpy.issubdtype(aval.dtype, np.floating)
            if is_float and aval.shape and returned[aval.shape, aval.dtype]:
                nodes.append(b.node(Op.WEIGHT, aval.shape))
            else:
                nodes.append(b.node(Op.INPUT, aval.shape, detail=self._batch.get(aval.shape)))
                nodes[-1].known = data_of(value)
        return nodes


class _Reader:
    def __init__(self, value_of: Callable[[Any], Value | None]) -> None:
        self._value_of = value_of
        self._room = _MAX_EQUATIONS
        self._scalars: list[Vertex] = []  # that are differentiated

    def losses(self) -> list[Vertex]:
        return [node for node in self._scalars if node.has_weights and node.has_data]

    def run(
        self, closed: Any, args: Sequence[Vertex], path: list[Any], *, is_differentiated: bool
    ) -> list[Vertex]:
        jaxpr, outer = getattr(closed, "jaxpr", closed), _builder("constant", path)
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            env[var] = outer.node(Op.INPUT, var.aval.shape)
            env[var].known = data_of(self._value_of(constant))

        def read(var: Any) -> Vertex:
            if type(var) is not private.Literal:
                return env.get(var) or outer.node(Op.UNKNOWN, getattr(var.aval, "shape", ()))
            if isinstance(var.val, int | float | np.generic | np.ndarray):
                return outer.constant(np.asarray(var.val).astype(storage_dtype(var.aval.dtype)))
            node = outer.node(Op.CONSTANT, var.aval.shape)
            node.known = data_of(self._value_of(var.val))
            return node

        for eqn in jaxpr.eqns:
            scopes = eqn.source_info.name_stack.stack
            if private.is_backward(scopes) or any(s.name == UPDATE_SCOPE for s in scopes):
                continue
            if (room := self._room - 1) < 0:
                break
            self._room = room
            inside = is_differentiated or private.is_differentiated(scopes)
            results = self._step(eqn, [*map(read, eqn.invars)], [*path, eqn], inside)
            env.update(zip(eqn.outvars, results, strict=True))
            self._scalars += [node for node in results if inside and not node.shape]
        return [*map(read, jaxpr.outvars)]

    def _step(self, eqn: Any, given: list[Vertex], path: list[Any], inside: bool) -> list[Vertex]:
        name, b = eqn.primitive.name, _builder(eqn.primitive.name, path)
        if name in IDENTITIES:
            return given
        if name in CALLS:
            return self.run(eqn.params[CALLS[name]], given, path, is_differentiated=inside)
        shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
        made: Vertex | Sequence[Vertex] | None = None
        with never_failing():
            if name == "scan":
                return self._scan(b, eqn, given, path, inside)
            if shapes and math.prod(shapes[0]):
                made = _translated(b, eqn, given, shapes[0])
        found = [made] if isinstance(made, Vertex) else list(made or ())
        if [node.shape for node in found] != shapes:
            op = Op.UNKNOWN if given else Op.CONSTANT
            found = [b.node(op, shape, *given) for shape in shapes]
        if all(x.known is not None for x in given):
            for place, (node, var) in enumerate(zip(found, eqn.outvars, strict=True)):
                if node not in given and may_be_known(var.aval):
                    node.known = partial(_computed, eqn, given, place)
        return found

    def _scan(
        self, b: Builder, eqn: Any, given: list[Vertex], path: list[Any], inside: bool
    ) -> list[Vertex]:
        constants, carried = private.scan_counts(eqn.params)
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        carry, rows = given[constants : constants + carried], given[constants + carried :]
        is_steps = survey_of(getattr(body, "jaxpr", body)).has_gradient
        is_layers = any(x.is_weight for x in rows)
        turns = range(1 if is_steps else min(length, _MAX_TURNS) if is_layers else length)
        if len(turns) * survey_of(getattr(body, "jaxpr", body)).equations > self._room // 2:
            turns = turns[: is_steps or is_layers]
        order, collected = -1 if eqn.params["reverse"] else 1, []
        for turn in (range(length)[::order][n] for n in turns):
            parts = [b.reshape(b.slice(x, 0, range(turn, turn + 1)), x.shape[1:]) for x in rows]
            for part, x in zip(parts, rows, strict=True):
                part.known = None if x.known is None else partial(_row, x, turn)
            args = [*given[:constants], *carry, *parts]
            results = self.run(body, args, path, is_differentiated=inside)
            carry = results[:carried]
            collected.append(results[carried:])
        if len(turns) == length > 0:
            return carry + [b.stack(ys[::order], 0) for ys in zip(*collected, strict=True)]
        unknown = [b.node(Op.UNKNOWN, var.aval.shape, *given) for var in eqn.outvars]
        if not is_layers or not turns:
            return unknown
        return [b.pointwise(Op.KEEP, x) for x in carry] + unknown[carried:]


def _builder(name: str, path: list[Any]) -> Builder:
    return Builder(Provenance(name, lambda: site_of(path).location))


def _row(x: Vertex, index: int) -> Array | None:
    return None if x.values is None else np.asarray(np.broadcast_to(x.values, x.shape)[index])


def _computed(eqn: Any, given: list[Vertex], place: int) -> Array | None:
    waiting = [x for x in given if callable(x.known)]
    for node in waiting:  # the earliest first, since a long chain would overflow the stack
        waiting += [x for x in node.inputs if callable(x.known) and x not in waiting]
    for node in sorted(waiting, key=lambda node: node.serial):
        _ = node.values
    if any(x.values is None for x in given):
        return None
    operands: Values = [Value(np.broadcast_to(x.values, x.shape)) for x in given]  # type: ignore[arg-type]
    return data_of(evaluate(eqn, operands)[place])


def _translated(
    b: Builder, eqn: Any, given: list[Vertex], shape: Shape
) -> Vertex | list[Vertex] | None:
    name, p = eqn.primitive.name, eqn.params
    if name in _RULES:
        return _RULES[name](b, p, given, shape)
    if name in _REDUCTIONS:
        return b.reshape(b.along(_REDUCTIONS[name], given[0], p["axes"]), shape)
    if name == "convert_element_type":
        is_float = jax.numpy.issubdtype(p["new_dtype"], np.floating)
        return b.pointwise(Op.KEEP if is_float else Op.STEP, *given)
    if name in _POINTWISE:
        return b.pointwise(_POINTWISE[name], *given, detail=name == "sub")
    return None


def _reshape(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    return b.reshape(b.permute(given[0], p.get("dimensions") or ()), shape)


def _broadcast(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    sizes = dict(zip(p["broadcast_dimensions"], given[0].shape, strict=True))
    return b.broadcast(b.reshape(given[0], [sizes.get(n, 1) for n in range(len(shape))]), shape)


def _slice(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    x, strides = given[0], p["strides"] or [1] * len(shape)
    for axis, part in enumerate(map(range, p["start_indices"], p["limit_indices"], strides)):
        x = b.slice(x, axis, part)
    return x


def _dynamic_slice(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex | None:
    x = given[0]
    for axis, (index, size) in enumerate(zip(given[1:], shape, strict=True)):
        if size < x.shape[axis]:
            if index.values is None:
                return None
            start = min(max(int(index.values), 0), x.shape[axis] - size)
            x = b.slice(x, axis, range(start, start + size))
    return x


def _reverse(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    x = given[0]
    for axis in p["dimensions"]:
        x = b.slice(x, axis, range(shape[axis])[::-1])
    return x


def _pad(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex | None:
    x = given[0]
    for axis, (before, after, _) in enumerate(p["padding_config"]):
        x = b.pad(x, axis, before, after, given[1])
    return x


def _select(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex | None:
    return b.pointwise(Op.SELECT, given[0], given[2], given[1]) if len(given) == 3 else None


def _extreme(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    """Against one number it is an activation, or a guard."""
    arrays = [x for x in given if x.shape or x.has_data]
    return b.pointwise(Op.CURVE, *arrays) if len(arrays) == 1 else b.pointwise(Op.STEP, *given)


def _divide(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    """JAX spells a softmax out, as `exp(x) / sum(exp(x))`."""
    total = _unwrapped(given[1])
    if given[0].op is Op.EXP and total.op is Op.SUM and total.inputs[0] is given[0]:
        return Builder(b.source._replace(name="softmax")).along(
            Op.SOFTMAX, _unshifted(given[0].inputs[0]), total.detail
        )
    return b.pointwise(Op.DIVIDE, *given)


def _subtract(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    """Likewise `x - log(sum(exp(x)))`."""
    log = _unwrapped(given[1])
    total = _unwrapped(log.inputs[0]) if log.op is Op.LOG else log
    is_total = log.op is Op.LOG and total.op is Op.SUM and total.inputs[0].op is Op.EXP
    if is_total and total.inputs[0].inputs[0] is given[0]:
        named = Builder(b.source._replace(name="log_softmax"))
        return named.along(Op.LOG_SOFTMAX, _unshifted(given[0]), total.detail)
    return b.pointwise(Op.ADD, *given, detail=True)


def _unwrapped(x: Vertex) -> Vertex:
    while x.op in (Op.RESHAPE, Op.BROADCAST, Op.KEEP, Op.CURVE):
        x = x.inputs[0]
    return x


def _unshifted(x: Vertex) -> Vertex:
    return x.inputs[0] if x.op is Op.ADD and _unwrapped(x.inputs[1]).op is Op.EXTREME else x


def _dot(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    summed, shared = p["dimension_numbers"]
    matrices: list[Vertex] = []
    for x, inner, batch in zip(given, summed, shared, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*inner, *batch)]
        pair = [inner, free] if matrices else [free, inner]
        sizes = [math.prod(x.shape[n] for n in axes) for axes in (*([n] for n in batch), *pair)]
        matrices.append(b.reshape(b.permute(x, [*batch, *pair[0], *pair[1]]), sizes))
    return b.reshape(b.product(*matrices), shape)


def _convolution(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex | None:
    left, right, out = p["dimension_numbers"]
    x, kernel = b.permute(given[0], left), b.permute(given[1], right)
    padding, groups = [before for before, _ in p["padding"]], p["feature_group_count"]
    sliding = Sliding(kernel.shape[2:], p["window_strides"], padding, p["rhs_dilation"], groups)
    detail = sliding if set(p["lhs_dilation"]) <= {1} else None
    result = b.node(Op.WINDOW, [shape[axis] for axis in out], x, kernel, detail=detail)
    is_plain = p["batch_group_count"] == 1
    return b.permute(result, [out.index(n) for n in range(len(out))]) if is_plain else None


def _gather(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex | None:
    """As `take` and `take_along_axis` make it, with one index for each result."""
    (x, indices), numbers = given, p["dimension_numbers"]
    if len(numbers.start_index_map) != 1:
        return None
    axis, rank = numbers.start_index_map[0], len(x.shape)
    batch = tuple(numbers.operand_batching_dims)
    if axis not in numbers.collapsed_slice_dims:
        return None
    if not batch and tuple(numbers.offset_dims) == (
        *range(axis),
        *range(axis + len(indices.shape) - 1, len(shape)),
    ):
        return b.take(x, b.reshape(indices, indices.shape[:-1]), axis)
    others = [n for n in range(rank) if n != axis and x.shape[n] > 1]
    if len(shape) == rank and indices.size == math.prod(shape) and set(others) <= set(batch):
        return b.node(Op.PICK, shape, x, b.reshape(indices, shape), detail=axis)
    return None


def _draw(b: Builder, p: Any, given: list[Vertex], shape: Shape) -> Vertex:
    """Random numbers keep the axes of their keys, which `vmap` gives them."""
    keys = given[0].shape
    drawn = b.node(Op.INPUT, (1,) * len(keys) + shape[len(keys) :])
    return b.pointwise(Op.STEP, b.reshape(given[0], keys + (1,) * (len(shape) - len(keys))), drawn)


_RULES: dict[str, Callable[[Builder, Any, list[Vertex], Shape], Vertex | list[Vertex] | None]] = {
    "reshape": _reshape,
    "squeeze": lambda b, p, given, shape: b.reshape(given[0], shape),
    "transpose": lambda b, p, given, shape: b.permute(given[0], p["permutation"]),
    "broadcast_in_dim": _broadcast,
    "tile": lambda b, p, given, shape: b.tile(given[0], p["reps"]),
    "concatenate": lambda b, p, given, shape: b.concat(given, p["dimension"]),
    "stack": lambda b, p, given, shape: b.stack(given, p["axis"]),
    "split": lambda b, p, given, shape: b.split(given[0], p["axis"], [*map(int, p["sizes"])]),
    "unstack": lambda b, p, given, shape: [
        b.reshape(part, shape)
        for part in b.split(given[0], p["axis"], [1] * given[0].shape[p["axis"]])
    ],
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "rev": _reverse,
    "pad": _pad,
    "select_n": _select,
    "max": _extreme,
    "min": _extreme,
    "div": _divide,
    "sub": _subtract,
    "integer_pow": lambda b, p, given, shape: b.pointwise(Op.KEEP if p["y"] else Op.STEP, *given),
    "cumsum": lambda b, p, given, shape: b.node(
        Op.CUMULATE, shape, *given, detail=(p["axis"], p["reverse"])
    ),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "random_bits": _draw,
    "random_split": _draw,
    "random_fold_in": lambda b, p, given, shape: b.pointwise(Op.STEP, *given),
}
