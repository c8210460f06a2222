"""Which module, and which of the user's lines, an operation belongs to.

Going forward, that is the innermost module being called and the innermost frame of the user's.
Autograd numbers its nodes as they are made, so the backward pass finds the same site by number.
"""

from __future__ import annotations

import sys
import weakref
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shapespec.run.kernel.events import Allocation, Site, StepEnd, Work
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.module_calls import ModuleCalls, user_line
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import AbstractTensor, tensors_in

_MAX_NODES = 1 << 17
_MAX_MODULES = 1 << 18
_MAX_DEPTH = 100
_OWN_FRAMES = 3  # at least, between an allocation and the job

_site = lru_cache(maxsize=1 << 16)(Site)


def install_sites(session: Session) -> None:
    if session.events.wants(Allocation) or session.events.wants(Work):
        sites = current.run.extension(Sites)
        current.run.extension(ModuleCalls).name_of = sites.name_of
        session.patches.callback(register_module_module_registration_hook(sites.adopt).remove)
        session.events.on(StepEnd, sites.name_state)
        current.run.site = sites.here


class Sites:
    def __init__(self) -> None:
        # By id, since a module's class may define equality.
        self._names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._parents: dict[int, weakref.ref[nn.Module]] = {}
        self._roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._owners: dict[int, str] = {}  # of weights
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self._numbers: list[int] = [-1]
        # Of the nodes with those numbers: the module, the file, the line, and if it is compiled.
        self._sites: list[tuple[str, str | None, int | None, bool]] = [("", None, None, False)]
        self._run = current.run

    def here(self) -> Site:
        running, is_cheap = thread.module, self._run.is_cheap
        module = running.name if running else ""
        is_backward = thread.backward_device is not None
        if is_backward and (thread.call is None or not module):
            number = private.running_node_number()
            if number is not None and number <= self._numbers[-1]:
                module, file, line, is_compiled = self._sites[bisect_left(self._numbers, number)]
                return _site(module, file, line, True, is_compiled and is_cheap)
        file, line = user_line(sys._getframe(_OWN_FRAMES), running)
        is_compiled = thread.compiled_calls > 0
        if (number := private.next_node_number() - 1) > self._numbers[-1]:
            self._numbers.append(number)
            self._sites.append((module, file, line, is_compiled))
            if len(self._sites) > _MAX_NODES:
                del self._numbers[: _MAX_NODES // 2], self._sites[: _MAX_NODES // 2]
        return _site(module, file, line, is_backward, is_compiled and is_cheap)

    def module(self) -> str:
        if thread.backward_device is not None:
            return self.here().module
        return running.name if (running := thread.module) else ""

    def name_of(self, module: nn.Module, outer: str) -> str:
        known = self._names.get(id(module))
        return known[1] if known and known[0]() is module else self._name(module, outer)

    def adopt(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if len(self._parents) > _MAX_MODULES:
            self._parents.clear()
        self._parents[id(child)] = weakref.ref(parent)

    def name_state(self, event: StepEnd) -> None:
        """An optimizer's state belongs to the module of its weight."""
        optimizer = event.optimizer
        if isinstance(optimizer, torch.optim.Optimizer) and optimizer not in self._stepped:
            self._stepped.add(optimizer)
            for weight, state in optimizer.state.items():
                _assign(tensors_in(state), self._owners.get(id(weight), ""))

    def _name(self, module: nn.Module, outer: str) -> str:
        """Name all of the largest model that holds a module, which may never be called whole."""
        if len(self._names) > _MAX_MODULES:
            self._names.clear()
        root = module
        for _ in range(_MAX_DEPTH):
            parent = self._parents.get(id(root), lambda: None)()
            if parent is None or not any(child is root for child in parent.children()):
                break
            root = parent
        named = self._names.get(id(root))
        pending = [(root, named[1] if named and named[0]() is root else self._title(root, outer))]
        seen: set[int] = set()
        while pending:
            each, name = pending.pop()
            if id(each) not in seen and private.is_initialised(each):
                seen.add(id(each))
                self._names[id(each)] = weakref.ref(each), name
                weights, buffers = private.own_tensors(each)
                self._owners.update(dict.fromkeys(map(id, weights.values()), name))
                _assign(tensors_in([*weights.values(), *buffers.values()]), name)
                children = [(child, f"{name}.{key}") for key, child in each.named_children()]
                pending += [(children[0][0], name)] if _is_wrapper(each) else children[::-1]
        return self._names.get(id(module), (None, outer))[1]

    def _title(self, root: nn.Module, outer: str) -> str:
        inner = root
        while _is_wrapper(inner):
            inner = next(inner.children())
        plain = title = f"{outer}.{type(inner).__name__}".lstrip(".")
        count = 1
        if private.is_initialised(inner) and next(inner.parameters(), None) is not None:
            while self._roots.setdefault(title, inner) is not inner:
                title = f"{plain}#{(count := count + 1)}"
        return title


def _is_wrapper(module: nn.Module) -> bool:
    """Such as DDP, or what `torch.compile` returns. It goes by the name of what it wraps."""
    names = [name for name, _ in module.named_children()] if private.is_initialised(module) else []
    return len(names) == 1 and (names[0] == "module" or names[0].startswith("_"))


def _assign(tensors: Iterable[torch.Tensor], module: str) -> None:
    with private.DisableTorchFunction():
        for tensor in tensors:
            if not isinstance(tensor, AbstractTensor):
                _assign(private.inner_tensors(tensor), module)
            elif (allocation := tensor.abstract_state[1].allocation) is not None:
                allocation.site = allocation.site._replace(module=module)
