"""Telling the analyses what each load of weights did, and of copies that are no copies."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shapespec.report.locations import Location, calling_frame, is_user_file, user_location
from shapespec.run.kernel.checkpoints import Averaged, SelfCopy, Stamp, WeightsLoad
from shapespec.run.kernel.events import Conclude, Step, StepEnd
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.module_calls import ModuleCalls
from shapespec.run.torch.engine.runtime import WeightMix, current
from shapespec.run.torch.engine.tensor import AbstractTensor, tensors_in
from shapespec.run.torch.learning.weights import block_in

_MAX_WAITING = 256
_MAX_NUMBERS = 64
_SETTLED = 8  # steps, by which a real average has shown


@dataclass(eq=False)
class _Load:
    """One whose weights have not been used yet."""

    facts: WeightsLoad
    model: weakref.ref[nn.Module]
    matrices: dict[str, weakref.ref[nn.Parameter]]


@dataclass(eq=False)
class _Taken:
    """A call of `state_dict` in the user's code, known by its first weight."""

    location: Location
    step: int
    alias: weakref.ref[AbstractTensor]
    size: int
    writes: int  # to all of its tensors
    after_step: int | None = None  # the writes to its first weight, after the latest step
    is_overwritten: bool = False  # by a load

    @property
    def block(self) -> Block | None:
        return None if (alias := self.alias()) is None else alias.abstract_state[1]


