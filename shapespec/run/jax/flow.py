"""What each value of a jaxpr is made from, worked out once for each jaxpr. Nothing is evaluated.

Sources are the bits of an integer: the marks below, then the arguments, then the random draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

from shapespec.run.jax import private
from shapespec.run.jax.plans import CALLS, COLLECTIVES, NESTING, UPDATE_SCOPE, survey_of

GRADIENT = 1  # one that this call computes
LOCAL_GRADIENT = 2  # ... on each of several devices by itself
LEARNT = 4  # an update of this call, or a constant that an earlier gradient has gone into
_MARKS = 3
STATE_IN, STATE_OUT = "shapespec_state_in", "shapespec_state_out"  # names that `steps` gives


def argument(position: int) -> int:
    return 1 << _MARKS + position


@dataclass
class JaxprFlow:
    arguments: int
    draws: list[tuple[list[Any], int]] = field(default_factory=list)  # the path and the key
    results: list[int] = field(default_factory=list)
    trained_on: int = 0  # what the backward pass reads
    differentiated: int = 0  # what the function of a gradient reads
    states: dict[str, int] = field(default_factory=dict)  # of optimizers, going in and coming out
    hides_updates: bool = False  # in a loop or a branch
    shares_gradients: bool = False  # between devices

    def draw(self, number: int) -> int:
        return argument(self.arguments + number)

    def positions(self, sources: int) -> list[int]:
        return [n for n in range(self.arguments) if sources & argument(n)]


_flows: WeakKeyDictionary[Any, JaxprFlow] = WeakKeyDictionary()


def flow_of(closed: Any) -> JaxprFlow:
    jaxpr = closed.jaxpr
    if jaxpr not in _flows:
        flow = _flows[jaxpr] = JaxprFlow(len(jaxpr.invars))
        flow.results = _trace(closed, [*map(argument, range(flow.arguments))], [], flow, GRADIENT)
    return _flows[jaxpr]


def _of_constant(value: object) -> int:
    return LEARNT * getattr(value, "is_learnt", False)


def _trace(
    closed: Any, args: Sequence[int], path: list[Any], flow: JaxprFlow, gradient: int
) -> list[int]:
    jaxpr = getattr(closed, "jaxpr", closed)
    sources: dict[Any, int] = dict(zip(jaxpr.invars, args, strict=True))
    constants = map(_of_constant, getattr(closed, "consts", ()))
    sources.update(zip(jaxpr.constvars, constants, strict=False))

    def read(var: Any) -> int:
        return _of_constant(var.val) if type(var) is private.Literal else sources.get(var, 0)

    for eqn in jaxpr.eqns:
        results = _step(eqn, [*map(read, eqn.invars)], path, flow, gradient)
        sources.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _step(
    eqn: Any, operands: list[int], path: list[Any], flow: JaxprFlow, gradient: int
) -> list[int]:
    name, scopes = eqn.primitive.name, eqn.source_info.name_stack.stack
    whole: int = reduce(or_, operands, 0)
    nested = [*map(survey_of, private.jaxprs_in(eqn.params))] if name in NESTING else []
    inner = eqn.params.get(CALLS.get(name, "jaxpr" if name in ("shard_map", "scan") else ""))
    is_backward = private.is_backward(scopes)
    if private.is_differentiated(scopes):
        flow.differentiated |= whole
    if name not in CALLS and name != "shard_map":
        flow.hides_updates |= any(survey.has_update for survey in nested)
    if inner is not None and not is_backward:
        if name == "scan":  # what is carried may end up anywhere in the carry
            constant, carried = private.scan_counts(eqn.params)
            operands[constant : constant + carried] = [whole] * carried
        elif name == "shard_map" and eqn.params["mesh"].size > 1:
            gradient |= LOCAL_GRADIENT
        return _trace(inner, operands, [*path, eqn], flow, gradient)
    if is_backward or any(survey.has_gradient for survey in nested):
        flow.trained_on |= whole
        flow.differentiated |= whole & ~gradient
        whole |= gradient
    exchanges = name in COLLECTIVES and any(var.aval.shape for var in eqn.invars)
    if whole & GRADIENT and (exchanges or any(survey.has_collectives for survey in nested)):
        flow.shares_gradients = True
    if name == "name" and eqn.params["name"] in (STATE_IN, STATE_OUT):
        flow.states[eqn.params["name"]] = flow.states.get(eqn.params["name"], 0) | whole
    elif name == "random_bits":
        flow.draws.append(([*path, eqn], whole))
        whole |= flow.draw(len(flow.draws) - 1)
    elif whole & GRADIENT and any(scope.name == UPDATE_SCOPE for scope in scopes):
        whole |= LEARNT
    return [whole] * len(eqn.outvars)
