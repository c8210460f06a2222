"""Following the evaluated code, to see it use real arrays and random generators.

`table[ids]` on a real table offers an abstract index no hook, and neither does `rng.random(shape)`.
So each function that the evaluating thread meets is given rewritten code (see `rewriting.py`),
which shows us its values, among them the functions and classes that it is about to call. The
functions get their own code back when the last evaluation ends. NumPy's types are never changed.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from numpy import ndarray

from shapespec.core.dims import Dim
from shapespec.core.objects import closure_of, members_of, own_attributes, wrapped_by
from shapespec.report.locations import is_user_file
from shapespec.shapes.numpy import bytecode
from shapespec.shapes.numpy.array import CALLS, NDARRAY, AbstractArray
from shapespec.shapes.numpy.rewriting import Rewriter
from shapespec.shapes.numpy.scope import StandIns, is_ours
from shapespec.shapes.numpy.table import FAMILIES, Call
from shapespec.shapes.numpy.trace import TRACE, Trace

_NOT_FOLLOWED = sys.stdlib_module_names | {"numpy", "jax", "jaxlib", "torch", "shapespec"}
# These call the user's functions, or work on the user's arrays.
_FOLLOWED_PARTS = (
    "torch.utils.data.",
    "shapespec.tokens.",
    "shapespec.core.frameworks",
    "shapespec.static.calling",
)
_MAX_HELD = 64  # items that are looked at in a list or dict of callbacks
_ARRAY_METHODS = ("astype", "copy", "dot", "repeat", "reshape", "searchsorted", "take")
_INDEXING = ("__getitem__", "__setitem__")
_BOUND = (BuiltinMethodType, MethodType, MethodWrapperType)
_UNBOUND = (MethodDescriptorType, WrapperDescriptorType, type(np.random.Generator.random))
_METHOD_TYPES = frozenset(map(id, _BOUND + _UNBOUND))  # by id: a metaclass may redefine `==`
_ALWAYS_PLAIN = (int, float, bool, str, tuple, list, dict, type(None), AbstractArray, Dim, np.ufunc)

_lock = threading.RLock()
# Each function that was met, by id, with its own code and the code that it has now.
_functions: dict[int, tuple[weakref.ref[FunctionType], CodeType, CodeType]] = {}
_classes: dict[int, type] = {}
_holders: dict[int, object] = {}
_plain = set(map(id, _ALWAYS_PLAIN))  # classes whose instances need no further look


def follow(value: Any) -> Any:
    """Prepare for the code to use a value; return it, or what must be called in its place."""
    kind = type(value)
    if id(kind) in _plain:
        return value
    if kind is FunctionType:
        if id(value) not in _functions and TRACE.get() is not None:
            _follow_function(value)
        return value
    trace = TRACE.get()
    if trace is None:  # a generator that was started in the call has outlived it
        return value
    if id(kind) in _METHOD_TYPES:
        if kind is MethodType:
            if type(value.__self__) is AbstractArray:
                return value
            follow(value.__func__)
            follow(value.__self__)
        return _method_stand_in(value, trace) if getattr(value, "__name__", "") in _NAMES else value
    if issubclass(kind, type):
        _follow_class(value)
    elif kind is operator.itemgetter:
        (index, *others) = value.__reduce__()[1]
        if not others and is_ours(index):
            return lambda container: _subscript(container, index)
    elif _follow_class(kind):
        _follow_held(value)
    return value


def restore() -> None:
    with _lock:
        while _functions:
            reference, own, given = _functions.popitem()[1]
            function = reference()
            if function is not None and function.__code__ is given and given is not own:
                function.__code__ = own
        _plain.intersection_update(map(id, _ALWAYS_PLAIN))
        _classes.clear()
        _holders.clear()


def _is_followed(module: object, file: str) -> bool:
    name = str(module)
    if name.partition(".")[0] not in _NOT_FOLLOWED or name.startswith(_FOLLOWED_PARTS):
        return True
    return is_user_file(file)  # a script may share its name with one of Python's modules


def _follow_function(function: FunctionType, always: bool = False) -> None:
    key, own = id(function), function.__code__
    followed = always or _is_followed(function.__globals__.get("__name__"), own.co_filename)
    with _lock:
        if key in _functions:
            return
        given = own
        if followed and bytecode.SUPPORTED:
            with suppress(TypeError):  # generated code may hold a constant that can't be hashed
                given = function.__code__ = _rewritten(own, own.co_filename, own.co_qualname)
        _functions[key] = weakref.ref(function, lambda _: _functions.pop(key, None)), own, given
    if not followed:  # such as a decorator's wrapper
        _follow_callables([*closure_of(function).values(), *vars(function).values()])


@functools.lru_cache(maxsize=4096)
def _rewritten(code: CodeType, *names: str) -> CodeType:
    """Code objects that differ only in `names` compare equal."""
    return _REWRITER.rewritten(code)


def _follow_class(kind: type) -> bool:
    """Follow the methods that may be called unseen. True if an instance may hold others."""
    with _lock:
        if id(kind) not in _classes:
            _classes[id(kind)] = kind
            for base in kind.__mro__:
                _follow_methods(base)
            callers = [base for base in kind.__mro__ if "__call__" in vars(base)]
            if all(_is_followed(base.__module__, _file_of(base)) for base in callers):
                _plain.add(id(kind))
        return id(kind) not in _plain


def _follow_methods(kind: type) -> None:
    file = _file_of(kind)
    followed, own = _is_followed(kind.__module__, file), is_user_file(file) or file == "<none>"
    for name, member in list(vars(kind).items()):
        if type(member) is FunctionType and name in _INDEXING and issubclass(kind, ndarray):
            _follow_function(member, always=True)  # np.memmap's, which calls ndarray's
        elif followed and (own or name.startswith("__") or type(member) is property):
            is_class = issubclass(type(member), type)
            _follow_callables(() if is_class else wrapped_by(member) or [member])


def _file_of(kind: type) -> str:
    module = sys.modules.get(str(kind.__module__))
    return getattr(module, "__dict__", {}).get("__file__") or "<none>"


def _follow_held(holder: object) -> None:
    """What a callable that we can't follow may call, as a partial or `nn.Sequential` does."""
    if id(holder) in _holders:
        return
    _holders[id(holder)] = holder
    _follow_callables(wrapped_by(holder))
    for member in list(own_attributes(holder).values()):
        many = issubclass(type(member), (dict, list, tuple)) and len(member) <= _MAX_HELD
        _follow_callables(members_of(member, _MAX_HELD).values() if many else [member])


