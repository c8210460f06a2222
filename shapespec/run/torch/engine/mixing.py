"""Sums of weights outside a step, which show moving averages however they are spelt.

An array is *pure* while it is a multiple of one trained weight in this step. Added to other values
it makes a mix, and a mix that takes in the same weight again in a later step is an average of it.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from shapespec.run.kernel.checkpoints import Averaged, Stamp
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.operators import Operator, declare
from shapespec.run.torch.engine.runtime import WeightMix, current
from shapespec.run.torch.engine.tensor import AbstractTensor
from shapespec.run.torch.private import aten

declare(aten.add, aten.sub, aten.mul, aten.div, aten.lerp, is_linear=True)
declare(aten.copy, aten._to_copy, is_linear=True)


class _Term(NamedTuple):
    weight: tuple[int, int] | None = None  # its address and offset
    factor: float | None = None  # while it is pure
    step: int = -1  # in which it last took in the weight
    stamp: Stamp | None = None  # of the other values
    is_self_mix: bool = False
    writes: int = 0  # to its block, so that any other write ends it


class Mixes:
    """One run's, as `run.extension(Mixes)`."""

    def __init__(self) -> None:
        self.trained: WeakSet[Block] = WeakSet()
        self._terms: WeakKeyDictionary[Block, _Term] = WeakKeyDictionary()

    def follow(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = args[0] if operator.written and "out" not in kwargs else result
        second = args[1] if len(args) > 1 else None
        if operator.is_foreach:
            others = second if isinstance(second, list | tuple) else repeat(second)
            rows = list(zip(args[0], others, results, strict=False))
        else:
            rows = [(args[0], second, results)]
        for x, y, made in rows if self.trained else ():
            if isinstance(made, AbstractTensor):
                block = made.abstract_state[1]
                terms = self._term(x, block), self._term(y, block)
                self._keep(block, _result(operator, (x, y), terms, kwargs.get("alpha", 1)))

    def _term(self, x: object, written: Block) -> _Term:
        if not isinstance(x, AbstractTensor):
            return _Term()
        _, block, offset = x.abstract_state
        now = current.run.session.budget.position
        if block in self.trained:
            return _Term((block.address, offset), 1, now)
        term = self._terms.get(block)
        if term is None or (term.factor is not None and term.step != now):
            return _Term(stamp=block.stamp)
        return term if block.writes - term.writes <= (block is written) else _Term()

    def _keep(self, block: Block, term: _Term) -> None:
        if block not in self.trained:
            if term.weight is None and term.stamp is None:
                self._terms.pop(block, None)
            else:
                self._terms[block] = term._replace(writes=block.writes)
        elif term.is_self_mix and term.weight is not None and term.weight[0] == block.address:
            current.run.session.events.emit(WeightMix(block))


def _result(
    operator: Operator, operands: tuple[Any, Any], terms: tuple[_Term, _Term], alpha: object
) -> _Term:
    (x, y), (first, second), base = operands, terms, operator.base
    if base is aten._to_copy or base is aten.copy:
        return second if base is aten.copy else first
    if base is aten.mul or base is aten.div:
        if first.factor is None:
            return _Term() if isinstance(y, torch.Tensor) and y.dim() else first
        if not isinstance(y, int | float) or not y:
            return _Term()
        return first._replace(factor=first.factor * (y if base is aten.mul else 1 / y))
    if not isinstance(y, torch.Tensor) or y.shape != getattr(x, "shape", None):
        return _Term()
    if first.factor is None or second.factor is None:
        return _mixed(first, second)
    if first.weight != second.weight or not isinstance(alpha, int | float):
        return _Term()
    added = second.factor * (-alpha if base is aten.sub else alpha)
    # Unlike weight decay, which takes a part of a weight off it.
    is_self_mix = (first.factor > 0 and added > 0) or first.factor == -added or second.is_self_mix
    return first._replace(factor=first.factor + added, is_self_mix=is_self_mix)


def _mixed(first: _Term, second: _Term) -> _Term:
    other, new = (second, first) if first.step > second.step else (first, second)
    if new.factor is None and other.factor is not None:
        other, new = new, other
    if new.weight is None:
        return _Term()
    if new.factor is not None and other.weight == new.weight and other.step < new.step:
        current.run.session.events.emit(Averaged(new.weight[0], other.stamp))
    return _Term(new.weight, None, new.step, other.stamp)
