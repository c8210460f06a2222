"""Following the evaluated code, to see it use real arrays and random generators.

`table[ids]` on a real table offers an abstract index no hook, and neither does `rng.random(shape)`.
So each function that the evaluating thread meets is given rewritten code (see `rewriting.py`),
which calls the hooks here. When it is first entered, we follow what it can reach by name. A
function without source can't be rewritten, so the arrays and generators that it names are
exchanged for ones that have the hooks built in. All is put back when the last evaluation ends.
NumPy's types are never changed.
"""

from __future__ import annotations

import dis
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from numpy import ndarray

from shapespec.core.code import codes_in, names_in, original_code
from shapespec.core.dims import Dim
from shapespec.core.objects import (
    attributes_of,
    cells_of,
    closure_of,
    members_of,
    own_attributes,
    wrapped_by,
)
from shapespec.core.walking import breadth_first
from shapespec.report.locations import is_user_file
from shapespec.shapes.numpy.array import CALLS, NDARRAY, AbstractArray
from shapespec.shapes.numpy.rewriting import BUILTIN_METHODS, Rewriter
from shapespec.shapes.numpy.scope import StandIns, intercept, is_ours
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
_MAX_REACHED = 2000  # objects that are looked at for one function
_ARRAY_METHODS = ("astype", "copy", "dot", "repeat", "reshape", "searchsorted", "take")
_INDEXING = ("__getitem__", "__setitem__")
_BOUND = (BuiltinMethodType, MethodType, MethodWrapperType)
_UNBOUND = (MethodDescriptorType, WrapperDescriptorType, type(np.random.Generator.random))
_METHOD_TYPES = frozenset(map(id, _BOUND + _UNBOUND))  # by id: a metaclass may redefine `==`
_ALWAYS_PLAIN = (int, float, bool, str, tuple, list, dict, type(None), AbstractArray, Dim, np.ufunc)
_LEAVES = frozenset(map(id, _ALWAYS_PLAIN)) - {id(tuple), id(list), id(dict)}
_MAX_KNOWN = 4096

_known: dict[tuple[CodeType, str, str], CodeType | None] = {}
_lock = threading.RLock()
# Each function that was met, by id, with its own code and the code that it has now.
_functions: dict[int, tuple[weakref.ref[FunctionType], CodeType, CodeType]] = {}
_classes: dict[int, type] = {}
_holders: dict[int, object] = {}
_plain = set(map(id, _ALWAYS_PLAIN))  # classes whose instances need no further look
_exchanges: list[Callable[[], None]] = []  # each puts one value back
_surveyed: dict[tuple[int, frozenset[str], bool], object] = {}
_sourceless: dict[int, frozenset[str]] = {}  # by class: the names in its methods without source

# Read by the rewritten code.
entered: set[int] = set()
type_of = type
CONTAINERS = frozenset({list, dict, tuple, str, bytes, AbstractArray})
INDICES = frozenset({int, str})

# Where a value was found, as a function that reads it and one that writes it.
_Place = tuple[Callable[[], object], Callable[[Any], None]]


def follow(value: Any) -> Any:
    """Prepare for the code to use a value; return it, or what must be called in its place."""
    kind = type(value)
    if kind is MethodType:
        if id(value.__func__) in _functions and id(type(value.__self__)) in _plain:
            return value
    elif id(kind) in _plain:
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
            return lambda held: _subscript(held, index)
    elif _follow_class(kind):
        _follow_held(value)
        if id(kind) in _sourceless:
            _survey([(value, None)], _sourceless[id(kind)], exchange=True)
    return value


def container(value: Any) -> Any:
    """What the code is to subscript in the value's place."""
    kind = type(value)
    if kind is dict or kind is list:
        return value
    return _RealArray(value) if issubclass(kind, ndarray) else follow(value)


def enter(number: int) -> bool:
    """Hear that a rewritten function runs for the first time."""
    if TRACE.get() is not None:
        entered.add(number)
        frame = sys._getframe(1)
        names = _names(frame.f_code)
        variables = [(value, None) for value in frame.f_locals.values()]
        _survey([*variables, *_items(frame.f_globals, names)], names, exchange=False)
    return True


