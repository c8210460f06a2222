"""Telling the analyses of random draws, and whether their numbers go into training.

If the arguments that a draw's key is made from are exact, their bytes stand for the key.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from shapespec.report.locations import user_location
from shapespec.run.jax import private
from shapespec.run.jax.flow import argument, flow_of
from shapespec.run.jax.plans import survey_of
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.values import Value, data_of
from shapespec.run.kernel.events import Pending
from shapespec.run.kernel.learning import Draw, Shuffle
from shapespec.run.kernel.session import Session

_MAX_KEY_BYTES = 4096
_MAX_DRAWS = 8  # of one call


class Keys:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._pending: dict[int, Pending] = {}  # by the id of one of those

    def note_call(
        self,
        closed: Any,
        args: Sequence[object],
        values: Sequence[Value | None],
        results: Sequence[object],
        *,
        is_in_gradient: bool,
    ) -> None:
        events = self._session.events
        carried = {
            argument(position): self._pending[id(arg)]
            for position, arg in enumerate(args if self._arrays else ())
            if id(arg) in self._arrays
        }
        if not (carried or (survey_of(closed.jaxpr).has_draws and events.wants(Draw))):
            return
        flow, has_shuffled = flow_of(closed), False
        for number, (path, key) in enumerate(flow.draws[:_MAX_DRAWS]):
            state = _state_of([values[position] for position in flow.positions(key)])
            if state is None:
                continue
            site = id(closed.jaxpr), number, user_location()
            locate = partial(lambda p: site_of(p).location, path)
            if (pending := events.emit(Draw(site, state, locate))) is not None:
                carried[flow.draw(number)] = pending
            if not has_shuffled and (size := private.shuffled_size(closed, path)):
                has_shuffled = True
                events.emit(Shuffle(locate(), state, size))
        for source, pending in carried.items():
            if is_in_gradient or source & flow.trained_on:
                self._session.add_finding(pending.finding)
                continue
            for result, sources in zip(results, flow.results, strict=True):
                if source & sources:
                    self._arrays[id(result)], self._pending[id(result)] = result, pending
        self._pending = {key: p for key, p in self._pending.items() if key in self._arrays}


def _state_of(values: Sequence[Value | None]) -> tuple[bytes, ...] | None:
    parts = [*map(data_of, values)]
    known = [part for part in parts if part is not None and part.nbytes <= _MAX_KEY_BYTES]
    return tuple(part.tobytes() for part in known) if len(known) == len(parts) else None
