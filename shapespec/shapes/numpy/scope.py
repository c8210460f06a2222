"""Intercepting the calls that `__array_function__` misses, such as `np.zeros((B, T))`.

While any eval_shape runs, NumPy's modules get a class whose attributes check who reads them.
Other threads, NumPy itself and compiled code get the real function.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, MethodType, ModuleType
from typing import Any

import numpy as np

from shapespec.core.dims import Dim
from shapespec.report.locations import is_user_file
from shapespec.run.kernel.patches import Patches
from shapespec.shapes.numpy import call_sites, crossing
from shapespec.shapes.numpy.array import CALLS, AbstractArray, is_abstract
from shapespec.shapes.numpy.families.conversion import cast
from shapespec.shapes.numpy.operands import has_unknown, map_arrays, parts_of
from shapespec.shapes.numpy.table import FAMILIES, Call
from shapespec.shapes.numpy.trace import TRACE, Trace, current_trace

_GET_REAL_NUMPY = (
    "numpy.",
    "jax.",
    "torch._",
    "shapespec.shapes.",
    "shapespec.run.",
    "shapespec.core.",
)

_lock = threading.RLock()
_running: list[Patches] = []  # one entry for each eval_shape in any thread, all the same


class StandIns:
    """The two wrappers of a NumPy function: one for the user's code and one for libraries.

    The user's call always goes to the table, so that a new array can take unknown values later.
    A library may need real arrays for itself, so its call does only with an unknown argument.
    """

    def __init__(self, real: Any, call: Call, eager: bool = True) -> None:
        direct = real if callable(real) else real.__getitem__

        def for_user(*args: object, **kwargs: object) -> object:
            if (args and type(args[0]) is AbstractArray) or current_trace() is not None:
                return call(*args, **kwargs)
            return direct(*args, **kwargs)

        def for_library(*args: object, **kwargs: object) -> object:
            if current_trace() is not None:
                if has_unknown([args, kwargs]) or (eager and is_ours([args, kwargs])):
                    return call(*args, **kwargs)
                args, kwargs = map_arrays(lambda array: array.value, (args, kwargs))
            return direct(*args, **kwargs)

        self.real, self.for_library = real, _wrapped_like(for_library, real)
        self.for_user = _wrapped_like(for_user, real) if eager else self.for_library

    def for_reader(self, frame: FrameType, trace: Trace) -> object:
        if not call_sites.reads_attribute(frame):
            return self.real
        return self.for_user if frame.f_code is trace.last_reader else self.for_caller(frame, trace)

    def for_caller(self, frame: FrameType, trace: Trace) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if _gets_real_numpy(module):
            return self.real
        if code.co_name == "<module>":  # what an import makes outlives this call
            return self.for_library
        if is_user_file(code.co_filename) or module.partition(".")[0] in trace.packages:
            trace.last_reader = code
            return self.for_user
        firsts = [x[0] if type(x) is list and x else x for x in frame.f_locals.values()]
        return self.for_user if any(map(is_abstract, firsts)) else self.for_library


def _gets_real_numpy(module: str) -> bool:
    return module.startswith(_GET_REAL_NUMPY) and module != "shapespec.core.frameworks"


class _WhenCalled(StandIns):
    """For a class such as `np.float32`, which must stay itself wherever it is not being called."""

    def for_reader(self, frame: FrameType, trace: Trace) -> object:
        found = super().for_reader(frame, trace)
        return found if found is self.real or call_sites.calls_what_it_reads(frame) else self.real


def _wrapped_like(call: Call, real: object) -> object:
    if isinstance(real, type):
        members = {
            "__call__": staticmethod(call),
            "__instancecheck__": lambda _, value: isinstance(value, real),
        }
        return type("StandIn", (type,), members)(real.__name__, (), {})
    if not callable(real):  # np.r_ and np.c_
        return type("StandIn", (), {"__getitem__": staticmethod(call)})()
    functools.update_wrapper(call, real, updated=())
    vars(call)["__shapespec_target__"] = real
    return call


class _Attribute:
    """A descriptor that intercepts reads of a module's function without changing its dict."""

    def __init__(self, name: str, stand_ins_for: Callable[[str, Any], StandIns]) -> None:
        self.name, self.stand_ins_for = name, stand_ins_for
        self.stand_ins: StandIns | None = None

    def __get__(self, module: object, owner: object = None) -> Any:
        try:
            real = module.__dict__[self.name]
        except (AttributeError, KeyError):
            raise AttributeError(self.name) from None
        trace = TRACE.get()
        if trace is None:
            return real
        return self.of(real).for_reader(sys._getframe(1), trace)

    def of(self, real: object) -> StandIns:
        if self.stand_ins is None or self.stand_ins.real is not real:
            self.stand_ins = self.stand_ins_for(self.name, real)
        return self.stand_ins

    def __set__(self, module: object, value: object) -> None:
        module.__dict__[self.name] = value

    def __delete__(self, module: object) -> None:
        del module.__dict__[self.name]


