"""Telling the analyses of random draws, and whether their numbers go into training.

Nothing is evaluated. For each jaxpr we work out once which of its arguments each draw's key is
made from; if those are exact, their bytes stand for the key.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from shapespec.report.locations import user_location
from shapespec.run.events import Pending
from shapespec.run.jax import private
from shapespec.run.jax.plans import CALLS, Survey, survey_of
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.values import Value, data_of
from shapespec.run.learning import Draw
from shapespec.run.session import Session

_MAX_KEY_BYTES = 4096
_MAX_DRAWS = 8  # of one call

# The arguments that a value is made from, by position, and the draws, by negative numbers.
Sources = frozenset[int]
_NONE: Sources = frozenset()


@dataclass
class _Flow:
    draws: list[tuple[list[Any], Sources]] = field(default_factory=list)  # the path and the key
    trained_on: set[int] = field(default_factory=set)  # what the backward pass reads
    results: list[Sources] = field(default_factory=list)


_flows: WeakKeyDictionary[Any, _Flow] = WeakKeyDictionary()


class Keys:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._pending: dict[int, Pending] = {}  # by the id of one of those

    def note_call(
        self,
        jaxpr: Any,
        args: Sequence[object],
        values: Sequence[Value | None],
        results: Sequence[object],
        *,
        is_in_gradient: bool,
    ) -> None:
        survey: Survey = survey_of(jaxpr)
        carried = {
            position: self._pending[id(arg)]
            for position, arg in enumerate(args if self._arrays else ())
            if id(arg) in self._arrays
        }
        if not (carried or (survey.has_draws and self._session.events.wants(Draw))):
            return
        flow = _flow_of(jaxpr)
        for number, (path, key) in enumerate(flow.draws[:_MAX_DRAWS]):
            if (state := _state_of(key, values)) is not None:
                site = id(jaxpr), number, user_location()
                draw = Draw(site, state, partial(lambda p: site_of(p).location, path))
                if (pending := self._session.events.emit(draw)) is not None:
                    carried[~number] = pending
        for source, pending in carried.items():
            if is_in_gradient or source in flow.trained_on:
                self._session.add_finding(pending.finding)
                continue
            for result, sources in zip(results, flow.results, strict=True):
                if source in sources:
                    self._arrays[id(result)], self._pending[id(result)] = result, pending
        self._pending = {key: p for key, p in self._pending.items() if key in self._arrays}


def _state_of(key: Sources, values: Sequence[Value | None]) -> tuple[bytes, ...] | None:
    parts = [data_of(values[position]) for position in sorted(key) if position >= 0]
    known = [part for part in parts if part is not None and part.nbytes <= _MAX_KEY_BYTES]
    return tuple(part.tobytes() for part in known) if len(known) == len(parts) else None


def _flow_of(jaxpr: Any) -> _Flow:
    if jaxpr not in _flows:
        flow = _flows[jaxpr] = _Flow()
        flow.results = _trace(jaxpr, [frozenset([n]) for n in range(len(jaxpr.invars))], [], flow)
    return _flows[jaxpr]


def _trace(jaxpr: Any, args: Sequence[Sources], path: list[Any], flow: _Flow) -> list[Sources]:
    sources: dict[Any, Sources] = dict(zip(jaxpr.invars, args, strict=True))

    def read(var: Any) -> Sources:
        return _NONE if type(var) is private.Literal else sources.get(var, _NONE)

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [*map(read, eqn.invars)]
        inner = eqn.params.get(CALLS.get(name, "jaxpr" if name in ("shard_map", "scan") else ""))
        whole = _joined(operands)
        if private.is_backward(eqn.source_info.name_stack.stack):
            flow.trained_on |= whole
            results = [whole] * len(eqn.outvars)
        elif inner is not None:
            if name == "scan":  # what is carried may end up anywhere in the carry
                constant, carried = private.scan_counts(eqn.params)
                operands[constant : constant + carried] = [whole] * carried
            results = _trace(getattr(inner, "jaxpr", inner), operands, [*path, eqn], flow)
        elif name == "random_bits":
            results = [whole | {~len(flow.draws)}]
            flow.draws.append(([*path, eqn], whole))
        else:
            results = [whole] * len(eqn.outvars)
        sources.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _joined(operands: Sequence[Sources]) -> Sources:
    """Most operations add nothing to their largest operand, which spares a copy."""
    largest = max(operands, key=len, default=_NONE)
    return (
        largest if all(x is largest or x <= largest for x in operands) else largest.union(*operands)
    )
