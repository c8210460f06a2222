"""Watching one call of a module for anything that a replay would hide.

A profile function sees the Python that runs, and the dispatcher shows us each operator.
"""

from __future__ import annotations

import gc
import inspect
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from types import FrameType, MappingProxyType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from shapespec.report.locations import PACKAGE_ROOT
from shapespec.run.kernel.events import Allocation, Lookup
from shapespec.run.kernel.patches import wrapped_in
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.layouts import is_integral
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator, describe
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import (
    ensure_block,
    is_dense,
    tensors_in,
    values_of,
)
from shapespec.run.torch.private import Overload
from shapespec.run.torch.replay.guards import Scopes
from shapespec.run.torch.values.drawing import draw


def refuse_replay() -> None:
    """The calls of modules that are running must not be replayed."""


_READING = values_of.__code__, draw.__code__, refuse_replay.__code__
# Whatever else we have patched, we patched for its effects.
_HARMLESS_PATCHES = {
    "Module._call_impl",
    "Module.__init__",
    "set_autocast_enabled",
    "clear_autocast_cache",
    "is_available",
}
_PURE_PACKAGES = {"builtins", "math", "torch", "_operator", "_functools", "_abc", "_warnings"}
_IMPURE_BUILTINS = {"print", "input", "exec", "eval", "globals", "id"}
_CONTAINERS = tuple, list, dict, set, frozenset, deque, OrderedDict, MappingProxyType
_PURE_OWNERS = torch.Tensor, str, int, float, *_CONTAINERS


class Watcher:
    def __init__(self, inputs: Iterable[torch.Tensor], state: Iterable[torch.Tensor]) -> None:
        self.is_spoilt = False
        self.scopes: Scopes = {}
        self.allocations: set[Allocation] = set()
        self.inputs = WeakSet(map(ensure_block, inputs))
        # Values, or ranges of integers, that follow from the inputs' and so change with them.
        self.derived = WeakSet(block for block in self.inputs if block.known)
        self.ranges: WeakKeyDictionary[Block, range] = WeakKeyDictionary()  # that inputs must be in
        # The operators that each exact tensor of the module's state has met.
        self.uses: WeakKeyDictionary[Block, list[tuple[Overload, Args, Kwargs] | None]]
        self.uses = WeakKeyDictionary({b: [] for b in map(ensure_block, state) if b.known})
        self._lookups: list[Lookup] = []
        self._depth = 0

    def run(self, call: Callable[[], object]) -> object:
        events = current.run.session.events
        events.on(Allocation, allocate := self.allocations.add)
        events.on(Lookup, look_up := self._lookups.append)
        thread.watcher, collects = self._operator, gc.isenabled()
        gc.disable()  # or a finalizer would pass for the call's own code
        sys.setprofile(self._python)
        try:
            return call()
        finally:
            self._stop()
            if collects:
                gc.enable()
            events.off(allocate)
            events.off(look_up)
            self.is_spoilt |= bool(self._lookups)

    def _stop(self) -> None:
        thread.watcher = None
        if sys.getprofile() == self._python:
            sys.setprofile(None)

    def _spoil(self) -> None:
        self.is_spoilt = True
        self._stop()

    def _python(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._depth or frame.f_globals is vars(inspect):  # it only looks at signatures
            return
        code = frame.f_code
        if frame.f_globals is vars(weakref) and code.co_name == "remove":  # a dead entry goes
            return
        is_ours = code.co_filename.startswith(PACKAGE_ROOT)
        if event == "call" and not is_ours:
            home = str(frame.f_globals.get("__name__"))
            if home.startswith("torch.nn.") or not home.startswith("torch."):
                self.scopes[code] = frame.f_globals
        elif event == "call":
            patched = wrapped_in(frame)
            if code in _READING or (patched and not _is_harmless(patched)):
                self._spoil()
        elif event == "c_call" and not _is_pure(callee, frame, is_ours):
            self._spoil()

    def _operator(self, op: Overload, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        self._depth += 1
        try:
            if self._lookups:  # of a function that has no operator
                self._spoil()
            result, operator = run(), describe(op)
            if not operator.is_composite:  # whose parts have come by
                with private.DisableTorchFunction():
                    if not self._is_repeatable(operator, args, kwargs, result):
                        self._spoil()
            return result
        except BaseException:
            self._spoil()
            raise
        finally:
            self._depth -= 1

    def _is_repeatable(
        self, operator: Operator, args: Args, kwargs: Kwargs, result: object
    ) -> bool:
        tensors, made = list(tensors_in([args, kwargs])), list(tensors_in(result))
        lookups, self._lookups[:] = self._lookups.copy(), []
        if not (made and operator.is_aten and all(map(is_dense, tensors + made))):
            return False
        if operator.shape_needs_values and not _is_indexed_by_integers(operator, tensors):
            return False
        blocks = list(map(ensure_block, tensors))
        if operator.written and blocks[0] in self.inputs:
            return False
        for block in blocks:
            if block in self.uses:
                is_alone = len(blocks) == 1 and bool(operator.written)
                self.uses[block].append((operator.op, args[1:], kwargs) if is_alone else None)
        changing = [block for block in blocks if block in self.derived]
        if not changing or operator.is_view or operator.ignores_values:
            return True
        pairs = ((tensor, ensure_block(tensor)) for tensor in made)
        self.derived.update(b for x, b in pairs if b.known or is_integral(x.dtype))
        if operator.rules.lookups is None:
            return True
        if len(lookups) != 1 or any(block not in self.inputs for block in changing):
            return False
        for tensor, block in zip(tensors, blocks, strict=True):
            if block in changing and is_integral(tensor.dtype):
                old, new = self.ranges.get(block, lookups[0].allowed), lookups[0].allowed
                self.ranges[block] = range(max(old.start, new.start), min(old.stop, new.stop))
        return True


def _is_indexed_by_integers(operator: Operator, tensors: list[torch.Tensor]) -> bool:
    masks = (x.dtype in (torch.bool, torch.uint8) for x in tensors[1:])
    return operator.base is private.aten.index and not any(masks)


def _is_harmless(patched: object) -> bool:
    return getattr(patched, "__qualname__", "").removeprefix("_VariableFunctionsClass.") in (
        _HARMLESS_PATCHES
    )


def _is_pure(callee: Any, caller: FrameType, is_ours: bool) -> bool:
    """Whether a built-in function changes nothing, or only what a guard looks at."""
    owner = getattr(callee, "__self__", None)
    home = owner.__name__ if type(owner) is ModuleType else getattr(callee, "__module__", None)
    package = str(home or type(owner).__module__).partition(".")[0]
    if is_ours or str(caller.f_globals.get("__name__")).startswith("torch."):
        return package != "time"
    if home is None and package != "torch":
        return issubclass(type(owner), _PURE_OWNERS) or callee.__name__.startswith("__")
    return package in _PURE_PACKAGES and callee.__name__ not in _IMPURE_BUILTINS