def _follow_callables(values: Iterable[object]) -> None:
    for value in filter(callable, list(values)):
        follow(value)


def _getitem(array: ndarray, index: object) -> object:
    ours = type(index) is not int and TRACE.get() is not None and is_ours(index)
    return (CALLS[_GETITEM] if ours else _GETITEM)(array, index)


def _setitem(array: ndarray, index: object, value: object) -> None:
    ours = TRACE.get() is not None and array.dtype.kind != "O" and is_ours((index, value))
    (CALLS[_SETITEM] if ours else _SETITEM)(array, index, value)


class _RealArray:
    """Takes a real array's place for the time of one subscript."""

    __slots__ = ("array",)

    def __init__(self, array: ndarray) -> None:
        self.array = array

    def __getitem__(self, index: object) -> object:
        own: Call = type(self.array).__getitem__
        return (_getitem if own is _GETITEM else own)(self.array, index)

    def __setitem__(self, index: object, value: object) -> None:
        own: Call = type(self.array).__setitem__
        (_setitem if own is _SETITEM else own)(self.array, index, value)


class _OnValue:
    def __getitem__(self, value: object) -> object:
        kind = type(value)  # this runs several times a line, so the usual case makes no call
        return value if kind is AbstractArray or id(kind) in _plain else follow(value)


class _OnContainer:
    def __getitem__(self, container: Any) -> Any:
        return _RealArray(container) if issubclass(type(container), ndarray) else container


def _subscript(container: object, index: object, /) -> object:
    return _OnContainer()[follow(container)][index]


def _assign(container: object, index: object, value: object, /) -> None:
    _OnContainer()[follow(container)][index] = value


def _method_stand_in(method: Any, trace: Trace) -> object:
    """For a method of a real array or generator, bound or not; other methods stay as they are."""
    name, owner = method.__name__, getattr(method, "__self__", None)
    if method is operator.getitem or method is operator.setitem:
        return _subscript if method is operator.getitem else _assign
    for kind, methods in _METHODS.items():
        real, stand_ins = vars(kind).get(name), methods.get(name)
        if real is None or stand_ins is None:
            continue
        if method is real or (issubclass(type(owner), kind) and method == real.__get__(owner)):
            if isinstance(stand_ins, StandIns):
                found = stand_ins.for_caller(sys._getframe(3), trace)  # past `_OnValue`
            else:
                found = stand_ins
            return found if method is real else MethodType(found, owner)
    return method


def _stand_ins(kind: type, names: Iterable[str]) -> dict[str, StandIns | Call]:
    members = vars(kind)
    ruled = {n: members[n] if members[n] in FAMILIES else getattr(np, n) for n in names}
    return {n: StandIns(members[n], CALLS[func]) for n, func in ruled.items()}


_GETITEM, _SETITEM = NDARRAY["__getitem__"], NDARRAY["__setitem__"]
_METHODS: dict[type, dict[str, StandIns | Call]] = {
    kind: _stand_ins(kind, [n for n, m in vars(kind).items() if callable(m) and m in FAMILIES])
    for kind in (np.random.Generator, np.random.RandomState)
}
_METHODS[ndarray] = _stand_ins(ndarray, _ARRAY_METHODS)
_METHODS[ndarray] |= {"__getitem__": _getitem, "__setitem__": _setitem}
_NAMES = {"getitem", "setitem"}.union(*_METHODS.values())
_REWRITER = Rewriter(TRACE.get, _OnValue(), _OnContainer())
