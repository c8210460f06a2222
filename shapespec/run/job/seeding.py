"""Telling the analyses when the user's code seeds or shuffles with Python's or NumPy's generators.

NumPy's classes can't be patched, so the user's code gets instances of subclasses.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shapespec.report.locations import is_user_file, user_location
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.learning import Seeded, Shuffle
from shapespec.run.kernel.reading import is_reading
from shapespec.run.kernel.session import Session, current_session

_RandomState = np.random.RandomState
_COMPARED = 16  # the first items of an order


def install(session: Session) -> None:
    def seed(state_of: Callable[[], object], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        original(*args, **kwargs)
        if _is_from_user(2):
            _tell_of_seed(args[0] if args else kwargs.get("seed"), state_of)

    def default_rng(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        made, given = original(*args, **kwargs), args[0] if args else kwargs.get("seed")
        if made is given or not _is_from_user(2):
            return made
        _tell_of_seed(given, lambda: made.bit_generator.state)
        return _Generator(made.bit_generator)

    def shuffle(position: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _is_from_user(2) and (result is not None or args[position:]):
            _tell_of_order(args[position] if result is None else result)
        return result

    patches = session.patches
    patches.wrap(random, "seed", partial(seed, random.getstate))
    patches.wrap(np.random, "seed", partial(seed, partial(_legacy_state, np.random)))
    patches.wrap(np.random, "default_rng", default_rng)
    patches.set(np.random, "RandomState", _NamedRandomState)
    patches.wrap(random.Random, "shuffle", partial(shuffle, 1))
    for module, name in ((random, "shuffle"), (np.random, "shuffle"), (np.random, "permutation")):
        patches.wrap(module, name, partial(shuffle, 0))


class _Shuffling:
    def shuffle(self, x: Any, *args: Any, **kwargs: Any) -> None:
        super().shuffle(x, *args, **kwargs)  # type: ignore[misc]
        if _is_from_user(1):
            _tell_of_order(x)


class _Generator(_Shuffling, np.random.Generator):
    """Its `permutation` calls `shuffle`."""


class _WatchedState(_Shuffling, _RandomState):
    pass


class _StandsForRandomState(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _NamedRandomState:
            return super().__call__(*args, **kwargs)
        if current_session() is None or not _is_from_user(1):
            return _RandomState(*args, **kwargs)
        made = _WatchedState(*args, **kwargs)
        _tell_of_seed(args[0] if args else kwargs.get("seed"), partial(_legacy_state, made))
        return made

    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return (_RandomState if cls is _NamedRandomState else cls) in other.__mro__


class _NamedRandomState(_RandomState, metaclass=_StandsForRandomState):
    """What `np.random.RandomState` names during a run."""


def _is_from_user(depth: int) -> bool:
    return is_user_file(sys._getframe(depth + 1).f_code.co_filename)


def _tell_of_seed(seed: object, state_of: Callable[[], object]) -> None:
    session = current_session()
    if session and type(seed) is int and session.budget.has_optimizer and not is_reading():
        before = state_of()
        session.events.emit(Seeded(seed, lambda: state_of() != before))


def _tell_of_order(items: Any) -> None:
    session = current_session()
    if session is None or not session.events.wants(Shuffle):
        return
    outcome: object
    if isinstance(items, np.ndarray) and items.ndim:
        outcome = hash(items[:_COMPARED].tobytes())
    elif isinstance(items, list):
        outcome = tuple(x if type(x) in (int, str) else token_of(x) for x in items[:_COMPARED])
    else:
        return
    session.events.emit(Shuffle(user_location(), outcome, len(items)))


def _legacy_state(generator: Any) -> object:
    _, keys, *rest = generator.get_state()
    return bytes(keys), rest
