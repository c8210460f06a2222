"""Loops, branches and `shard_map` on partly known values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from shapespec.run.jax import private
from shapespec.run.jax.jaxprs import Aval, ClosedJaxpr, Equation
from shapespec.run.jax.plans import Flags, survey_of
from shapespec.run.jax.sites import site_of
from shapespec.run.jax.values import (
    MAX_KNOWN_INTEGERS,
    Value,
    data_of,
    may_be_known,
    only_span,
    storage_dtype,
)

if TYPE_CHECKING:
    from shapespec.run.jax.interpreter import Interpreter

Values = list[Value | None]

MAX_WORK = 30_000  # equations in one jitted call, after which loops are summarised
_MAX_SHARDS = 64


def _part(value: Value | None, index: Any) -> Value | None:
    """A slice. Of a span, it is the span: some slice of those that are visited reaches its ends."""
    if value is None or value.data is None:
        return only_span(value)
    return Value(np.asarray(value.data[index]), origin=value.origin)


def _assembled(aval: Aval, pieces: Sequence[tuple[Any, Value | None]]) -> Value | None:
    if not may_be_known(aval) or math.prod(aval.shape) > MAX_KNOWN_INTEGERS:
        return None
    whole, origin = np.empty(aval.shape, storage_dtype(aval.dtype)), None
    for index, piece in pieces:
        if piece is None or piece.data is None:
            return None
        whole[index], origin = piece.data, origin or piece.origin
    return Value(whole, origin=origin)


def _without_spans(values: Values) -> Values:
    return [None if value is not None and value.span else value for value in values]


def _note_cut(interpreter: Interpreter, body: ClosedJaxpr, done: int) -> None:
    if survey_of(body.jaxpr).has_checks:
        text = f"a long loop was followed for {done} iterations; indices that it computes later "
        interpreter.session.assume(text + "were not checked", site_of(interpreter.path).location)


def _scan(interpreter: Interpreter, eqn: Equation, operands: Values, wanted: Flags) -> Values:
    p = eqn.params
    body, length, (constant, carried) = p["jaxpr"], p["length"], private.scan_counts(p)
    consts, rest = operands[:constant], operands[constant:]
    carry, xs = rest[:carried], rest[carried:]
    wanted = (True,) * carried + wanted[carried:]
    rows: list[tuple[int, Values]] = []
    for done, row in enumerate(range(length)[:: -1 if p["reverse"] else 1]):
        varies = any(carry) or any(data_of(x) is not None for x in xs)
        if not varies or interpreter.work > MAX_WORK:
            if varies:
                _note_cut(interpreter, body, done)
            remaining = slice(row + 1) if p["reverse"] else slice(row, None)
            summary = [*consts, *[None] * carried, *(only_span(x, remaining) for x in xs)]
            interpreter.run(body, summary, (False,) * len(wanted))
            return [None] * len(wanted)
        results = interpreter.run(body, [*consts, *carry, *(_part(x, row) for x in xs)], wanted)
        carry = _without_spans(results[:carried])
        rows.append((row, results))
    stacked = [
        _assembled(eqn.outvars[n].aval, [(row, results[n]) for row, results in rows])
        for n in range(carried, len(wanted))
    ]
    return [*carry, *stacked]


def _while(interpreter: Interpreter, eqn: Equation, operands: Values, wanted: Flags) -> Values:
    p = eqn.params
    first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    test_consts, consts, carry = operands[:first], operands[first:second], operands[second:]
    for done in itertools.count():
        goes_on = data_of(interpreter.run(p["cond_jaxpr"], [*test_consts, *carry])[0])
        if goes_on is not None and not goes_on.any():
            return carry
        if goes_on is None or not goes_on.all():  # under vmap, only some rows may go on
            break
        if interpreter.work > MAX_WORK:
            _note_cut(interpreter, p["body_jaxpr"], done)
            break
        carry = interpreter.run(p["body_jaxpr"], [*consts, *carry])
    interpreter.run(p["body_jaxpr"], [*consts, *[None] * len(carry)], (False,) * len(carry))
    return [None] * len(wanted)


def _cond(interpreter: Interpreter, eqn: Equation, operands: Values, wanted: Flags) -> Values:
    branches, which = eqn.params["branches"], data_of(operands[0])
    if which is not None:
        chosen = branches[min(max(int(which), 0), len(branches) - 1)]
        return interpreter.run(chosen, operands[1:], wanted)
    # A span covers iterations or shards that a guard may keep from the branch.
    outcomes = [interpreter.run(each, _without_spans(operands[1:]), wanted) for each in branches]
    return [_agreed(results) for results in zip(*outcomes, strict=True)]


def _agreed(results: Sequence[Value | None]) -> Value | None:
    first, *others = map(data_of, results)
    if first is None or any(x is None or not np.array_equal(first, x) for x in others):
        return None
    return results[0]


def _names(entry: object) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _block(
    aval: Aval, spec: jax.sharding.PartitionSpec, sizes: dict[Any, int], position: dict[Any, int]
) -> object:
    index = []
    for length, entry in zip(aval.shape, spec, strict=False):
        number, count = 0, 1
        for name in _names(entry):
            if name in sizes:
                number, count = number * sizes[name] + position[name], count * sizes[name]
        index.append(slice(number * length // count, (number + 1) * length // count))
    return (*index, ...)


def _shard_map(interpreter: Interpreter, eqn: Equation, operands: Values, wanted: Flags) -> Values:
    p, outside = eqn.params, interpreter.position
    sizes = {name: n for name, n in p["mesh"].shape.items() if name in private.manual_axes(p)}
    inputs = list(zip(operands, eqn.invars, p["in_specs"], strict=True))
    if math.prod(sizes.values()) > _MAX_SHARDS:
        summary = [only_span(x) if any(map(_names, spec)) else x for x, _, spec in inputs]
        results = _without_spans(interpreter.run(p["jaxpr"], summary, wanted))
        splits = (any(map(_names, spec)) for spec in p["out_specs"])
        return [None if split else value for value, split in zip(results, splits, strict=True)]
    shards = []
    for numbers in itertools.product(*map(range, sizes.values())):
        position = interpreter.position = outside | dict(zip(sizes, numbers, strict=True))
        local = [_part(x, _block(var.aval, spec, sizes, position)) for x, var, spec in inputs]
        shards.append((position, interpreter.run(p["jaxpr"], local, wanted)))
    interpreter.position = outside
    return [
        _assembled(var.aval, [(_block(var.aval, spec, sizes, at), out[n]) for at, out in shards])
        if shards[0][1][n] is not None
        else None
        for n, (var, spec) in enumerate(zip(eqn.outvars, p["out_specs"], strict=True))
    ]


def _axis_index(interpreter: Interpreter, eqn: Equation, operands: Values, wanted: Flags) -> Values:
    number = interpreter.position.get(eqn.params["axis_name"])
    return [None if number is None else Value(np.asarray(number, np.int32))]


RULES: dict[str, Callable[[Interpreter, Any, Values, Flags], Values]] = {
    "axis_index": _axis_index,
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
