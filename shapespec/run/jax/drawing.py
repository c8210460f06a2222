"""Drawn values for JAX's arrays, and the indices among them that can leave their axis."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from shapespec.report.locations import Location, user_location
from shapespec.run.jax.gathering import access_of
from shapespec.run.jax.lookups import lookups_in
from shapespec.run.jax.records import ArrayNode, Frame
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.values import Data, Value
from shapespec.run.kernel.session import Session
from shapespec.run.values.draws import Draws
from shapespec.run.values.graph import Effect, Question
from shapespec.run.values.stand_ins import LARGE_MODEL, MIN_STAND_IN, StandIns

_MAX_SEARCHES = 2  # on one line
_NOTE = "the model can produce that index"


def draw(session: Session, node: ArrayNode, how: str, *, is_size: bool = False) -> Data:
    is_weight = node.shape in session.extension(StandIns).weight_shapes
    if (is_weight or math.prod(node.shape) > LARGE_MODEL) and stand_in(session, node):
        session.assume(f"{how} needed unknown values, which were drawn at random")
    session.extension(Draws).answer(node, how, is_size=is_size)
    data: Data = node.value
    return data


def stand_in(session: Session, node: ArrayNode) -> bool:
    """Give large floats, most likely weights on their way to a file, values that take no room."""
    if node.kind != "f" or node.value is not None or math.prod(node.shape) < MIN_STAND_IN:
        return False
    stand_ins = session.extension(StandIns)
    node.keep(stand_ins.make(node.shape, node.dtype, stand_ins.new_look(node.source().sign > 0)))
    return True


class PickedIndices:
    """An argmax or a sample over more places than the axis that it indexes has."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._searches: Counter[tuple[Location, int]] = Counter()

    def check(self, frame: Frame) -> None:
        key = user_location(), id(frame.jaxpr)
        self._searches[key] += 1
        if self._searches[key] <= _MAX_SEARCHES:
            for inner, path in frame.equations():
                if path[-1].primitive.name == "gather" and len(access_of(path[-1]).indexed) == 1:
                    self._check_gather(inner.node_of(path[-1].invars[1]), path)

    def _check_gather(self, indices: ArrayNode, path: list[Any]) -> None:
        access, question = access_of(path[-1]), Question(indices)
        allowed = range(access.last_start(access.indexed[0]) + 1)
        picked_from = [
            max(recipe.inputs[0].shape, default=0)
            for recipe in question.recipes.values()
            if recipe.effect is Effect.PICKS
        ]
        if not question.sources or max(picked_from, default=0) <= len(allowed):
            return
        site = site_of(path)
        bounds = site.is_plain_indexing and self._session.extension(Draws).reachable(
            indices, allowed
        )
        for indexing in lookups_in(path[-1], [None, Value(span=bounds[:2])]) if bounds else ():
            if (pending := self._session.events.emit(indexing.lookup)) is not None:
                where = site.location._asdict()
                self._session.add_finding(
                    replace(pending.finding, severity="warning", notes=(_NOTE,), **where)
                )