def _call_for(real: Any) -> Call | None:
    """The table's entry for a member of a NumPy module. Ufuncs need no stand-in."""
    if real is np.r_ or real is np.c_:
        return functools.partial(CALLS[type(real).__getitem__], real)
    if real is np.random.sample or real is np.random.ranf:
        real = np.random.random_sample
    owner = getattr(real, "__self__", None)
    if type(owner) is np.random.RandomState:
        method = _RANDOM_STATE.get(real.__name__)
        return MethodType(CALLS[method], owner) if method in FAMILIES else None
    plain = callable(real) and not isinstance(real, np.ufunc)
    return CALLS[real] if plain and real in FAMILIES else None


def _stand_ins_in(module: ModuleType) -> dict[str, StandIns]:
    calls = {name: _call_for(real) for name, real in vars(module).items() if name[0] != "_"}
    return {name: StandIns(vars(module)[name], call) for name, call in calls.items() if call}


_RANDOM_STATE = dict(vars(np.random.RandomState))
_MODULES = {
    module: _stand_ins_in(module)
    for module in (np, np.random, np.linalg, np.fft, np.lib.stride_tricks)
}
_BY_IDENTITY = {id(one.real): one for found in _MODULES.values() for one in found.values()}
_CASTS = {
    id(kind): _WhenCalled(kind, functools.partial(cast, kind), eager=False)
    for kind in np.sctypeDict.values()
    if np.dtype(kind).kind in "biufc"
}
_MODULES[np] |= {name: _CASTS[id(kind)] for name, kind in vars(np).items() if id(kind) in _CASTS}


def intercept(module: ModuleType, name: str, call: Call) -> None:
    """Have the evaluated code call this in place of a function of NumPy's that has no rule."""
    real = vars(module)[name]
    if isinstance(real, type):
        _MODULES[module][name] = _CASTS[id(real)] = _WhenCalled(real, call)
    else:
        _MODULES[module][name] = _BY_IDENTITY[id(real)] = StandIns(real, call)


def stand_in_for(real: object) -> Any:
    """What the user's code should call in place of a function that it holds, or None."""
    found = _BY_IDENTITY.get(id(real))
    name = getattr(real, "__name__", "") if found is None and inspect.isroutine(real) else ""
    for module in filter(None, map(sys.modules.get, crossing.MODULES)) if name else ():
        attribute = vars(type(module)).get(name)
        if isinstance(attribute, _Attribute) and vars(module).get(name) is real:
            return attribute.of(real).for_user
    return None if found is None else found.for_user


def _numpy_stand_ins(name: str, real: Any) -> StandIns:
    found = _BY_IDENTITY.get(id(real)) or _CASTS.get(id(real))
    return found or StandIns(real, real)  # the user has mocked it


def is_ours(index: object) -> bool:
    """Whether an index or a list of arguments holds a dim or an abstract array."""
    return any(type(part) is Dim or is_abstract(part) for part in parts_of((index,)))


@functools.lru_cache(maxsize=32)
def _watching_class(module: ModuleType, base: type) -> type:
    if module in _MODULES:
        members = {name: _Attribute(name, _numpy_stand_ins) for name in _MODULES[module]}
    else:

        def stand_ins_for(name: str, real: object) -> StandIns:
            kind = _WhenCalled if isinstance(real, type) else StandIns
            return kind(real, *crossing.call_for(module.__name__, name, real))

        members = {
            name: _Attribute(name, stand_ins_for) for name in crossing.intercepted_names(module)
        }
    special: dict[str, object] = {"__slots__": ()}
    if sys.version_info >= (3, 14):  # without this, hot code reads the module's dict directly
        special["__getattr__"] = getattr(base, "__getattr__", base.__getattribute__)
    return type("module", (base,), {**members, **special})


def _install() -> Patches:
    patches = Patches()

    def watch(module: ModuleType) -> None:
        base: Any = type(module)
        module.__class__ = _watching_class(module, base)
        patches.callback(setattr, module, "__class__", base)

    try:
        for module in _MODULES:
            watch(module)
        for name in crossing.MODULES:
            patches.when_imported(name, watch)
    except BaseException:
        patches.close()
        raise
    return patches


@contextmanager
def watching_numpy(after_the_last: Callable[[], None]) -> Iterator[None]:
    """Calls may overlap. The last to end puts the modules back, and runs `after_the_last`."""
    with _lock:
        _running.append(_running[0] if _running else _install())
    try:
        yield
    finally:
        with _lock:
            patches = _running.pop()
            if not _running:
                patches.close()
                after_the_last()