def restore() -> None:
    with _lock:
        while _functions:
            reference, own, given = _functions.popitem()[1]
            function = reference()
            if function is not None and function.__code__ is given and given is not own:
                function.__code__ = own
        _plain.intersection_update(map(id, _ALWAYS_PLAIN))
        _classes.clear()
        while _exchanges:
            _exchanges.pop()()
        for known in (_holders, _surveyed, _sourceless, entered):
            known.clear()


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
        hooked = _rewritten(own, own.co_filename, own.co_qualname, function) if followed else None
        if hooked is not None:
            function.__code__ = hooked
        reference = weakref.ref(function, lambda _: _functions.pop(key, None))
        _functions[key] = reference, own, hooked or own
    if not followed:  # such as a decorator's wrapper
        _follow_callables([*closure_of(function).values(), *vars(function).values()])
    elif hooked is None:
        _survey(_variables(function), _names(own), exchange=_needs_hooks(own))
    else:  # closures of one code differ, and only the first is seen to be entered
        _follow_callables(closure_of(function).values())


def _rewritten(code: CodeType, file: str, name: str, function: FunctionType) -> CodeType | None:
    """Code objects that differ only in their file and qualified name compare equal."""
    if original_code(code) is not code:
        return code
    try:
        return _known[code, file, name]
    except TypeError:  # generated code may hold a constant that can't be hashed
        return None
    except KeyError:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        found = _known[code, file, name] = _REWRITER.rewritten(code, function.__globals__)
        return found


def _names(code: CodeType) -> frozenset[str]:
    return names_in(original_code(code))


def _needs_hooks(code: CodeType) -> bool:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return not _NAMES.isdisjoint(names_in(code)) or any(
        step.opname.endswith(("_SUBSCR", "_SLICE")) or step.argrepr == "[]" for step in steps
    )


def _variables(function: FunctionType) -> list[tuple[object, _Place | None]]:
    cells = [(c.cell_contents, _attribute(c, "cell_contents")) for c in cells_of(function).values()]
    return [
        *cells,
        (function.__defaults__, _attribute(function, "__defaults__")),
        (function.__kwdefaults__, None),
        *_items(function.__globals__, _names(function.__code__)),
    ]


def _attribute(holder: object, name: str) -> _Place:
    write: Any = setattr if isinstance(holder, type) else object.__setattr__
    return functools.partial(getattr, holder, name, None), functools.partial(write, holder, name)


def _items(table: Any, keys: Iterable[Any]) -> Iterator[tuple[object, _Place]]:
    for key in keys:
        if key in table:
            yield table[key], (functools.partial(table.get, key), _setter(table, key))


def _setter(table: Any, key: object) -> Callable[[Any], None]:
    return functools.partial(operator.setitem, table, key)


def _survey(
    start: list[tuple[object, _Place | None]], names: frozenset[str], *, exchange: bool
) -> None:
    """Follow what code with these names can reach from some values. With `exchange`, the code
    has no hooks, so its real arrays and generators are exchanged for ones that do."""

    def further(found: tuple[Any, _Place | None]) -> Iterable[tuple[object, _Place | None]]:
        value, place = found
        new = _with_hooks(value) if exchange else value
        if new is value and place is not None and callable(value):
            new = follow(value)  # such as `take = TABLE.take`
        if new is not value and place is not None:
            _exchange(place, value, new)
        elif id(type(value)) not in _LEAVES and (id(value), names, exchange) not in _surveyed:
            _surveyed[id(value), names, exchange] = value
            follow(value)
            return _reached_from(value, names, exchange)
        return ()

    with _lock:
        for _ in breadth_first(start, further, limit=_MAX_REACHED):
            pass


def _reached_from(
    value: Any, names: frozenset[str], exchange: bool
) -> Iterator[tuple[object, _Place | None]]:
    kind = type(value)
    if issubclass(kind, (dict, list, tuple)):
        for key, item in members_of(value, _MAX_HELD).items():
            if id(type(item)) not in _LEAVES:
                is_plain = exchange and (kind is dict or kind is list)
                read = functools.partial(operator.getitem, value, key)
                yield item, (read, _setter(value, key)) if is_plain else None
    if issubclass(kind, ModuleType):
        members = own_attributes(value)
        if _is_followed(members.get("__name__"), members.get("__file__") or "<none>"):
            yield from _items(members, names)
    elif kind is MethodType:
        yield value.__self__, None
    elif not issubclass(kind, ndarray):
        is_class = issubclass(kind, type)
        members = {} if is_class else attributes_of(value)
        yield from ((members[name], _attribute(value, name)) for name in names & members.keys())
        yield from ((part, None) for part in wrapped_by(value))
        for base in (value if is_class else kind).__mro__:
            named = names & vars(base).keys()
            if named and _is_followed(base.__module__, _file_of(base)):
                yield from ((vars(base)[name], _attribute(base, name)) for name in named)


