"""Telling the analyses of jitted calls as Python makes them, before they are run."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import jax
from numpy.typing import NDArray

from shapespec import integrations
from shapespec.report.locations import PACKAGE_ROOT, Location, is_user_file, user_location
from shapespec.run.jax import private
from shapespec.run.kernel.bus import Events
from shapespec.run.kernel.events import JitCall, Kind, Operand, Operation, Pending, Shape

T = TypeVar("T")

# `jax.numpy`'s functions are jitted, and are seen here before they broadcast their arguments.
_KINDS = {
    "subtract": Kind.SUBTRACT,
    "multiply": Kind.MULTIPLY,
    "equal": Kind.COMPARE,
    "not_equal": Kind.COMPARE,
}
_FORWARDING = (PACKAGE_ROOT, private.JAX_ROOT)


class _TracedOperand:
    """An `Operand` at tracing time, when no values are known."""

    is_exact, is_trained = False, True

    def __init__(self, array: object, aval: jax.core.ShapedArray, has_added_axis: bool) -> None:
        self._array, self.has_added_axis = array, has_added_axis
        self.shape: Shape = aval.shape
        self.is_float = bool(jax.numpy.issubdtype(aval.dtype, jax.numpy.floating))

    def shares_memory(self, other: Operand) -> bool:
        return isinstance(other, _TracedOperand) and other._array is self._array

    def values(self, *, repeats: bool = True, limit: int | None = None) -> NDArray[Any] | None:
        return None

    def describe(self) -> tuple[str, ...]:
        return ()


class JitCalls:
    def __init__(self, events: Events) -> None:
        self._events = events
        # A jaxpr is traced once and run often, so the interpreter finds these again by their line.
        self.pending: dict[Location, Pending] = {}
        self._reshaped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note_reshape(self, source: object, result: T) -> T:
        before, after = getattr(source, "shape", ()), getattr(result, "shape", ())
        if after[-1:] == (1,) and len(after) > len(before):
            self._reshaped[id(result)] = result
        return result

    def before(self, call: Any, arrays: Sequence[object]) -> None:
        kind = _KINDS.get(call.params["name"])
        if kind is None or len(arrays) != len(call.in_avals):
            return
        for listener in self._events.listeners_for(kind, [aval.shape for aval in call.in_avals]):
            operands = [
                _TracedOperand(array, aval, id(array) in self._reshaped)
                for array, aval in zip(arrays, call.in_avals, strict=True)
            ]
            if (pending := listener(Operation(kind, operands))) is not None:
                self.pending[user_location()] = pending

    def after(self, call: Any, function: Callable[..., object], args: Any, kwargs: Any) -> None:
        if self._events.wants(JitCall) and private.is_top_level():
            source = private.function_source(function)
            if _is_the_users(source):
                event = JitCall(
                    call.params["name"],
                    source,
                    call.params["jaxpr"],
                    call.in_tree,
                    lambda: dict(zip(call.arg_names, call.in_avals, strict=False)),
                    lambda: private.static_arguments(call, function, args, kwargs),
                    function,
                )
                self._events.emit(event)


def _is_the_users(source: str) -> bool:
    """Whether the user wrote the function or calls it, and not once for each leaf of a tree."""
    file = source.partition(" at ")[2].rpartition(":")[0]
    if file.startswith(private.JAX_ROOT) and not file.endswith("pmap.py"):
        return False
    frame: FrameType | None = sys._getframe(1)
    caller = None
    for _ in range(16):
        if frame is None:
            break
        name = frame.f_code.co_filename
        if name.startswith(private.JAX_ROOT) and name.endswith("tree_util.py"):
            return False
        if (
            caller is None
            and not name.startswith(_FORWARDING)
            and not integrations.first_answer("forwards_jit", name)
        ):
            caller = name
        frame = frame.f_back
    return (bool(file) and is_user_file(file)) or (caller is not None and is_user_file(caller))
