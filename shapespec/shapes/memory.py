"""Answering a repeated `eval_shape` call from memory.

A call is known by a description of all that it can read: its arguments, and the code, variables
and attributes that these reach. A changed global therefore makes it a new call. Whatever can't be
described, such as an iterator or a NumPy array, means that the call is not remembered.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from shapespec.core.code import names_in
from shapespec.core.dims import Dim
from shapespec.core.objects import attributes_of, closure_of, is_instance_of, wrapped_by
from shapespec.core.struct import ShapeDtypeStruct, jax_attributes
from shapespec.core.trees import leaves_with_paths, map_leaves
from shapespec.report.locations import is_user_file
from shapespec.shapes.backends import BACKENDS, load_backend
from shapespec.shapes.evaluation import Evaluation, current_evaluation
from shapespec.shapes.rules import has_rules

MAX_CALLS = 128
_MAX_OBJECTS, _MAX_DEPTH = 5000, 60
_ATOMS = frozenset({int, bool, float, complex, str, bytes, range, type(None), type(...)})
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built in

_calls: OrderedDict[Hashable, Evaluation] = OrderedDict()


def remembered(call: object, backend: str, evaluate: Callable[[], Evaluation]) -> Evaluation:
    """`call` holds the function and its arguments. Only a call that changes nothing is kept."""
    key = _key(call, backend)
    known = None if key is None else _calls.get(key)
    if known is None:
        known = evaluate()
        if key is None or not _is_plain(known.result) or _key(call, backend) != key:
            return known
        known = _calls[key] = Evaluation(known.result, known.sampled, known.warnings)
        if len(_calls) > MAX_CALLS:
            _calls.popitem(last=False)
    if type(known.result) is ShapeDtypeStruct:
        return known
    return replace(known, result=map_leaves(lambda leaf: leaf, known.result))


def _is_plain(result: object) -> bool:
    leaves = leaves_with_paths(result)
    return all(type(leaf) in _ATOMS or type(leaf) in (ShapeDtypeStruct, Dim) for _, leaf in leaves)


def _key(call: object, backend: str) -> Hashable | None:
    if backend == "numpy" or has_rules() or current_evaluation() is not None:
        return None
    settings = load_backend(backend).settings()
    if settings is None:
        return None
    try:
        # JAX's users know that a traced function may not run again. torch's expect it to run.
        key = backend, settings, _Description(takes_user_code=backend == "jax").of(call, 0)
        hash(key)
    except (_Indescribable, TypeError):  # generated code may hold a constant without a hash
        return None
    return key


class _Indescribable(Exception):
    """An object may have state that we can't see, or there are too many."""


