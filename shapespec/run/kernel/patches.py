"""Temporary changes to other libraries, all undone together."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import FrameType, FunctionType, ModuleType
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """An exit stack that also sets attributes, wraps functions and waits for imports."""

    def __init__(self) -> None:
        super().__init__()
        self._watcher: _ImportWatcher | None = None
        # Entered around each action of `when_imported`, with the name of its library.
        self.around_import_actions: Callable[[str], AbstractContextManager[object]] = nullcontext
        self.spared_threads = set[int]()  # by identifier; they get the original functions
        self._lifted: dict[int, str | None] = {}  # by thread; see `lifted`

    @contextmanager
    def lifted(self, package: str | None) -> Iterator[None]:
        """Give this thread the original functions of a package, or with None the patched ones."""
        before = self._lifted.copy()
        self._lifted[get_ident()] = package
        try:
            yield
        finally:
            self._lifted.clear()
            self._lifted.update(before)

    def apply_here(self) -> bool:
        return get_ident() not in self.spared_threads

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module, class or object."""
        own = getattr(owner, "__dict__", {}).get(name, _ABSENT)
        before = getattr(owner, name, _ABSENT) if own is _ABSENT else own
        setattr(owner, name, value)
        if own is _ABSENT and (before is _ABSENT or name in getattr(owner, "__dict__", {})):
            self.callback(_delete_attribute, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in mapping:
            self.callback(mapping.__setitem__, key, mapping[key])
        else:
            self.callback(mapping.pop, key, None)
        mapping[key] = value

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Send calls of a function or plain method to `around(original, *args, **kwargs)`.

        A module imported meanwhile may keep the wrapper, so afterwards it calls the original.
        """
        original = getattr(owner, name)
        live, spared, lifted = [True], self.spared_threads, self._lifted
        home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
        package = str(home).partition(".")[0]

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not live or (spared and get_ident() in spared):
                return original(*args, **kwargs)
            if lifted and lifted.get(get_ident()) == package:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        static = isinstance(owner, type) and isinstance(vars(owner).get(name), staticmethod)
        self.set(owner, name, staticmethod(wrapper) if static else wrapper)
        self.callback(live.clear)

    def replace(self, owner: Any, name: str, substitute: Callable[..., Any]) -> None:
        """Like `wrap`, for a substitute that has no use for the original."""
        self.wrap(owner, name, lambda _, /, *args, **kwargs: substitute(*args, **kwargs))

    def when_imported(self, name: str, action: Callable[[Any], None]) -> None:
        """Call `action(module)` now if its import has ended, or else as soon as it does.

        A module is in `sys.modules` from the start of its import, long before it has its names.
        """

        def act(module: ModuleType) -> None:
            with self.around_import_actions(name.partition(".")[0]):
                action(module)

        module = sys.modules.get(name)
        if module is not None and not _is_being_imported(module):
            act(module)
            return
        if self._watcher is None:
            self._watcher = _ImportWatcher()
            sys.meta_path.insert(0, self._watcher)
            self.callback(self._watcher.uninstall)
        self._watcher.actions.setdefault(name, []).append(act)
        if module is not None:
            self._watcher.await_end(name, module)


def wrapped_in(frame: FrameType) -> object:
    """The original function, if this is the frame of one that `Patches.wrap` has wrapped."""
    is_wrapper = frame.f_globals is globals() and frame.f_code.co_name == "wrapper"
    return frame.f_locals["original"] if is_wrapper else None


def original_of(function: Any) -> Any:
    """What `Patches.wrap` has wrapped, or else the function itself."""
    while type(function) is FunctionType and function.__globals__ is globals():
        if function.__code__.co_name != "wrapper":
            break
        function = vars(function)["__wrapped__"]
    return function


def _is_being_imported(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True


def _delete_attribute(owner: Any, name: str) -> None:
    with suppress(AttributeError):
        delattr(owner, name)


class _ImportWatcher(MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}

    def uninstall(self) -> None:
        self.actions.clear()
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def notify(self, name: str, module: ModuleType) -> None:
        for action in self.actions.pop(name, ()):
            action(module)

    def await_end(self, name: str, module: ModuleType) -> None:
        """It is too late to wrap the loader, but importlib marks the end on the module's spec."""
        spec = module.__spec__
        plain: Any = type(spec)

        def set_attribute(_: ModuleSpec, attribute: str, value: object) -> None:
            ended = attribute == "_initializing" and not value
            if ended:
                object.__setattr__(spec, "__class__", plain)
            plain.__setattr__(spec, attribute, value)
            if ended and sys.modules.get(name) is not None:  # a failed import leaves nothing there
                self.notify(name, sys.modules[name])

        watched = type(plain.__name__, (plain,), {"__setattr__": set_attribute})
        object.__setattr__(spec, "__class__", watched)
        if not _is_being_imported(module):  # another thread has just finished it
            object.__setattr__(spec, "__class__", plain)
            self.notify(name, module)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(fullname, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec.loader, self)
                return spec
        return None


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _is_being_imported(module):  # importlib would drop the module if an action raised here
            self._watcher.await_end(name, module)
        else:
            self._watcher.notify(name, sys.modules.get(name, module))


def forget_modules(before: set[str], has_file: Callable[[str], bool]) -> None:
    """Those imported since, and the namespace packages in them, which can't do without a parent."""
    forgotten = set()
    for name in sorted(set(sys.modules) - before):
        members = getattr(sys.modules[name], "__dict__", {})
        file, is_inside = members.get("__file__"), name.rpartition(".")[0] in forgotten
        if has_file(file) if isinstance(file, str) else is_inside and "__path__" in members:
            forgotten.add(name)
            del sys.modules[name]
