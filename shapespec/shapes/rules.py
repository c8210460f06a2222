"""Shape rules that users register for functions that we can't look into."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct, spec_of
from shapespec.core.trees import is_array, leaves_with_paths, map_leaves
from shapespec.shapes.evaluation import current_evaluation
from shapespec.shapes.namespaces import Place, is_method, substituted

Rule = Callable[..., Any]
Maker = Callable[[ShapeDtypeStruct], Any]

# By identity, since a callable need not be hashable. Holding the target keeps its id its own.
REGISTERED: dict[int, tuple[Any, Rule]] = {}
_by_name: dict[str, Rule] = {}
_recognisers: list[Callable[[list[Any]], Maker | None]] = []
_in_a_rule = ContextVar("shapespec_in_a_rule", default=False)


def register_rule(target: object, rule: Rule | None = None) -> Any:
    """Say what `target` returns: `rule` gets its arguments with arrays as specs, and gives specs.

    `target` is a function or a dotted name. Inside `eval_shape` the rule runs in its place. For a
    function that the code reaches in another way than by a name, such as through a list, use the
    stand-in that this returns. Without `rule`, this decorates the rule.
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
        _resolve_names()
        return rule
    target = getattr(target, "__shapespec_target__", target)
    for name in [name for name in _by_name if _loaded(name) is target]:
        del _by_name[name]  # the later rule wins
    REGISTERED[id(target)] = target, rule
    return stand_in(target, rule)


def has_rule(name: str) -> bool:
    """Under this very name; nothing is looked up in a module."""
    return name in _by_name


def has_rules() -> bool:
    return bool(REGISTERED or _by_name)


def find_rule(target: object) -> Rule | None:
    """The rule registered for a function, under the function itself or any dotted name of it."""
    if isinstance(target, str):
        if target in _by_name:
            return _by_name[target]
        target = _loaded(target)
    _resolve_names()
    entry = REGISTERED.get(id(getattr(target, "__shapespec_target__", target)))
    return None if entry is None else entry[1]


def apply_rule(
    rule: Rule, args: Sequence[object], kwargs: Mapping[str, object], make: Maker
) -> Any:
    """Call a rule on the specs of the arguments, and make each spec that it returns abstract."""
    token = _in_a_rule.set(True)
    try:
        result = rule(*spec_of(tuple(args)), **spec_of(dict(kwargs)))
    finally:
        _in_a_rule.reset(token)
    return map_leaves(lambda leaf: make(spec_of(leaf)) if is_array(leaf) else leaf, result)


def recognise_abstract(recogniser: Callable[[list[Any]], Maker | None]) -> None:
    """For a backend: `recogniser(leaves)` gives a maker of results if a leaf is abstract."""
    if recogniser not in _recognisers:
        _recognisers.append(recogniser)


def stand_in(target: Any, rule: Rule) -> Callable[..., Any]:
    @functools.wraps(target, updated=())
    def call(*args: Any, **kwargs: object) -> Any:
        make = maker_for((args, kwargs))
        if make is None:
            return target(*args, **kwargs)
        return apply_rule(find_rule(target) or rule, args, kwargs, make)

    vars(call)["__shapespec_target__"] = target
    return call


@contextmanager
def rules_in_force(fn: Callable[..., object]) -> Iterator[Any]:
    """Put stand-ins where `fn` would find functions that have a rule; yield what to call."""
    _resolve_names()
    if not REGISTERED:
        yield fn
        return
    names = [*_by_name, *(_dotted_name(target) for target, _ in REGISTERED.values())]
    homes = [(_loaded(owner), last) for owner, _, last in (name.rpartition(".") for name in names)]
    places: list[Place] = []
    for home, last in homes:
        if isinstance(home, ModuleType):
            places.append((vars(home), last))
        elif isinstance(home, type) and is_method(vars(home).get(last)):
            places.append((home, last))
    with substituted(fn, _replacement, places):
        yield _replacement("", fn) or fn


def _replacement(name: str, value: object) -> Any:
    """NumPy's functions and ufuncs find their rules through the abstract array."""
    if id(value) not in REGISTERED:
        return _rewrapped(value)
    if isinstance(value, (type, np.ufunc)):
        return None
    is_numpys = _dotted_name(value).startswith("numpy.") and hasattr(value, "_implementation")
    return None if is_numpys else stand_in(*REGISTERED[id(value)])


def _rewrapped(value: Any) -> Any:
    """The like of a partial or a method, around the stand-in of its function, if that has one."""
    kind = type(value)
    if kind is functools.partial and (inner := _replacement("", value.func)):
        return functools.partial(inner, *value.args, **value.keywords)
    if kind in (MethodType, staticmethod) and (inner := _replacement("", value.__func__)):
        return MethodType(inner, value.__self__) if kind is MethodType else staticmethod(inner)
    return None


def _dotted_name(target: object) -> str:
    module = getattr(target, "__module__", "")
    if type(target) is FunctionType and _loaded(f"{module}.{target.__qualname__}") is not None:
        return f"{module}.{target.__qualname__}"
    return f"{module}.{getattr(target, '__name__', '')}"


def _resolve_names() -> None:
    """A name may be registered before its module is imported."""
    for name, rule in list(_by_name.items()):
        found = _loaded(name)
        target = getattr(found, "__shapespec_target__", found)
        if callable(target):
            REGISTERED[id(target)] = target, rule


def maker_for(arguments: object) -> Maker | None:
    evaluation = current_evaluation()
    if _in_a_rule.get():
        return None
    if evaluation is not None and evaluation.make_abstract is not None:
        return evaluation.make_abstract
    leaves = [leaf for _, leaf in leaves_with_paths(arguments)] if _recognisers else []
    makers = (recognise(leaves) for recognise in _recognisers)
    return next(filter(None, makers), None)


def _loaded(name: str) -> object:
    """What a dotted name stands for, without importing anything."""
    first, *rest = name.split(".")
    found: Any = sys.modules.get("numpy" if first == "np" else first)
    for part in rest:
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if type(found) is staticmethod else found