class Loads:
    """One run's, as `session.extension(Loads)`."""

    def __init__(self, session: Session) -> None:
        self.numbers: set[int] = set()  # in the files that were read since the last step
        self._session, self._events = session, session.events
        self._waiting: list[_Load] = []
        self._taken: list[_Taken] = []
        self._has_unused_file = False
        self._mixed: dict[Location, set[int]] = {}  # in this step
        self._averaged = False

    def install(self) -> None:
        patches = self._session.patches
        patches.wrap(nn.Module, "load_state_dict", self._load_state)
        patches.wrap(nn.Module, "state_dict", self._take_state)
        patches.wrap(torch, "load", self._read)
        patches.wrap(torch, "save", self._write)
        current.run.extension(ModuleCalls).before_outermost.append(lambda *_: self._settle())
        self._events.at(Step, self._note_step)
        self._events.at(StepEnd, self._note_step_end)
        self._events.at(Conclude, self._settle)
        self._events.on(Averaged, self._note_average)
        self._events.on(WeightMix, self._note_mix)

    def note_loaded(self, model: nn.Module) -> None:
        """For a library that fills a whole model by itself."""
        weights = dict(model.named_parameters())
        self._wait(model, WeightsLoad(user_location(), len(weights), (), (), 1.0), weights)

    def note_numbers(self, tree: object, depth: int = 2) -> None:
        for value in tree.values() if depth and isinstance(tree, dict) else ():
            if type(value) is int and len(self.numbers) < _MAX_NUMBERS:
                self.numbers.add(value)
            self.note_numbers(value, depth - 1)

    def _note_step(self) -> None:
        self._settle()
        self._has_unused_file = False
        self._judge_mixes()

    def _note_step_end(self) -> None:
        for taken in self._taken:
            if (block := taken.block) is not None:
                taken.after_step, taken.is_overwritten = block.writes, False

    def _read(self, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        loaded = original(*args, **kwargs)
        self.note_numbers(loaded)
        with private.DisableTorchFunction():
            tensors = tensors_in(loaded) if isinstance(loaded, dict) else ()
            self._has_unused_file |= any(map(_is_matrix, tensors))
        return loaded

    def _write(self, original: Callable[..., None], /, obj: object, *a: Any, **k: Any) -> None:
        position = self._session.budget.position
        stale = [t for t in self._taken if 0 < t.step < position and t.alias() is not None]
        saved = {id(tensor) for tensor in tensors_in(obj)} if stale else ()
        for taken in (each for each in stale if id(each.alias()) in saved):
            steps = position - taken.step
            self._events.emit(SelfCopy("saved", user_location(), taken.location, steps))
        original(obj, *a, **k)

    def _take_state(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        is_part = len(args) > 1 or kwargs.get("destination") is not None
        if not is_part and is_user_file(calling_frame().f_code.co_filename):
            first = next(filter(_is_weight, state.values()), None)
            if first is not None:
                position, writes = self._session.budget.position, _writes(state.values())
                facts = position, weakref.ref(first), len(state), writes
                alive = [each for each in self._taken[-_MAX_WAITING:] if each.alias() is not None]
                self._taken = [*alive, _Taken(user_location(), *facts)]
        return state

    def _load_state(
        self, original: Callable[..., Any], model: nn.Module, /, state_dict: Any, *a: Any, **k: Any
    ) -> Any:
        if not isinstance(state_dict, Mapping):
            return original(model, state_dict, *a, **k)
        if (taken := self._as_own_state(model, state_dict)) is not None:
            self._note_self_load(taken, state_dict)
        result = original(model, state_dict, *a, **k)
        if taken is None and hasattr(result, "missing_keys"):
            self._note_load(model, state_dict, result.missing_keys, result.unexpected_keys)
        return result

    def _as_own_state(self, model: nn.Module, state: Mapping[str, Any]) -> _Taken | None:
        """The call that this dict is from, if each tensor is to be copied onto itself."""
        first = next(filter(_is_weight, state.values()), None)
        taken = next((each for each in self._taken if each.alias() is first), None)
        if first is None or taken is None or taken.size != len(state):
            return None
        own = dict(model.named_parameters(remove_duplicate=False))
        own |= dict(model.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        with private.DisableTorchFunction():
            is_same = all(
                name in own and isinstance(x, torch.Tensor) and block_in(x) is block_in(own[name])
                for name, x in state.items()
            )
        return taken if is_same else None

    def _note_self_load(self, taken: _Taken, state: Mapping[str, Any]) -> None:
        """A job may also write to the tensors of such a dict, and then load it for form's sake."""
        steps, block = self._session.budget.position - taken.step, taken.block
        has_changed = _writes(state.values()) != taken.writes
        is_trained = has_changed and block is not None and block.writes == taken.after_step
        if is_trained or taken.is_overwritten:
            self._events.emit(SelfCopy("loaded", user_location(), taken.location, steps))
        elif not (has_changed or steps) and (taken.step or self._has_unused_file):
            has_trained = not self._has_unused_file
            self._events.emit(SelfCopy("loaded", user_location(), taken.location, 0, has_trained))

    def _note_load(
        self, model: nn.Module, state: Mapping[str, Any], missing: list[str], unexpected: list[str]
    ) -> None:
        self._has_unused_file = False
        absent, matched = set(missing), state.keys() - set(unexpected)
        weights = dict(model.named_parameters())
        loaded = {name: x for name, x in weights.items() if name not in absent}
        blocks = {x.abstract_state[1] for x in loaded.values() if isinstance(x, AbstractTensor)}
        for taken in self._taken:
            taken.is_overwritten |= taken.block in blocks
        sizes = (_elements(each) for each in (weights.values(), state.values()))
        share = _elements(loaded.values()) / max(min(sizes), 1)
        is_direct = is_user_file(calling_frame().f_code.co_filename)
        if weights and (state or is_direct):  # a library may load a part that has no keys
            facts = WeightsLoad(user_location(), len(matched), missing, unexpected, share)
            self._wait(model, facts, loaded)

    def _wait(self, model: nn.Module, facts: WeightsLoad, loaded: dict[str, nn.Parameter]) -> None:
        stamp = Stamp(facts.location)
        with private.DisableTorchFunction():
            for block in filter(None, map(block_in, loaded.values())):
                is_own_save = block.stamp is not None and block.stamp.reset_at is None
                block.stamp = block.stamp if is_own_save else stamp
            matrices = {name: weakref.ref(x) for name, x in loaded.items() if _is_matrix(x)}
        if facts.matched:  # as on a second try with other names
            family = {id(each) for each in model.modules()}
            self._waiting = [
                each
                for each in self._waiting[-_MAX_WAITING:]
                if not _is_replaced(each, model, family, facts)
            ]
        self._waiting.append(_Load(facts, weakref.ref(model), matrices))

    def _settle(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        with private.DisableTorchFunction():
            for load in waiting:
                resets = [(name, _reset_at(held())) for name, held in load.matrices.items()]
                found = [(name, line) for name, line in resets if line is not None]
                self._events.emit(load.facts._replace(matrices=len(resets), resets=found))

    def _note_mix(self, event: WeightMix) -> None:
        self._mixed.setdefault(user_location(), set()).add(event.block.address)

    def _note_average(self, _: Averaged) -> None:
        self._averaged = True

    def _judge_mixes(self) -> None:
        """A part may be shared on purpose, while other weights are really averaged."""
        for where, mixed in self._mixed.items():
            if not self._averaged and self._session.budget.position > _SETTLED and len(mixed) > 1:
                self._events.emit(SelfCopy("averaged", where, where))
        self._mixed.clear()


def _is_replaced(load: _Load, model: nn.Module, family: set[int], later: WeightsLoad) -> bool:
    earlier = load.model()
    is_related = earlier is not None and (
        id(earlier) in family or any(each is model for each in earlier.modules())
    )
    return is_related and later.matched >= load.facts.matched


def _is_weight(value: object) -> bool:
    return isinstance(value, AbstractTensor) and value.abstract_state[1].is_weight


def _writes(values: Iterable[object]) -> int:
    return sum(x.abstract_state[1].writes for x in values if isinstance(x, AbstractTensor))


def _elements(values: Iterable[object]) -> int:
    with private.DisableTorchFunction():
        tensors = (x for x in values if isinstance(x, torch.Tensor) and not nn.parameter.is_lazy(x))
        return sum(math.prod(x.shape) for x in tensors)


def _reset_at(weight: torch.Tensor | None) -> Location | None:
    block: Block | None = None if weight is None else block_in(weight)
    return block.stamp.reset_at if block is not None and block.stamp is not None else None


def _is_matrix(weight: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.dim() > 1
