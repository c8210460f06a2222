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
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shapespec import integrations
from shapespec.report.locations import is_user_file
from shapespec.run.loaders.readers import is_instance_of

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 5000, 10, 64
_MAX_JOB_DEPTH = 5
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


def save_state(loader: object, undo: ExitStack[Any]) -> list[str]:
    """Have `undo` restore all that a pass changes. Returns the iterators that can't be rewound."""
    one_shot: list[str] = []
    pending, seen = deque([(loader, "the loader", 0, True)]), {id(loader)}
    while pending and len(seen) < _MAX_OBJECTS:
        value, name, depth, rewind = pending.popleft()
        if restore := _random_state(value) or _position(value):
            undo.callback(restore)
            continue
        if _is_iterator(value) and not _is_own_iterator(value):
            if not hasattr(value, "fileno") and not integrations.first_answer(
                "is_rebuilt_each_pass", name
            ):
                one_shot.append(name)
            continue
        # What an indexed dataset keeps, such as a cache, has no bearing on the order.
        rewind = rewind and not _is_indexed_dataset(value)
        if rewind and (restore := _contents(value)):
            undo.callback(restore)
            integrations.first_answer("before_trial_pass", value)
        for key, child, is_state in _children(value) if depth < _MAX_DEPTH else ():
            if id(child) not in seen and not isinstance(child, _ATOMS):
                seen.add(id(child))
                pending.append((child, f"`{key}`", depth + 1, rewind and is_state))
    return one_shot


def remember_job(job: object) -> Callable[[], None] | None:
    """What puts the objects that a function holds back, or None if it holds a one-shot iterator."""
    restores: list[Callable[[], object]] = []
    pending, seen = deque([(job, 0)]), {id(job)}
    while pending and len(seen) < _MAX_OBJECTS:
        value, depth = pending.popleft()
        if isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
            restores += _bindings(value)
        elif _is_iterator(value) and not (_is_own_iterator(value) or hasattr(value, "fileno")):
            return None
        elif type(value).__module__.startswith("torch.optim"):
            restores.append(functools.partial(vars(value).update, dict(vars(value))))
            continue
        elif restore := _random_state(value) or _contents(value):
            restores.append(restore)
        elif not isinstance(value, tuple | functools.partial | MethodType):
            continue
        for _, child, _ in _children(value) if depth < _MAX_JOB_DEPTH else ():
            if id(child) not in seen and not isinstance(child, _ATOMS):
                seen.add(id(child))
                pending.append((child, depth + 1))

    def put_back() -> None:
        for restore in restores:
            restore()

    return put_back


def _bindings(function: FunctionType) -> Iterator[Callable[[], object]]:
    """Of the counters and flags that it may set with `nonlocal` or `global`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, value, _ in _variables_of(function):
        if isinstance(value, int | float | str | None):
            if name in cells:
                yield functools.partial(setattr, cells[name], "cell_contents", value)
            else:
                yield functools.partial(function.__globals__.__setitem__, name, value)


def generators_of(dataset: Any) -> Iterator[tuple[str, Callable[[], int]]]:
    """The global generators and those within a dataset's reach, each with a hash of its state."""
    yield "Python's generator", lambda: _hash_of(random.getstate())
    yield "NumPy's global generator", lambda: _hash_of(np.random.get_state())
    yield (
        "torch's generator",
        functools.partial(_hash_of_state, sys.modules["torch"].default_generator),
    )
    pending, seen = deque([(dataset, "the dataset", 0)]), {id(dataset)}
    while pending and len(seen) < _MAX_OBJECTS // 10:
        value, name, depth = pending.popleft()
        if _random_state(value):
            yield name, functools.partial(_hash_of_state, value)
            continue
        for key, child, _ in _children(value) if depth < _MAX_DEPTH else ():
            if id(child) not in seen and not isinstance(child, _ATOMS):
                seen.add(id(child))
                pending.append((child, f"`{key}`", depth + 1))


def _hash_of_state(generator: Any) -> int:
    if isinstance(generator, np.random.Generator):
        return _hash_of(generator.bit_generator.state)
    state = generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    return _hash_of(state.numpy() if hasattr(state, "numpy") else state)


def _hash_of(state: object) -> int:
    return zlib.crc32(pickle.dumps(state))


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


def _is_array(value: object) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def _is_iterator(value: object) -> bool:
    """A dataset may have a `__next__`, but it starts afresh in `__iter__`."""
    is_dataset = is_instance_of(value, "torch.utils.data", "IterableDataset")
    return isinstance(value, Iterator) and not is_dataset


def _is_own_iterator(value: object) -> bool:
    """A class of the user's with `__next__` keeps its position in its attributes."""
    return hasattr(value, "__dict__") and any(_user_functions(type(value)))


def _is_indexed_dataset(value: object) -> bool:
    if isinstance(value, (list, dict, deque)) or _is_array(value):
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
        if value.flags.writeable and value.flags.owndata and value.size <= 2**25:
            return functools.partial(np.copyto, value, value.copy())
    elif hasattr(value, "__dict__") and _is_stateful(type(value)):
        return functools.partial(_refill, vars(value), vars(value).update, dict(vars(value)))
    return None


def _refill(container: Any, fill: Callable[[Any], None], contents: Any) -> None:
    container.clear()
    fill(contents)


def _is_stateful(cls: type) -> bool:
    return cls.__module__.startswith(_STATEFUL_PACKAGES) or any(_user_functions(cls))


def _user_functions(cls: type) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        for member in vars(base).values():
            if isinstance(member, FunctionType) and is_user_file(member.__code__.co_filename):
                yield member


def _children(value: object) -> Iterator[tuple[str, Any, bool]]:
    """Each object within reach: its name, itself, and whether it is part of the value's state."""
    if isinstance(value, (list, tuple, dict)):
        if len(value) <= _MAX_ITEMS:
            items = value.values() if isinstance(value, dict) else value
            yield from (("an item", item, True) for item in items if not _is_array(item))
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
        yield from (("an argument", part, False) for part in parts)
    elif isinstance(value, MethodType):
        yield "self", value.__self__, True
    elif isinstance(value, FunctionType):
        yield from _variables_of(value)
    elif not _is_array(value) and isinstance(getattr(value, "__dict__", None), dict):
        # A `DataLoader`'s own iterator is never touched.
        yield from ((k, v, True) for k, v in list(vars(value).items()) if k != "_iterator")
        yield from (("a method", method, False) for method in _user_functions(type(value)))


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any, bool]]:
    if not is_user_file(function.__code__.co_filename):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents, False
        except ValueError:  # not assigned yet
            continue
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names = (name for name in code.co_names if name in function.__globals__)
        yield from ((name, function.__globals__[name], False) for name in names)
