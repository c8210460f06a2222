"""A jaxpr as one flat list of the equations that XLA would run, and how each value is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shapespec.run.jax import private
from shapespec.run.jax.kernels import IDENTITIES
from shapespec.run.jax.plans import CALLS

Splits = tuple[int, ...]  # into how many parts each axis is divided among the devices


@dataclass(eq=False, slots=True)
class Array:
    shape: tuple[int, ...]
    dtype: Any
    splits: Splits
    readers: int = 0

    @property
    def size(self) -> int:
        """On one device."""
        return math.prod(self.shape) // math.prod(self.splits)

    @property
    def nbytes(self) -> int:
        return self.size * int(getattr(self.dtype, "itemsize", 0))


@dataclass(eq=False, slots=True)
class Instruction:
    path: list[Any]  # the equation, after those that enclose it
    operands: list[Array]
    results: list[Array]
    bodies: list[Program] = field(default_factory=list)  # of a loop, a branch or a `shard_map`
    summed_over: int = 1  # how many devices hold a part of each result's sum

    @property
    def name(self) -> str:
        return str(self.path[-1].primitive.name)


@dataclass(eq=False)
class Program:
    arguments: list[Array]
    instructions: list[Instruction] = field(default_factory=list)
    results: list[Array] = field(default_factory=list)


def unroll(
    closed: Any, splits: Sequence[Splits], devices: int, path: Sequence[Any] = ()
) -> Program:
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [*splits, *[()] * (len(jaxpr.invars) - len(splits))]
    program = Program([_array(var, each) for var, each in zip(jaxpr.invars, given, strict=True)])
    program.results = _Unroller(program, devices).add(jaxpr, program.arguments, list(path))
    needed, kept = set(program.results), []
    for instruction in reversed(program.instructions):
        if not needed.isdisjoint(instruction.results):
            kept.append(instruction)
            needed.update(instruction.operands)
            for operand in set(instruction.operands):
                operand.readers += 1
    program.instructions = kept[::-1]
    return program


def _array(var: Any, splits: Splits = ()) -> Array:
    shape = tuple(getattr(var.aval, "shape", ()))
    fits = len(splits) == len(shape)
    return Array(shape, getattr(var.aval, "dtype", None), splits if fits else (1,) * len(shape))


class _Unroller:
    def __init__(self, program: Program, devices: int) -> None:
        self._program, self._devices = program, devices
        # A gradient is split as its weight is.
        self._of_weights = {x.shape: x.splits for x in program.arguments}

    def add(self, jaxpr: Any, arguments: list[Array], path: list[Any]) -> list[Array]:
        arrays: dict[Any, Array] = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> Array:
            if type(var) is private.Literal:
                return _array(var)
            return arrays.get(var) or arrays.setdefault(var, _array(var))

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, [*map(read, eqn.invars)]
            if name in CALLS:
                inner = eqn.params[CALLS[name]]
                results = self.add(getattr(inner, "jaxpr", inner), operands, [*path, eqn])
            elif name in IDENTITIES and name != "sharding_constraint":
                results = operands
            else:
                results = self._instruction([*path, eqn], operands).results
            arrays.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _instruction(self, path: list[Any], operands: list[Array]) -> Instruction:
        eqn = path[-1]
        made = Instruction(path, operands, [*map(_array, eqn.outvars)])
        self._program.instructions.append(made)
        devices = 1 if made.name == "shard_map" else self._devices
        for body in private.jaxprs_in(eqn.params) if made.name in _WITH_BODIES else ():
            splits = [_matched(_array(var).shape, operands, devices) for var in body.invars]
            made.bodies.append(unroll(body, splits, devices, path))
        if self._devices > 1:
            for result in made.results:
                result.splits = self._splits_of(made, result.shape)
        return made

    def _splits_of(self, made: Instruction, shape: tuple[int, ...]) -> Splits:
        params = made.path[-1].params
        if made.name == "sharding_constraint" and hasattr(params["sharding"], "spec"):
            sizes = params["sharding"].mesh.shape
            spec = (*params["sharding"].spec, *[None] * len(shape))[: len(shape)]
            axes = (each if isinstance(each, tuple) else (each,) for each in spec)
            return tuple(math.prod(sizes.get(axis, 1) for axis in each) for each in axes)
        if made.name != "dot_general":
            return _matched(shape, made.operands, self._devices)
        (left, right), (summed, batch) = made.operands, params["dimension_numbers"]
        parts = [left.splits[axis] for axis in batch[0]]
        for side, operand in enumerate((left, right)):
            used = (*summed[side], *batch[side])
            parts += (n for axis, n in enumerate(operand.splits) if axis not in used)
        pairs = zip(*summed, strict=True)
        made.summed_over = math.prod(min(left.splits[a], right.splits[b]) for a, b in pairs)
        if made.summed_over > 1 and shape in self._of_weights:
            return self._of_weights[shape]
        if made.summed_over > 1 and shape[::-1] in self._of_weights:
            return self._of_weights[shape[::-1]][::-1]
        return _within(parts, self._devices)


_WITH_BODIES = ("scan", "while", "cond", "shard_map")


def _matched(shape: tuple[int, ...], operands: Sequence[Array], devices: int) -> Splits:
    """XLA decides this. An axis is taken to be split as the one of an operand that has its size."""
    split = [x for x in operands if math.prod(x.splits) > 1]
    if not split:
        return (1,) * len(shape)
    source = max(split, key=lambda x: (x.shape == shape, math.prod(x.shape)))
    if source.shape == shape:
        return source.splits
    parts = [1] * len(shape)
    for size, count in zip(source.shape, source.splits, strict=True):
        free = [axis for axis in range(len(shape)) if parts[axis] == 1]
        same = [axis for axis in free if shape[axis] == size]
        if not same and math.prod(shape) == math.prod(source.shape):  # a reshape
            same = [axis for axis in free if not shape[axis] % count]
        if same:
            parts[same[0]] = count
    return _within(parts, devices)


def _within(parts: list[int], devices: int) -> Splits:
    for axis, count in enumerate(parts):
        parts[axis] = math.gcd(count, devices)
        devices //= parts[axis]
    return tuple(parts)
