"""Stand-ins for modules that need a GPU to import."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib import metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from shapespec import integrations
from shapespec.core.errors import SpecValueError, UnsupportedError
from shapespec.core.trees import is_array, leaves_with_paths
from shapespec.report.findings import Report
from shapespec.report.locations import Location
from shapespec.run.job.loops import parse_file
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import current_session
from shapespec.shapes import rules


def install_stubs(patches: Patches, names: Collection[str]) -> None:
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise SpecValueError(f"{name!r} is not the name of a module to stub")
    finder, fallback = _StubFinder(names), _FallbackFinder(())
    covered = list(filter(finder.covers, list(sys.modules))) if names else []
    loaded = {name: sys.modules.pop(name) for name in covered}
    sys.meta_path.insert(0, finder)
    sys.meta_path.append(fallback)

    def remove() -> None:
        sys.meta_path.remove(finder)
        sys.meta_path.remove(fallback)
        for each in filter(_StubFinder.covers_any, (finder, fallback)):
            for name in [name for name in sys.modules if each.covers(name)]:
                del sys.modules[name]
        sys.modules.update(loaded)

    patches.callback(remove)


def missing_but_supplied(report: Report, stubs: Collection[str]) -> list[str]:
    """Those to run the job again with. A job that can do without a library never asks for it."""
    asked = {found.help for found in report.findings if found.code == "unsupported"}
    names = [name for name in integrations.catalog.SUPPLIED if f"pass --stub {name}" in asked]
    return [] if "signal" in report.details else [name for name in names if name not in stubs]


def stub_module(name: str) -> ModuleType:
    """For a library that loads a package by other means than an import."""
    return _StubModule(name)


def is_stub(module: ModuleType) -> bool:
    return isinstance(module, _StubModule)


class _StubFinder(MetaPathFinder, Loader):
    def __init__(self, names: Collection[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in names)

    def covers_any(self) -> bool:
        return bool(self._prefixes)

    def covers(self, name: str) -> bool:
        return f"{name}.".startswith(self._prefixes)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if self.covers(fullname) else None

    def find_distributions(self, context: metadata.DistributionFinder.Context) -> Iterator[Any]:
        """Libraries ask for a release by these."""
        wanted = (context.name or "").lower().replace("_", "-")
        for module, (name, release, _) in integrations.catalog.SUPPLIED.items():
            if self.covers(module) and wanted in ("", name):
                yield _Distribution(module, name, release)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        supplied = integrations.catalog.SUPPLIED.get(module.__name__)
        vars(module)["__version__"] = supplied[1] if supplied else "999.0.0"  # past any least one


class _FallbackFinder(_StubFinder):
    """The last to be asked. It supplies what is not installed to a library that counts on it."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for library, names in integrations.catalog.SUPPLIED_TO.items():
            if library in sys.modules and fullname in names:
                self._prefixes += (f"{fullname}.",)
        return super().find_spec(fullname, path, target)


class _Distribution(metadata.Distribution):
    def __init__(self, module: str, name: str, release: str) -> None:
        self._files = {"METADATA": f"Name: {name}\nVersion: {release}\n", "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(path)


class _StubModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _member(self.__name__, name)


class _Stub(type):
    """A class, so that it can be called, subclassed and used in annotations."""

    stub_name: str

    def __getattr__(cls, name: str) -> Any:
        return _member(cls.stub_name, name)

    def __getitem__(cls, grid: Any) -> Any:
        return cls  # a kernel's launch, as in `kernel[grid](...)`

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if rule := rules.find_rule(cls.stub_name):
            return rules.apply_rule(rule, args, kwargs, _maker(cls.stub_name, (args, kwargs)))
        if function := _supplied(cls.stub_name):  # it was imported before the run
            return function(*args, **kwargs)
        takes_arrays = any(is_array(leaf) for _, leaf in leaves_with_paths((args, kwargs)))
        if len(args) == 1 and isinstance(args[0], FunctionType):
            return _stub(f"{args[0].__module__}.{args[0].__name__}")  # used as a decorator
        if takes_arrays or not _is_defining():
            _give_up(cls.stub_name)
        return cls


def _member(owner: str, name: str) -> Any:
    if name.startswith(("__", "_torchdynamo")):  # torch follows a chain of those to its end
        raise AttributeError(name)
    return _supplied(f"{owner}.{name}") or _stub(f"{owner}.{name}")


def _supplied(name: str) -> Any:
    session = current_session()
    if session is None or rules.has_rule(name) or not (function := integrations.supplied(name)):
        return None
    package = name.partition(".")[0]
    session.assume(f"{package} was supplied by shapespec; the job needs it installed", Location())
    return function


def _stub(name: str) -> _Stub:
    return _Stub(name.rpartition(".")[2], (), {"stub_name": name})


def _is_defining() -> bool:
    """Whether the call is made as a module is imported, as a decorator's arguments are."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("<listcomp>", "<genexpr>"):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "<module>":
        return False
    if frame.f_globals.get("__name__") != "__main__":
        return True
    nodes = ast.walk(parse_file(frame.f_code.co_filename))
    decorators = (each for node in nodes for each in getattr(node, "decorator_list", ()))
    return any(each.lineno <= frame.f_lineno <= each.end_lineno for each in decorators)


def _maker(name: str, arguments: Any) -> rules.Maker:
    return rules.maker_for(arguments) or _give_up(name)


def _give_up(name: str) -> NoReturn:
    error = UnsupportedError(f"{name} is a stub, so what it returns is not known")
    session = current_session()
    if session is None:
        raise error
    rule = f'shapespec.register_rule("{name}", rule)'
    session.give_up(error, f"with --stub {name.partition('.')[0]}, say what it returns by {rule}")
