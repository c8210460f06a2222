"""`@checked`: enforce the specs in a function's or a class's annotations."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from shapespec.contracts.calls import Guard, guarded
from shapespec.contracts.containers import Fields
from shapespec.contracts.hints import enforced_node
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import ANYTHING, LATER, Node, array_nodes, finish
from shapespec.contracts.scopes import Scope, enclosing_names
from shapespec.contracts.signature import SizeArgument, as_size
from shapespec.core.errors import SpecTypeError, SpecValueError

T = TypeVar("T")

SWITCH = "SHAPESPEC_CHECKS"
# Attributes of what is decorated, for `shapespec check`.
GIVEN, SKIP = "__shapespec_given__", "__shapespec_skip__"
_GUARD = "__shapespec_guard__"
_OFF, _ON = ("0", "off", "false", "no"), ("", "1", "on", "true", "yes")


@overload
def checked(
    target: T,
    /,
    *,
    enabled: bool = True,
    given: Mapping[str, Any] | None = None,
    skip: str | None = None,
) -> T: ...
@overload
def checked(
    *, enabled: bool = True, given: Mapping[str, Any] | None = None, skip: str | None = None
) -> Callable[[T], T]: ...
def checked(
    target: object = None,
    /,
    *,
    enabled: bool = True,
    given: Mapping[str, Any] | None = None,
    skip: str | None = None,
) -> Any:
    """Check the arguments, result and yields of each call against the annotated specs.

    On a class it checks the annotated methods, and the fields of a dataclass or named tuple
    when one is built. With `enabled=False`, or `SHAPESPEC_CHECKS=0` in the environment, the
    target comes back as it is.

    `given` and `skip` speak to `shapespec check`: the values of dims, plain arguments and
    `self`, or functions that build them; and a reason not to evaluate the target.
    """
    if given is not None and not isinstance(given, Mapping):
        raise SpecTypeError(f"given maps names to values, got {type(given).__name__}")
    if not isinstance(skip, str | bool | None):
        raise SpecTypeError(f"skip is a reason, got {type(skip).__name__}")
    active = enabled and switched_on()
    names = enclosing_names(sys._getframe(1)) if active else {}

    def decorate(target: object) -> Any:
        if isinstance(target, (staticmethod, classmethod)):
            return type(target)(decorate(target.__func__))
        if isinstance(target, functools.cached_property):
            return type(target)(decorate(target.func))
        if isinstance(target, property):
            getter, setter = (fn and decorate(fn) for fn in (target.fget, target.fset))
            return type(target)(getter, setter, target.fdel, target.__doc__)
        if not callable(target):
            raise SpecTypeError(
                f"@checked goes on a function or class, got {type(target).__name__}"
            )
        for attribute, value in ((GIVEN, given), (SKIP, skip)):
            if value:
                with contextlib.suppress(AttributeError):
                    setattr(target, attribute, value)
        if not active:
            guard = _guard_of(target)
            return guard.fn if guard and guard.is_from_hook and not (given or skip) else target
        return _checked_class(target, names) if isinstance(target, type) else _wrap(target, names)

    return decorate if target is None else decorate(target)


def checked_on_import(target: Any) -> Any:
    """The import hook's decorator. The methods of a class each get one of their own."""
    names = enclosing_names(sys._getframe(1))
    if inspect.isfunction(target):
        wrapper = _wrap(target, names)
        if wrapper is not target:
            getattr(wrapper, _GUARD).is_from_hook = True
        return wrapper
    if isinstance(target, type) and (
        "__dataclass_fields__" in vars(target) or "_fields" in vars(target)
    ):
        _check_on_construction(target, _FieldCheck(target, names))
    return target


def _guard_of(fn: object) -> Guard | None:
    """Only if this is our wrapper itself, as `functools.wraps` copies attributes."""
    guard: Guard | None = getattr(fn, _GUARD, None)
    return guard if guard is not None and guard.fn is getattr(fn, "__wrapped__", None) else None


def switched_on() -> bool:
    setting = os.environ.get(SWITCH, "").strip().lower()
    if setting not in _OFF + _ON:
        raise SpecValueError(f"{SWITCH} must be 0 or 1, got {setting!r}")
    return setting in _ON


