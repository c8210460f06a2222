"""Telling the analyses of losses in JAX, with the function that their scores come straight from."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import jax

from shapespec.run.kernel.learning import Form, Loss, Scores
from shapespec.run.kernel.session import Session

_MAKERS = {
    "softmax": Scores(Form.PROBABILITIES, "softmax"),
    "log_softmax": Scores(Form.LOG_PROBABILITIES, "log_softmax"),
    "sigmoid": Scores(Form.PROBABILITIES, "sigmoid"),
}


class Losses:
    """One run's, as `session.extension(Losses)`. An integration names its library's losses."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._made: dict[Scores, WeakValueDictionary[int, Any]] = {}

    def watch_functions_of(self, module: ModuleType) -> None:
        """`jax.nn`, or a module that has taken over its functions."""
        for name, scores in _MAKERS.items():
            if hasattr(module, name):
                self._session.patches.wrap(module, name, partial(self._make, scores))
                getattr(module, name).__module__ = module.__name__  # so that it can be pickled

    def watch_loss(self, module: object, name: str, wants: Form, *, has_classes: bool) -> None:
        def around(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            given = args[0] if args else kwargs.get("logits", kwargs.get("log_predictions"))
            scores = self._scores_of(given)
            if scores is not None and isinstance(given, jax.core.Tracer):
                is_usual = has_classes and "axis" not in kwargs and len(args) < 3
                class_axis = given.ndim - 1 if is_usual else None
                self._session.events.emit(Loss(name, wants, given.shape, scores, class_axis))
            return original(*args, **kwargs)

        if hasattr(module, name):
            self._session.patches.wrap(module, name, around)

    def _scores_of(self, array: object) -> Scores | None:
        return next((made for made, arrays in self._made.items() if id(array) in arrays), None)

    def _make(
        self, scores: Scores, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, jax.core.Tracer):
            axis = args[1] if args[1:] else kwargs.get("axis", -1)
            if scores.made_by != "sigmoid" and isinstance(axis, int) and result.ndim:
                scores = scores._replace(axis=axis % result.ndim)
            earlier = self._scores_of(args[0]) if args else None
            is_twice = earlier == Scores(Form.PROBABILITIES, "softmax", scores.axis)
            if scores.made_by == "log_softmax" and is_twice:  # in a loss that is written by hand
                self._session.events.emit(Loss("log_softmax", Form.RAW, result.shape, earlier))
            self._made.setdefault(scores, WeakValueDictionary())[id(result)] = result
        return result
