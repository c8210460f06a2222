"""Putting a loader, and every source of randomness that it draws on, back as they were."""

from __future__ import annotations

import functools
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from shapespec import integrations
from shapespec.core.code import names_in
from shapespec.core.objects import (
    attributes_of,
    cells_of,
    closure_of,
    has_array_class,
    is_instance_of,
    slots_of,
    wrapped_by,
)
from shapespec.core.walking import breadth_first
from shapespec.run.job.user_code import is_user_function

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 5000, 10, 64
_MAX_JOB_DEPTH = 5
_MAX_ORDER = 2**25
_ATOMS = (int, float, str, bytes, type(None), type, ModuleType)
# The classes of these packages hold a loader's position. Others may hold anything at all.
_STATEFUL_PACKAGES = ("torch.utils.data", *integrations.catalog.HOLD_LOADER_POSITIONS)


def seed_globals(undo: ExitStack[Any]) -> None:
    """Make Python's, NumPy's and torch's global random state the same in every trace."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)


class _Step(NamedTuple):
    value: Any
    name: str = ""
    depth: int = 0
    is_state: bool = True  # whether it is a part of the first object's position


def _visit(start: _Step, look: Callable[[_Step], bool], limit: int = _MAX_OBJECTS) -> None:
    """Show `look` the objects within reach. It answers whether to go on into each."""

    def further(step: _Step) -> Iterator[_Step]:
        if look(step) and step.depth < _MAX_DEPTH:
            has_state = step.is_state and not _is_indexed_dataset(step.value)
            for key, child, is_state in _children(step.value):
                if not isinstance(child, _ATOMS):
                    yield _Step(child, f"`{key}`", step.depth + 1, has_state and is_state)

    list(islice(breadth_first([start], further, key=lambda step: id(step.value)), limit))


def reachable(dataset: object) -> list[tuple[str, Any]]:
    """The objects that a dataset and its methods refer to, each with a name."""
    found: list[tuple[str, Any]] = []

    def look(step: _Step) -> bool:
        found.append((step.name, step.value))
        return True

    _visit(_Step(dataset, "the dataset"), look, _MAX_OBJECTS // 10)
    return found


def save_state(loader: object, undo: ExitStack[Any]) -> list[str]:
    """Have `undo` restore all that a pass changes. Returns the iterators that can't be rewound."""
    one_shot: list[str] = []

    def look(step: _Step) -> bool:
        value, name, _, is_state = step
        if restore := _random_state(value) or _position(value):
            undo.callback(restore)
            return False
        if _is_iterator(value) and not _is_own_iterator(value):
            is_file = hasattr(value, "fileno")
            if not is_file and not integrations.first_answer("is_rebuilt_each_pass", name):
                one_shot.append(name)
            return False
        # What an indexed dataset keeps, such as a cache, has no bearing on the order.
        if is_state and not _is_indexed_dataset(value):
            for restore in filter(None, [_contents(value), *_counters(value)]):
                undo.callback(restore)
            if _is_stateful(type(value)):
                integrations.first_answer("before_trial_pass", value, undo)
        return True

    _visit(_Step(loader, "the loader"), look)
    return one_shot


def remember_job(job: object) -> Callable[[], None] | None:
    """What puts the objects that a function holds back, or None if it holds a one-shot iterator."""
    restores: list[Callable[[], object]] = []
    one_shot: list[object] = []

    def look(step: _Step) -> bool:
        if is_user_function(value := step.value):
            restores.extend(_bindings(value))
        elif _is_iterator(value) and not (_is_own_iterator(value) or hasattr(value, "fileno")):
            one_shot.append(value)
        elif type(value).__module__.startswith("torch.optim"):
            restores.append(functools.partial(vars(value).update, dict(vars(value))))
            return False
        elif restore := _random_state(value) or _contents(value):
            restores.append(restore)
        elif not isinstance(value, tuple | functools.partial | MethodType):
            return False
        return step.depth < _MAX_JOB_DEPTH and not one_shot

    def put_back() -> None:
        for restore in restores:
            restore()

    _visit(_Step(job), look)
    return None if one_shot else put_back


def _bindings(function: FunctionType) -> Iterator[Callable[[], object]]:
    """Of the counters and flags that it may set with `nonlocal` or `global`."""
    cells = cells_of(function)
    for name, value in _variables_of(function).items():
        if isinstance(value, int | float | str | None):
            if name in cells:
                yield functools.partial(setattr, cells[name], "cell_contents", value)
            else:
                yield functools.partial(function.__globals__.__setitem__, name, value)


def _counters(value: Any) -> Iterator[Callable[[], object]]:
    """What restores the numbers that an object keeps outside its `__dict__`."""
    if is_instance_of(value, "ctypes", "_SimpleCData"):  # inside a `multiprocessing.Value`
        yield functools.partial(setattr, value, "value", value.value)
    elif is_instance_of(value, "torch", "Tensor"):
        is_plain = type(value) is sys.modules["torch"].Tensor and not value.is_meta
        # As for NumPy, this is an order or a count. A tensor with more axes is data.
        is_order = is_plain and value.ndim <= 1 and str(value.dtype).startswith("torch.int")
        if is_order and value.numel() <= _MAX_ORDER:
            yield functools.partial(_copy_back, value, value.clone())
    elif any(_user_functions(type(value))):
        for name, held in attributes_of(value).items():
            if name in slots_of(value):
                yield functools.partial(object.__setattr__, value, name, held)
        if is_user_function(start := getattr(type(value), "__iter__", None)):
            yield from _bindings(start)
            for base in type(value).__mro__:
                for name in names_in(start.__code__) & vars(base).keys():
                    if isinstance(held := vars(base)[name], int | float):
                        yield functools.partial(setattr, base, name, held)


