"""Telling the analyses when the user's code seeds one of Python's or NumPy's generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shapespec.report.locations import is_user_file
from shapespec.run.learning import Seeded
from shapespec.run.loaders.readers import is_reading
from shapespec.run.session import Session


def install(session: Session) -> None:
    def seed(state_of: Callable[[Any], object], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        given = args[0] if args else kwargs.get("seed")
        is_users = is_user_file(sys._getframe(2).f_code.co_filename) and not is_reading()
        if type(given) is int and is_users and session.budget.has_optimizer:
            before = state_of(made)
            session.events.emit(Seeded(given, lambda: state_of(made) != before))
        return made

    session.patches.wrap(random, "seed", partial(seed, lambda _: random.getstate()))
    session.patches.wrap(np.random, "seed", partial(seed, lambda _: _numpy_state()))
    session.patches.wrap(np.random, "default_rng", partial(seed, lambda g: g.bit_generator.state))


def _numpy_state() -> object:
    _, keys, *rest = np.random.get_state()
    return bytes(keys), rest  # type: ignore[arg-type]
