"""Telling the analyses whether what a step has learnt reaches the next one.

Nothing changes in place in JAX, so weights learn only if the job hands the results of one step to
the next. Each array says whether a gradient has gone into it, and of what it is only a copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shapespec.report.locations import Location, user_location
from shapespec.run.jax import private
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.jax.flow import (
    GRADIENT,
    LEARNT,
    LOCAL_GRADIENT,
    STATE_IN,
    STATE_OUT,
    JaxprFlow,
    argument,
    flow_of,
)
from shapespec.run.jax.patterns import Patterns
from shapespec.run.jax.plans import survey_of
from shapespec.run.kernel.learning import Carried, Inference, LocalStep
from shapespec.run.kernel.session import Session
from shapespec.run.values.stand_ins import LARGE_MODEL, StandIns

_KEY_WORDS = 2


class StepLineage:
    def __init__(self, session: Session) -> None:
        self._events, self._stand_ins = session.events, session.extension(StandIns)
        self._patterns = session.extension(Patterns)
        self._last_flow: JaxprFlow | None = None
        self._copies: dict[Location, set[int]] = {}  # the arguments of a step that began as such

    def note_call(self, closed: Any, args: Sequence[object], results: Sequence[object]) -> None:
        survey = survey_of(closed.jaxpr)
        if survey.only_copies:
            _note_copies(args, results)
        if not self._events.wants(Carried):
            return
        learnt = LEARNT
        for position, arg in enumerate(args):
            if type(arg) is AbstractArray and arg.is_learnt:
                learnt |= argument(position)
        scopes = private.current_scopes()
        is_backward = private.is_backward(scopes)
        if learnt != LEARNT and private.is_differentiated(scopes) and not is_backward:
            self._events.emit(Carried("weights", True))
        if learnt == LEARNT and not (is_backward or survey.has_gradient or survey.has_update):
            return
        if survey.has_products and not (survey.has_gradient or survey.has_update or scopes):
            gives_a_score = any(aval.shape == () for aval in closed.out_avals)
            self._events.emit(Inference(self._patterns.dropout_in(closed), gives_a_score))
        flow = flow_of(closed)
        if survey.has_gradient and flow is not self._last_flow:
            self._note_weights(flow, closed)
        if flow.differentiated & learnt or flow.hides_updates:
            self._events.emit(Carried("weights", True))
        if flow.states.get(STATE_OUT, 0) & (learnt | GRADIENT):
            is_carried = flow.hides_updates or bool(flow.states.get(STATE_IN, 0) & learnt)
            self._events.emit(Carried("state", is_carried))
        is_local = any(each & LOCAL_GRADIENT for each in flow.results) and not flow.shares_gradients
        if is_local:
            self._note_local_step(flow, args)
        for result, sources in zip(results, flow.results, strict=True):
            if type(result) is AbstractArray:
                result.is_learnt = is_backward or bool(sources & (learnt | GRADIENT))
                result.is_local = is_local and bool(sources & LOCAL_GRADIENT)

    def _note_weights(self, flow: JaxprFlow, closed: Any) -> None:
        """They go into a gradient, and unlike data they come out again in the same shape."""
        self._last_flow, made = flow, {aval.shape for aval in closed.out_avals}
        read = (closed.jaxpr.invars[n].aval.shape for n in flow.positions(flow.differentiated))
        shapes = [shape for shape in read if shape in made]
        if sum(map(math.prod, shapes)) > LARGE_MODEL:
            self._stand_ins.weight_shapes.update(shapes)

    def _note_local_step(self, flow: JaxprFlow, args: Sequence[Any]) -> None:
        read = {position: args[position] for position in flow.positions(flow.differentiated)}
        copies = {position for position, arg in read.items() if _holds_copies(arg)}
        copies = self._copies.setdefault(user_location(), copies)
        fed_back = {position for position, arg in read.items() if getattr(arg, "is_local", False)}
        splits_data = any(
            position not in copies and arg.ndim > 1 and arg.size > _KEY_WORDS * len(arg)
            for position, arg in read.items()
            if hasattr(arg, "ndim")
        )
        self._events.emit(LocalStep(bool(fed_back) and fed_back <= copies and splits_data))


def assign_roles(closed: Any, args: Sequence[object]) -> None:
    """Of what earlier steps have learnt, the weights are those that a gradient is taken of."""
    if survey_of(closed.jaxpr).has_gradient:
        flow = flow_of(closed)
        for position, arg in enumerate(args):
            if type(arg) is AbstractArray and arg.is_learnt and arg.shards is not None:
                is_weight = flow.differentiated & argument(position)
                arg.shards.assign_role("parameters" if is_weight else "optimizer_state")


def _note_copies(args: Sequence[object], results: Sequence[object]) -> None:
    arrays = [arg for arg in args if type(arg) is AbstractArray]
    originals = {array.original for array in arrays}
    if len(originals) == 1 and len(arrays) == len(args):
        for result in results:
            if type(result) is AbstractArray:
                result.original = arrays[0].original


def _holds_copies(array: object) -> bool:
    """One for each device, along its first axis."""
    return type(array) is AbstractArray and array.shape[1:] == array.original[1] != array.shape