def _copy_back(tensor: Any, saved: Any) -> None:
    if tensor.shape == saved.shape and not tensor.equal(saved):  # it may be mapped read-only
        tensor.copy_(saved)


def generators_of(dataset: Any) -> list[tuple[str, Callable[[], int]]]:
    """The global generators and those within a dataset's reach, each with a hash of its state."""
    found: list[tuple[str, Any]] = [("Python's generator", random)]
    found += [("NumPy's global generator", np.random)]
    found += [("torch's generator", sys.modules["torch"].default_generator)]
    found += [(name, each) for name, each in reachable(dataset) if _random_state(each)]
    return [(name, functools.partial(_hash_of_state, generator)) for name, generator in found]


def _hash_of_state(generator: Any) -> int:
    if isinstance(generator, np.random.Generator):
        state: Any = generator.bit_generator.state
    else:
        state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    return zlib.crc32(pickle.dumps(state.numpy() if hasattr(state, "numpy") else state))


def _random_state(value: Any) -> Callable[[], object] | None:
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.RandomState) or is_instance_of(value, "torch", "Generator"):
        return functools.partial(value.set_state, value.get_state())
    return None


def _position(value: object) -> Callable[[], object] | None:
    """For iterators that can be checkpointed."""
    if _is_iterator(value):
        for getter, setter in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
            if hasattr(value, getter) and hasattr(value, setter):
                return functools.partial(getattr(value, setter), getattr(value, getter)())
    return None


def _is_iterator(value: object) -> bool:
    """A dataset may have a `__next__`, but it starts afresh in `__iter__`."""
    is_dataset = is_instance_of(value, "torch.utils.data", "IterableDataset")
    return isinstance(value, Iterator) and not is_dataset


def _is_own_iterator(value: object) -> bool:
    """A class of the user's with `__next__` keeps its position in its attributes."""
    return hasattr(value, "__dict__") and any(_user_functions(type(value)))


def _is_indexed_dataset(value: object) -> bool:
    if isinstance(value, (list, dict, deque)) or has_array_class(value):
        return False
    if is_instance_of(value, "torch.utils.data", "IterableDataset"):
        return False
    is_torch = is_instance_of(value, "torch.utils.data", "Dataset")
    return is_torch or (hasattr(type(value), "__getitem__") and not hasattr(value, "__iter__"))


def _contents(value: Any) -> Callable[[], object] | None:
    if type(value) in (list, deque):
        return functools.partial(_refill, value, value.extend, list(value))
    if isinstance(value, (dict, set)):
        return functools.partial(_refill, value, value.update, value.copy())
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        # An order that is shuffled in place. A view, perhaps of a mapped file, is data.
        if value.flags.writeable and value.flags.owndata and value.size <= _MAX_ORDER:
            return functools.partial(np.copyto, value, value.copy())
    elif hasattr(value, "__dict__") and _is_stateful(type(value)):
        return functools.partial(_refill, vars(value), vars(value).update, dict(vars(value)))
    return None


def _refill(container: Any, fill: Callable[[Any], None], contents: Any) -> None:
    container.clear()
    fill(contents)


def _is_stateful(cls: type) -> bool:
    """Its bases count too, so a dataset or a sampler of any library is."""
    known = any(str(base.__module__).startswith(_STATEFUL_PACKAGES) for base in cls.__mro__)
    return known or any(_user_functions(cls))


def _user_functions(cls: type) -> Iterator[FunctionType]:
    return filter(is_user_function, (each for base in cls.__mro__ for each in vars(base).values()))


def _children(value: object) -> Iterator[tuple[str, Any, bool]]:
    """Each object within reach: its name, itself, and whether it is part of the value's state."""
    if isinstance(value, (list, tuple, dict)):
        if len(value) <= _MAX_ITEMS:
            items = value.values() if isinstance(value, dict) else value
            yield from (("an item", item, True) for item in items if not has_array_class(item))
    elif isinstance(value, functools.partial):
        yield from (("an argument", part, False) for part in wrapped_by(value))
    elif isinstance(value, MethodType):
        yield "self", value.__self__, True
    elif is_user_function(value):
        yield from ((name, each, False) for name, each in _variables_of(value).items())
    elif isinstance(value, FunctionType):
        return
    elif not has_array_class(value) and (
        isinstance(getattr(value, "__dict__", None), dict) or any(_user_functions(type(value)))
    ):
        # A `DataLoader`'s own iterator is never touched.
        yield from ((k, v, True) for k, v in attributes_of(value).items() if k != "_iterator")
        yield from (("a method", method, False) for method in _user_functions(type(value)))


def _variables_of(function: FunctionType) -> dict[str, Any]:
    named = sorted(names_in(function.__code__) & function.__globals__.keys())
    return {name: function.__globals__[name] for name in named} | closure_of(function)
