"""Shape rules that users register for functions that we can't look into."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from shapespec.backends.evaluation import current_evaluation
from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct, spec_of
from shapespec.core.trees import is_array, leaves_with_paths, map_leaves

Rule = Callable[..., Any]
Maker = Callable[[ShapeDtypeStruct], Any]

# By identity, since a callable need not be hashable. Holding the target keeps its id its own.
_by_identity: dict[int, tuple[Any, Rule]] = {}
_by_name: dict[str, Rule] = {}
_recognisers: list[Callable[[Any], Maker | None]] = []


def register_rule(target: Any, rule: Rule | None = None) -> Any:
    """Say what `target` returns: `rule` gets its arguments with arrays as specs, and gives specs.

    `target` is a function or a dotted name. For a function, the result is a stand-in that uses
    the rule on abstract arguments and the function on real ones. Without `rule`, this decorates
    the rule.
    """
    if isinstance(target, str):
        if "." not in target or not all(part.isidentifier() for part in target.split(".")):
            raise SpecValueError(f'expected a dotted name such as "pkg.function", got {target!r}')
    elif not callable(target):
        raise SpecTypeError(f"a rule is for a function or its dotted name, got {target!r}")
    if rule is None:

        def decorate(rule: Rule) -> Rule:
            register_rule(target, rule)
            return rule

        return decorate
    if not callable(rule):
        raise SpecTypeError(f"a rule is a function from specs to specs, got {rule!r}")
    if isinstance(target, str):
        _by_name[target] = rule
        return rule
    target = getattr(target, "__shapespec_target__", target)
    _by_identity[id(target)] = target, rule
    return stand_in(target, rule)


def find_rule(target: Any) -> Rule | None:
    """The rule registered for a function, under the function itself or any dotted name of it."""
    if isinstance(target, str):
        if target in _by_name:
            return _by_name[target]
        target = _loaded(target)
    if target is None or not (_by_identity or _by_name):
        return None
    target = getattr(target, "__shapespec_target__", target)
    if id(target) in _by_identity:
        return _by_identity[id(target)][1]
    for name, rule in list(_by_name.items()):
        named = _loaded(name)
        if getattr(named, "__shapespec_target__", named) is target:
            return rule
    return None


def apply_rule(rule: Rule, args: Any, kwargs: Any, make: Maker) -> Any:
    """Call a rule on the specs of the arguments, and make each spec that it returns abstract."""
    result = rule(*spec_of(tuple(args)), **spec_of(dict(kwargs)))
    return map_leaves(lambda leaf: make(spec_of(leaf)) if is_array(leaf) else leaf, result)


def recognise_abstract(recogniser: Callable[[Any], Maker | None]) -> None:
    """For a backend: `recogniser(leaf)` gives a maker of like arrays if the leaf is abstract."""
    if recogniser not in _recognisers:
        _recognisers.append(recogniser)


def stand_in(target: Any, rule: Rule) -> Callable[..., Any]:
    @functools.wraps(target, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        make = _maker_for((args, kwargs))
        if make is None:
            return target(*args, **kwargs)
        return apply_rule(find_rule(target) or rule, args, kwargs, make)

    vars(call)["__shapespec_target__"] = target
    return call


def _maker_for(arguments: Any) -> Maker | None:
    evaluation = current_evaluation()
    if evaluation is None and not _recognisers:
        return None
    leaves = [leaf for _, leaf in leaves_with_paths(arguments)]
    for leaf in leaves:
        for recogniser in _recognisers:
            make = recogniser(leaf)
            if make is not None:
                return make
    jax = sys.modules.get("jax")
    if evaluation is not None and jax and any(isinstance(x, jax.core.Tracer) for x in leaves):
        return evaluation.make_abstract or _jax_zeros
    return None


def _jax_zeros(spec: ShapeDtypeStruct) -> Any:
    return sys.modules["jax"].numpy.zeros(spec.to_jax().shape, spec.dtype)


def _loaded(name: str) -> Any:
    """What a dotted name stands for, without importing anything."""
    first, *rest = name.split(".")
    found: Any = sys.modules.get("numpy" if first == "np" else first)
    for part in rest:
        found = getattr(found, "__dict__", {}).get(part)
    return found
