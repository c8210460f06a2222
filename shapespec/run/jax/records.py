"""How each unknown array was made, so that `values` can draw it.

An array remembers only its call: a jaxpr and the nodes of its arguments. The nodes between are
made from the jaxpr's equations when a value is needed, and are replayed on the NumPy kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np

from shapespec.run.jax import private
from shapespec.run.jax.kernels import IDENTITIES, KERNELS, has_kernel
from shapespec.run.jax.plans import CALLS, survey_of
from shapespec.run.jax.values import Data, Value, is_whole, storage_dtype
from shapespec.run.values.graph import Effect, Node, Recipe, Source

_MAX_DEPTH = 96  # calls
_MAX_TRAINED = 1 << 21  # elements that the steps of one record give
# An equation on more elements is not replayed: its result is drawn afresh.
_MAX_REPLAYED, _MAX_PICKED_FROM, _MAX_REDUCED = 1 << 24, 1 << 22, 1 << 18
_EFFECTS = {
    **dict.fromkeys(("argmax", "argmin", "top_k", "sort"), Effect.PICKS),
    **dict.fromkeys(("reduce_sum", "reduce_or", "reduce_and", "cumsum"), Effect.COUNTS),
    "scatter-add": Effect.COUNTS,
    **dict.fromkeys(("logistic", "log1p", "gt"), Effect.SQUASHES),
}
_POSITIVE = frozenset({"exp", "logistic", "abs", "sqrt", "square"})


class ArrayNode(Node):
    """Its value is a NumPy array."""

    __slots__ = (
        "_is_too_large",
        "_made_by",
        "_source",
        "dtype",
        "is_exact",
        "kind",
        "shape",
        "value",
    )

    def __init__(self, aval: jax.core.ShapedArray, known: Value | None = None) -> None:
        self.shape = tuple(getattr(aval, "shape", ()))
        self.dtype = storage_dtype(aval.dtype) or aval.dtype
        kind: Literal["f", "i", "b"] = "i" if is_whole(aval.dtype) else "f"
        self.kind = "b" if aval.dtype == bool else kind
        self.value = None if known is None else known.data
        self.is_exact = self.value is not None
        self._made_by: tuple[Frame, Any, int] | None = None
        self._is_too_large = False
        self._source = Source(sign=int(not self.shape))  # one number is most likely a loss
        if known is not None and (known.span or known.likely is not None):
            self._source = Source(known.span or (bool(known.likely),) * 2)

    def recipe(self) -> Recipe | None:
        if self._made_by is None:
            return None
        frame, eqn, index = self._made_by

        def run(operands: Sequence[Data]) -> Data:
            with np.errstate(all="ignore"):
                result = _kernel(eqn)(eqn, *operands)
                if result is None:
                    raise NotImplementedError(eqn.primitive.name)
                return self.from_numpy(result[index] if eqn.primitive.multiple_results else result)

        return Recipe([*map(frame.node_of, eqn.invars)], run, _EFFECTS.get(eqn.primitive.name))

    def source(self) -> Source:
        return self._source

    def is_cut_off(self) -> bool:
        if not self._is_too_large or self.kind == "i":
            return False
        if self.kind == "f":
            return math.prod(self.shape) > 1  # one float is a score
        return len(set(self._source.bounds or (0, 1))) > 1

    def make_source(self) -> None:
        self._made_by = None

    def from_numpy(self, data: Data) -> Data:
        return np.broadcast_to(np.asarray(data).astype(self.dtype, copy=False), self.shape)

    def to_numpy(self, value: Data) -> Data:
        return value.astype(np.float32) if self.kind == "f" and value.itemsize < 4 else value

    def without_nan(self, value: Data) -> Data:
        nan = np.isnan(value)
        return self.from_numpy(np.where(nan, 0.5, value)) if nan.any() else value

    def follow(self, frame: Frame, eqn: Any, index: int) -> None:
        """Be this result of an equation: replayed if that is cheap, and else within its range."""
        name, made = eqn.primitive.name, math.prod(self.shape)
        read = max((math.prod(getattr(var.aval, "shape", ())) for var in eqn.invars), default=0)
        limit = _MAX_REPLAYED
        if 64 * made <= read and not is_whole(eqn.invars[0].aval.dtype):
            limit = _MAX_REDUCED if self.kind == "f" else _MAX_PICKED_FROM
        if has_kernel(eqn) or name == "bitcast_convert_type":
            self._is_too_large = max(read, made) > limit
            self._made_by = None if self._is_too_large else (frame, eqn, index)
        if name in _POSITIVE:
            self._source = Source(sign=1)
        elif name == "random_bits":
            self._source = Source((0, min(np.iinfo(self.dtype).max, 1 << 62)))
        elif name in ("argmax", "argmin") or (name == "top_k" and index):
            axis = eqn.params["axes"][0] if "axes" in eqn.params else eqn.params.get("axis", -1)
            places = eqn.invars[0].aval.shape[axis]
            self._source = Source((0, places - 1), distinct_along=axis if index else None)


def _kernel(eqn: Any) -> Callable[..., Any]:
    """Uniform floats are made from random bits, which only a draw follows."""
    if eqn.primitive.name == "bitcast_convert_type":
        return lambda _, bits: bits.view(eqn.outvars[0].aval.dtype)
    return KERNELS[eqn.primitive.name]


# A node, or the frame and variable that will give one.
Made = ArrayNode | tuple["Frame", Any]


def node_of(made: Made) -> ArrayNode:
    return made if isinstance(made, ArrayNode) else made[0].node_of(made[1])


class Frame:
    """One call of one jaxpr."""

    def __init__(
        self, closed: Any, args: Sequence[Made], made_of: Callable[[object], Made]
    ) -> None:
        self.jaxpr, self.depth, self.trained = getattr(closed, "jaxpr", closed), 0, 0
        self._consts, self._args, self._made_of = getattr(closed, "consts", ()), args, made_of
        self._nodes: dict[Any, Made] = {}
        self._inner: dict[int, Frame] = {}

    @classmethod
    def of_call(cls, closed: Any, args: list[Made], made_of: Callable[[object], Made]) -> Frame:
        """Past a depth, floats become sources, which bounds the record of a long loop."""
        frame, survey = cls(closed, args, made_of), survey_of(closed.jaxpr)
        is_step = survey.has_gradient or survey.has_update
        depth = trained = 0
        for position, made in enumerate(args):
            if isinstance(made, tuple):
                earlier, aval = made[0], made[1].aval
                if is_whole(aval.dtype) or not aval.shape:
                    is_kept = earlier.depth < (4 if is_whole(aval.dtype) else 1) * _MAX_DEPTH
                else:  # or saving a model would replay all its updates
                    is_costly = is_step and earlier.trained > _MAX_TRAINED
                    is_kept = earlier.depth < _MAX_DEPTH and not is_costly
                    trained = max(trained, earlier.trained * is_kept)
                if is_kept:
                    depth = max(depth, earlier.depth)
                else:
                    args[position] = ArrayNode(aval)
        frame.depth, frame.trained = depth + 1, trained + is_step * survey.elements
        return frame

    def node_of(self, var: Any) -> ArrayNode:
        made: Made = self, var
        while not isinstance(made, ArrayNode):  # not recursive, as a value may pass many calls
            made = made[0]._look_up(made[1])
        return made

    def equations(self) -> Iterator[tuple[Frame, list[Any]]]:
        """Each equation of it and of the calls in it, after those that enclose it."""
        for eqn in self.jaxpr.eqns:
            if eqn.primitive.name in CALLS:
                yield from ((f, [eqn, *path]) for f, path in self._inside(eqn).equations())
            else:
                yield self, [eqn]

    def _look_up(self, var: Any) -> Made:
        if type(var) is private.Literal:
            is_plain = isinstance(var.val, (int, float, np.generic, np.ndarray))
            if not is_plain:
                return self._made_of(var.val)
            return ArrayNode(var.aval, Value(np.asarray(var.val).astype(var.aval.dtype)))
        if not self._nodes:
            self._nodes.update(zip(self.jaxpr.invars, self._args, strict=True))
            constants = map(self._made_of, self._consts)
            self._nodes.update(zip(self.jaxpr.constvars, constants, strict=False))
        if var not in self._nodes:
            self._nodes[var] = self._result(var)
        return self._nodes[var]

    def _result(self, var: Any) -> Made:
        producers = survey_of(self.jaxpr).producers
        if not producers:
            for eqn in self.jaxpr.eqns:
                producers.update({out: (eqn, index) for index, out in enumerate(eqn.outvars)})
        eqn, index = producers[var]
        if private.is_backward(eqn.source_info.name_stack.stack) and not is_whole(var.aval.dtype):
            return ArrayNode(var.aval)  # a gradient, which would take the whole model to replay
        if eqn.primitive.name in IDENTITIES:
            return self, eqn.invars[index]
        if eqn.primitive.name in CALLS:
            inner = self._inside(eqn)
            return inner, inner.jaxpr.outvars[index]
        node = ArrayNode(var.aval)
        node.follow(self, eqn, index)
        return node

    def _inside(self, eqn: Any) -> Frame:
        if id(eqn) not in self._inner:
            closed, args = eqn.params[CALLS[eqn.primitive.name]], [(self, v) for v in eqn.invars]
            self._inner[id(eqn)] = Frame(closed, args, self._made_of)
        return self._inner[id(eqn)]