class _Description:
    """It holds no object of the user's but code, so it keeps no model alive."""

    def __init__(self, *, takes_user_code: bool) -> None:
        self._takes_user_code = takes_user_code
        self._seen: dict[int, tuple[int, object]] = {}

    def of(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if kind in _ATOMS:
            return kind, value
        if kind is ShapeDtypeStruct:
            sizes = [n if type(n) is int else self.of(n, depth) for n in value.shape]
            return tuple(sizes), value.dtype, value.weak_type, value.sharding
        if kind is Dim:
            return repr(value.__reduce__()[1])  # with its bounds
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if len(self._seen) > _MAX_OBJECTS or depth > _MAX_DEPTH:
            raise _Indescribable
        self._seen[id(value)] = len(self._seen), value
        if kind is tuple or kind is list or kind is set or kind is frozenset:
            return kind, self._each(value, depth)
        if kind is dict or kind is OrderedDict:
            return kind, self._table(value, depth)
        if kind is FunctionType:
            return self._function(value, depth)
        return self._object(value, depth)

    def _each(self, values: Any, depth: int) -> Hashable:
        if len(values) > _MAX_OBJECTS:
            raise _Indescribable
        return tuple([self.of(value, depth + 1) for value in values])

    def _table(self, table: Any, depth: int) -> Hashable:
        return (self._each(table, depth), self._each(table.values(), depth)) if table else ()

    def _function(self, function: FunctionType, depth: int) -> Hashable:
        code = function.__code__
        parts = [function.__defaults__, function.__kwdefaults__, *vars(function).values()]
        if function.__closure__:
            parts += closure_of(function).values()
        named = {}
        if self._is_users(code.co_filename):
            names, tables = names_in(code), [function.__globals__]
            imported = [sys.modules[name] for name in names if sys.modules.get(name)]
            tables += map(vars, filter(_may_change, imported))
            for number, table in enumerate(tables):  # grows, for `package.module.name`
                for name in names & table.keys():
                    if not isinstance(value := table[name], ModuleType):
                        named[number, name] = self.of(value, depth + 1)
                        continue
                    named[number, name] = value.__name__
                    if _may_change(value) and not any(vars(value) is known for known in tables):
                        tables.append(vars(value))
        return code, id(function.__globals__), self._each(parts, depth), tuple(named.items())

    def _object(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if isinstance(value, type):
            own = [base for base in value.__mro__ if self._is_users(_file_of(base))]
            members = [{k: v for k, v in vars(base).items() if _may_matter(k)} for base in own]
            forward = getattr(value, "forward", None)  # a test may have patched it
            return weakref.ref(value), self._each([*members, forward], depth)
        if isinstance(value, ModuleType):
            if self._is_users(getattr(value, "__file__", None) or "<none>"):
                raise _Indescribable  # any of its names may be read
            return value
        if isinstance(value, (np.dtype, np.number, np.bool_, Enum)) or kind.__name__ == "dtype":
            return kind, value
        if is_instance_of(value, "torch", "Tensor") and not self._takes_user_code:
            if kind.__name__ not in ("Tensor", "Parameter") or value.is_nested or not value.ndim:
                raise _Indescribable
            return kind, value.shape, value.dtype, value.device, value.layout, value.requires_grad
        if is_instance_of(value, "jax", "ShapeDtypeStruct"):
            return value.shape, value.dtype, *jax_attributes(value).values()
        if kind.__name__ == "ArrayImpl":  # JAX's arrays never change
            return _Identity(value)
        if parts := wrapped_by(value):
            return kind, tuple(getattr(value, "keywords", ())), self._each(parts, depth)
        if isinstance(value, tuple):
            return self.of(kind, depth + 1), self._each(value, depth)
        state = attributes_of(value)
        if _is_compiled(kind) or not (state or hasattr(value, "__dict__")):
            owner = getattr(value, "__self__", None)
            if not callable(value):
                raise _Indescribable
            wrapped = self.of(state.get("__wrapped__"), depth + 1)
            return (
                value if isinstance(value, np.ufunc) else _Identity(value),
                wrapped,
                self.of(owner, depth + 1),
            )
        return self.of(kind, depth + 1), self._table(state, depth)

    def _is_users(self, file: str) -> bool:
        is_users = is_user_file(file)
        if is_users and not self._takes_user_code:
            raise _Indescribable
        return is_users


class _Identity:
    """Equal while the very same object lives."""

    def __init__(self, value: object) -> None:
        try:
            self._reference, self._hash = weakref.ref(value), id(value)
        except TypeError:
            raise _Indescribable from None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        value = self._reference()
        return type(other) is _Identity and value is not None and value is other._reference()


def _may_change(module: ModuleType) -> bool:
    return getattr(module, "__name__", "").partition(".")[0] not in BACKENDS


def _may_matter(name: str) -> bool:
    """Whether a member of a class is one that its author wrote."""
    return name not in _BOOKKEEPING and not name.startswith(("__dataclass_", "__annotat", "_abc_"))


_BOOKKEEPING = ("__dict__", "__weakref__", "__orig_bases__", "__slotnames__", "__signature__")


def _file_of(kind: type) -> str:
    """A class whose module has no file was typed in, unless it is built in."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file or ("<none>" if kind.__module__ in sys.stdlib_module_names else "<stdin>")


@lru_cache(maxsize=256)
def _is_compiled(kind: type) -> bool:
    return not all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
