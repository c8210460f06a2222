"""The one way in which the parts of a dry run hear of each other. `events.py` has the events.

An engine emits an event and knows nothing of who listens. It asks `wants` or `listeners_for` before
it builds one, so an event that nobody listens to costs nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from shapespec.run.kernel.events import Kind, Operation, Pending, Query, Shape

A = TypeVar("A")
E = TypeVar("E")
Q = TypeVar("Q", bound=Query[Any])
OperationListener = Callable[[Operation], Pending | None]
ShapeFilter = Callable[[Sequence[Shape]], bool]


class Events:
    """The listeners of one run."""

    def __init__(self) -> None:
        self._listeners: dict[type, list[Callable[[Any], Any]]] = defaultdict(list)
        self._by_kind: dict[Kind, list[tuple[OperationListener, ShapeFilter | None]]] = {}

    def on(self, event: type[E], listener: Callable[[E], Pending | None]) -> None:
        self._listeners[event].append(listener)

    def at(self, event: type, action: Callable[[], object]) -> None:
        """For a listener that has no use for the event itself."""
        self._listeners[event].append(lambda _: action())

    def answer(self, query: type[Q], listener: Callable[[Q], object]) -> None:
        self._listeners[query].append(listener)

    def ask(self, query: Query[A]) -> list[A]:
        """The answers that are not None, in the order in which their listeners came."""
        answers = (listener(query) for listener in self._listeners.get(type(query), ()))
        return [answer for answer in answers if answer is not None]

    def off(self, listener: Callable[[Any], Pending | None]) -> None:
        for listeners in self._listeners.values():
            if listener in listeners:
                listeners.remove(listener)

    def mute(self, *events: type) -> None:
        for event in events:
            self._listeners[event].clear()  # an engine may hold the list

    def wants(self, event: type) -> bool:
        return bool(self._listeners.get(event))

    def listeners_of(self, event: type[E]) -> Sequence[Callable[[E], object]]:
        """A live list, for an engine to call by itself where `emit` would cost too much."""
        return self._listeners[event]

    def emit(self, event: object) -> Pending | None:
        pending = None
        for listener in self._listeners.get(type(event), ()):
            pending = listener(event) or pending
        return pending

    def on_operation(
        self, kinds: Collection[Kind], listener: OperationListener, when: ShapeFilter | None = None
    ) -> None:
        """`when` gets the operands' shapes. An engine may remember its answer for those shapes."""
        for kind in kinds:
            self._by_kind.setdefault(kind, []).append((listener, when))

    def listeners_for(self, kind: Kind, shapes: Sequence[Shape]) -> list[OperationListener]:
        entries = self._by_kind.get(kind, ())
        return [listener for listener, when in entries if when is None or when(shapes)]
