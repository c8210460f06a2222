"""Running a jaxpr on what is known of its inputs, and checking indices on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shapespec.report.locations import Location
from shapespec.run.jax import control_flow, private, spans
from shapespec.run.jax.health import likely_result
from shapespec.run.jax.jaxprs import Atom, Equation
from shapespec.run.jax.kernels import IDENTITIES, KERNELS
from shapespec.run.jax.lookups import index_operands, is_one_hot, lookups_in
from shapespec.run.jax.pending import PendingFindings, follow, is_cast_mask, marked
from shapespec.run.jax.plans import CALLS, Flags, makes_pairs, plan, survey_of
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.values import (
    MAX_KNOWN_INTEGERS,
    Data,
    Followed,
    Value,
    may_be_known,
    span_of,
    storage_dtype,
)
from shapespec.run.kernel.events import Lookup, Pending
from shapespec.run.kernel.session import Session

Values = list[Value | None]


class _LookCloser(Exception):
    """A finding is pending, so the call starts again and this time skips no equation."""


class Interpreter:
    """One call of one jitted function."""

    def __init__(
        self,
        session: Session,
        findings: PendingFindings,
        by_line: Mapping[Location, Pending],
        value_of: Callable[[Any], Value | None],
    ) -> None:
        self.session = session
        self.work = 0  # equations evaluated, which bounds loops
        self.path: list[Any] = []
        self.position: dict[Any, int] = {}  # on the axes of the mesh, inside a shard_map
        self._findings, self._by_line, self._value_of = findings, by_line, value_of
        self._thorough = False
        self._checking = not private.is_backward(private.current_scopes())

    def call(self, params: dict[str, Any], args: Values) -> Values:
        self._thorough = any(arg is not None and arg.followed for arg in args)
        checking = self._checking
        with np.errstate(all="ignore"):
            try:
                return self._enter(params, args)
            except _LookCloser:
                self._thorough, self._checking, self.work = True, checking, 0
                self.path, self.position = [], {}
                return self._enter(params, args)

    def _enter(self, params: dict[str, Any], args: Values) -> Values:
        if params["name"] == private.ONE_HOT:  # checked as a whole, where it is called
            return self._step(private.call_equation(params), args, (True,))
        return self.run(params["jaxpr"], args)

    def run(self, closed: Any, args: Sequence[Value | None], wanted: Flags | None = None) -> Values:
        jaxpr = getattr(closed, "jaxpr", closed)
        inputs = [*map(self._value_of, getattr(closed, "consts", ())), *args]
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(var: Any) -> Value | None:
            return self._literal(var) if type(var) is private.Literal else env.get(var)

        given = tuple([value is not None for value in inputs])
        steps = plan(jaxpr, given, wanted or (True,) * len(jaxpr.outvars), self._thorough)
        self.work += 1 + len(steps)
        checked, checking = survey_of(jaxpr).checked, self._checking
        for eqn, results in steps:
            self.path.append(eqn)
            self._checking = checking and id(eqn) in checked
            values = self._step(eqn, [*map(read, eqn.invars)], results)
            env.update(zip(eqn.outvars, values, strict=True))
            self.path.pop()
        self._checking = checking
        return [*map(read, jaxpr.outvars)]

    def _literal(self, var: Atom) -> Value | None:
        if not isinstance(var.val, (int, float, np.generic, np.ndarray)):
            return self._value_of(var.val)
        if not may_be_known(var.aval):
            return None
        return Value(np.asarray(var.val).astype(storage_dtype(var.aval.dtype)))

    def _step(self, eqn: Equation, operands: Values, wanted: Flags) -> Values:
        name = eqn.primitive.name
        if name in IDENTITIES:
            return operands
        raised = self._check(eqn, operands) if self._checking else None
        if name in CALLS:
            results = self.run(eqn.params[CALLS[name]], operands, wanted)
        elif name in control_flow.RULES:
            results = control_flow.RULES[name](self, eqn, operands, wanted)
        else:
            results = evaluate(eqn, operands) if any(wanted) else [None] * len(wanted)
            if self._thorough:
                follow(eqn, operands, results)
        if raised is not None:
            results[0] = marked(results[0], eqn.outvars[0].aval, raised[:1], raised[1])
        return results

    def _check(self, eqn: Equation, operands: Values) -> tuple[Followed, Any] | None:
        """A finding to follow, and the elements of the result that it is about."""
        item, elements = None, None
        if makes_pairs(eqn) and self._by_line:
            if pending := self._by_line.get(site_of(self.path).location):
                item, elements = Followed(pending.finding, False, is_index=False), np.asarray(True)
        elif index_operands(eqn) and self.session.events.wants(Lookup):
            item, elements = self._emit_lookups(eqn, operands)
        if item is None or self._findings.is_settled(item.finding):
            return None
        if not self._thorough:
            raise _LookCloser
        self._findings.add(item)
        return None if elements is None else (item, elements)

    def _emit_lookups(self, eqn: Equation, operands: Values) -> tuple[Followed | None, Data | None]:
        for indexing in lookups_in(eqn, operands):
            if (pending := self.session.events.emit(indexing.lookup)) is not None:
                site = site_of(self.path)
                if site.is_plain_indexing or is_one_hot(eqn):
                    finding = replace(pending.finding, **site.location._asdict())
                    return Followed(finding, True, gives_nan=indexing.gives_nan), indexing.spoiled()
        return None, None


def evaluate(eqn: Any, operands: Values) -> Values:
    name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if name not in KERNELS or not all(map(may_be_known, avals)):
        return [None] * len(avals)
    origin = next((value.origin for value in operands if value and value.origin), None)
    data = [value.data for value in operands if value is not None and value.data is not None]
    room = max([MAX_KNOWN_INTEGERS, *(array.size for array in data)])  # host data may be larger
    if len(data) == len(operands) and all(math.prod(aval.shape) <= room for aval in avals):
        result = KERNELS[name](eqn, *data)
        if result is not None:
            arrays = result if eqn.primitive.multiple_results else [result]
            flags = is_cast_mask(eqn, operands)
            return [
                Value(_fitted(array, aval), origin=origin, is_cast_mask=flags)
                for array, aval in zip(arrays, avals, strict=True)
            ]
    elif name in spans.HAS_RULE:
        span = spans.result_span(eqn, [*map(span_of, operands)])
        if span is not None:
            return [Value(None, span, origin)]
    likely = likely_result(eqn, operands)
    return [None if likely is None else Value(likely=likely)] * len(avals)


def _fitted(result: Any, aval: Any) -> Any:
    array = np.asarray(result).astype(storage_dtype(aval.dtype), copy=False)
    return array if array.shape == aval.shape else np.broadcast_to(array, aval.shape)
