"""Finding dropout, and positions in a narrow dtype, in a jitted program."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np

from shapespec.run.jax import private
from shapespec.run.jax.plans import survey_of
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.unrolling import Array, Instruction, Program, unroll
from shapespec.run.kernel.learning import ActiveDropout, Narrowed
from shapespec.run.kernel.session import Session

_KEEPING = frozenset({"broadcast_in_dim", "reshape", "convert_element_type", "transpose"})
_MAX_POSITIONS = 1 << 22


class Patterns:
    """It reads each program once."""

    def __init__(self, session: Session) -> None:
        self._events = session.events
        self._dropouts: WeakKeyDictionary[Any, ActiveDropout | None] = WeakKeyDictionary()
        self._read: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def dropout_in(self, closed: Any) -> ActiveDropout | None:
        if survey_of(closed.jaxpr).has_draws and closed.jaxpr not in self._dropouts:
            self._dropouts[closed.jaxpr] = _first_dropout(unroll(closed, (), 1))
        return self._dropouts.get(closed.jaxpr)

    def tell_of_narrowing(self, closed: Any) -> None:
        survey = survey_of(closed.jaxpr)
        if survey.has_long_count and survey.has_products and closed.jaxpr not in self._read:
            self._read[closed.jaxpr] = True
            for narrowed in _narrowed_positions(unroll(closed, (), 1)):
                self._events.emit(narrowed)


def _instructions(program: Program) -> Iterator[Instruction]:
    for instruction in program.instructions:
        yield instruction
        for body in instruction.bodies:
            yield from _instructions(body)


def _first_dropout(program: Program) -> ActiveDropout | None:
    """A mask drawn with one probability, that is applied to what a product has made."""
    masks: dict[Array, float] = {}
    activations: set[Array] = set()
    for step in _instructions(program):
        rates = [masks[each] for each in step.operands if each in masks]
        is_active = not activations.isdisjoint(step.operands)
        if rates and is_active and step.name in ("select_n", "mul"):
            return ActiveDropout(rates[0], site_of(step.path).location)
        if is_active or step.name in ("dot_general", "conv_general_dilated"):
            activations.update(step.results)
        elif step.name == "lt" and (kept := private.probability_of_draw(step.path)) is not None:
            masks[step.results[0]] = 1 - kept
        elif rates and (step.name in _KEEPING or step.name == "div"):
            masks[step.results[0]] = rates[0]
    return None


def _narrowed_positions(program: Program) -> Iterator[Narrowed]:
    counts: dict[Array, int] = {}
    for step in _instructions(program):
        if step.name == "iota":
            count = step.results[0].shape[step.path[-1].params["dimension"]]
        elif step.name in _KEEPING and step.operands[0] in counts:
            count = counts[step.operands[0]]
        else:
            continue
        dtype = step.results[0].dtype
        if dtype not in (jnp.bfloat16, jnp.float16):
            counts[step.results[0]] = count
        elif count <= _MAX_POSITIONS:
            positions = np.arange(count)
            with np.errstate(over="ignore"):
                after = positions.astype(dtype).astype(float)
            yield Narrowed(positions, after, str(dtype), True, site_of(step.path).location)