def _exchange(place: _Place, old: object, new: object) -> None:
    read, write = place

    def put_back() -> None:
        with suppress(LookupError):  # the code has taken it out
            if read() is new:
                write(old)

    with suppress(AttributeError, TypeError):  # it can't be written
        write(new)
        _exchanges.append(put_back)


def _with_hooks(value: Any) -> Any:
    """A view of a real array or generator that takes abstract arguments; or else the value."""
    kind: Any = type(value)
    if kind is ndarray or kind is np.memmap:
        return value.view(_hooked_class(kind))
    if kind is np.random.Generator or kind is np.random.RandomState:
        bits = value.bit_generator if kind is np.random.Generator else value._bit_generator
        return _hooked_class(kind)(bits)
    if kind is tuple and len(value) <= _MAX_HELD:
        items = tuple(map(_with_hooks, value))
        return value if all(map(operator.is_, items, value)) else items
    return value


@functools.cache
def _hooked_class(kind: type) -> Any:
    methods = next(methods for base, methods in _METHODS.items() if issubclass(kind, base))
    members = {name: getattr(call, "for_user", call) for name, call in methods.items()}
    if issubclass(kind, ndarray):  # a pickle holds a plain array
        members["__reduce_ex__"] = lambda self, protocol: self.view(kind).__reduce_ex__(protocol)
    return type(kind.__name__, (kind,), {**members, "__slots__": ()})


def _making_with_hooks(make: Call) -> Call:
    def call(*args: Any, **kwargs: Any) -> object:
        made = make(*args, **kwargs)
        caller = sys._getframe(2).f_code  # past the stand-in
        return _with_hooks(made) if original_code(caller) is caller else made

    return call


def _follow_class(kind: type) -> bool:
    """Follow the methods that may be called unseen. True if an instance may hold others."""
    with _lock:
        if id(kind) not in _classes:
            _classes[id(kind)] = kind
            for base in kind.__mro__:
                _follow_methods(base)
            callers = [base for base in kind.__mro__ if "__call__" in vars(base)]
            methods = [member for base in kind.__mro__ for member in vars(base).values()]
            if names := frozenset().union(*map(_unhooked_names, methods)):
                _sourceless[id(kind)] = names
                if type(build := vars(kind).get("__init__")) is FunctionType:
                    _survey(_variables(build), _names(build.__code__), exchange=True)
            elif all(_is_followed(base.__module__, _file_of(base)) for base in callers):
                _plain.add(id(kind))
        return id(kind) not in _plain


def _unhooked_names(member: Any) -> frozenset[str]:
    """The names in a method of the user's that needs hooks and could not be given any."""
    function: Any = member.fget if type(member) is property else member
    if id(function) not in _functions or original_code(code := function.__code__) is not code:
        return frozenset()
    followed = _is_followed(function.__globals__.get("__name__"), code.co_filename)
    return names_in(code) if followed and _needs_hooks(code) else frozenset()


def _follow_methods(kind: type) -> None:
    file = _file_of(kind)
    followed, own = _is_followed(kind.__module__, file), is_user_file(file) or file == "<none>"
    for name, member in list(vars(kind).items()):
        if type(member) is FunctionType and name in _INDEXING and issubclass(kind, ndarray):
            _follow_function(member, always=True)  # np.memmap's, which calls ndarray's
        elif followed and (own or _is_called_unseen(name, member)):
            is_class = issubclass(type(member), type)
            _follow_callables(() if is_class else wrapped_by(member) or [member])


def _is_called_unseen(name: str, member: object) -> bool:
    return name.startswith("__") or name in BUILTIN_METHODS or type(member) is property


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


def _subscript(held: object, index: object, /) -> object:
    return container(held)[index]


def _assign(held: object, index: object, value: object, /) -> None:
    container(held)[index] = value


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
                found = stand_ins.for_caller(_outside_frame(), trace)
            else:
                found = stand_ins
            return found if method is real else MethodType(found, owner)
    return method


def _outside_frame() -> Any:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__") in (__name__, breadth_first.__module__):
        frame = frame.f_back
    return frame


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
_REWRITER = Rewriter(sys.modules[__name__], _NAMES)
for _name in ("default_rng", "Generator", "RandomState"):
    intercept(np.random, _name, _making_with_hooks(vars(np.random)[_name]))