def _wrap(fn: Callable[..., object], names: Mapping[str, Any], owner: type | None = None) -> Any:
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__") and hasattr(fn, "forward"):
        raise SpecTypeError(f"put @checked on the class {type(fn).__name__} or on its forward()")
    if _guard_of(fn) is not None or getattr(fn, "__no_type_check__", False):
        return fn
    try:
        guard = Guard(fn, names, owner)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise SpecTypeError(f"@checked can't read the signature of {fn!r}") from None
    if guard.contract.is_empty and not guard.contract.missing:
        return fn
    wrapper = guarded(guard)
    setattr(wrapper, _GUARD, guard)
    return wrapper


def _checked_class(cls: type, names: Mapping[str, Any]) -> object:
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return cls  # a TypedDict builds plain dicts, so there is nothing to wrap
    has_fields = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    for name, member in list(vars(cls).items()):
        if not (has_fields and name.startswith("__") and name not in ("__call__", "__getitem__")):
            wrapped = _checked_member(member, names, cls)
            if wrapped is not member:
                setattr(cls, name, wrapped)
    _check_on_construction(cls, _FieldCheck(cls, names))
    return cls


def _checked_member(member: object, names: Mapping[str, Any], cls: type) -> Any:
    if isinstance(member, (staticmethod, classmethod)) and inspect.isfunction(member.__func__):
        wrapped = _wrap(member.__func__, names, cls)
        return member if wrapped is member.__func__ else type(member)(wrapped)
    if isinstance(member, property) and member.fget is not None:
        getter = _wrap(member.fget, names, cls)
        return member if getter is member.fget else member.getter(getter)
    if inspect.isfunction(member) and member.__annotations__:
        return _wrap(member, names, cls)
    return member


class _FieldCheck:
    """Reads a class's fields on first use, when `@dataclass` has surely been applied."""

    def __init__(self, cls: type, names: Mapping[str, Any]) -> None:
        self._cls, self._names = cls, names
        self._node: Node | None = None
        self._sizes: list[SizeArgument] = []  # the fields that give an axis its size

    def read(self, cls: type) -> Node:
        module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
        node = enforced_node(cls, Scope(module, self._names, []), built=cls)
        if isinstance(node, Fields) and dataclasses.is_dataclass(cls):
            for field in dataclasses.fields(cls):
                if field.metadata.get("converter"):  # which runs only after `__init__`
                    node.fields.pop(field.name, None)
        return node

    def __call__(self, instance: object) -> None:
        if self._node is None:
            # `slots=True` replaces the class, so go by the instance's.
            name = self._cls.__name__
            node = self.read(next(c for c in type(instance).__mro__ if c.__name__ == name))
            self._node = node if array_nodes(node) else ANYTHING
            names = (name for array in array_nodes(node) for name in array.pattern.names)
            self._sizes = [
                SizeArgument(n, "", tuple(n[1:-1].split("."))) for n in names if n[0] == "{"
            ]
        given = {
            s.name: size for s in self._sizes if (size := as_size(s.read(instance))) is not None
        }
        sizes = dict(given)
        try:
            if self._node.fits(instance, sizes) and (LATER not in sizes or finish(sizes)):
                return
        except Exception:  # the thorough check says what is wrong
            pass
        if getattr(instance, "__no_type_check__", False):
            return
        name, matcher = type(instance).__name__, Matcher()
        for field, size in given.items():
            matcher.bind(field, size, f"the field {field[1:-1]}")
        walk = functools.partial(self._node.walk, instance, name)
        matcher.run(walk, f"the fields of {name} don't fit its contract")


def _check_on_construction(cls: Any, check_fields: _FieldCheck) -> None:
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        build = cls.__new__

        @functools.wraps(build)
        def new(*args: Any, **kwargs: object) -> Any:
            instance = build(*args, **kwargs)
            check_fields(instance)
            return instance

        cls.__new__ = staticmethod(new)
    elif "__dataclass_fields__" in vars(cls):
        _check_after(cls, "__init__", check_fields)
    elif inspect.get_annotations(cls) and "__init__" not in vars(cls):
        _check_after(cls, "__post_init__", check_fields)  # `@dataclass` may come above us


def _check_after(cls: type, name: str, check_fields: _FieldCheck) -> None:
    def nothing(self: Any, *args: object) -> None:
        pass

    original = getattr(cls, name, nothing)

    @functools.wraps(original)
    def method(self: Any, /, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        check_fields(self)

    setattr(cls, name, method)
