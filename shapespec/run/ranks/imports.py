"""Which libraries a job uses, so that ranks can share one import of them."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType

from shapespec.integrations import catalog
from shapespec.report.locations import is_user_file
from shapespec.report.notebooks import is_notebook
from shapespec.run.job.loops import parse_file

_JAX = {"jax", *catalog.BUILT_ON_JAX}
_TORCH_RANKS = ("torch.distributed", "torch.nn.parallel", *catalog.START_TORCH_RANKS)
_SHAREABLE = {"torch", "numpy", *catalog.SHARED_BY_RANKS}
_TORCH_EXTRAS = (
    "shapespec.run.torch.installation",
    "shapespec.run.loaders.torch.hooks",
    "shapespec.run.torch.distributed.collectives",
    "shapespec.run.torch.distributed.ddp",
    "shapespec.run.loaders.watch",
)
_MAX_FILES = 500


def imports_of_script(path: str) -> set[str]:
    """The dotted names that a script and the user's modules behind it import."""
    names: set[str] = set()
    pending, seen = [path], {path}
    while pending and len(seen) < _MAX_FILES:
        for name in set(_imported_in(pending.pop())) - names:
            names.add(name)
            new = set(_user_files(name)) - seen
            pending += new
            seen |= new
    return names


def imports_of_function(fn: Callable[..., object]) -> set[str]:
    """The modules behind the names that a function uses, through the user's other functions."""
    names: set[str] = set()
    pending: list[object] = [fn]
    seen: dict[int, object] = {}
    while pending and len(seen) < 20 * _MAX_FILES:
        value = pending.pop()
        if seen.setdefault(id(value), value) is not value or not callable(value):
            continue
        for used in _used_by(value):
            if isinstance(used, ModuleType):
                names.add(used.__name__)
            elif id(used) not in seen and callable(used):
                names.add(str(getattr(used, "__module__", "")))
                pending.append(used)
    return names


def is_jax_job(imports: Collection[str]) -> bool:
    """A JAX job is one process with many devices. It may still use torch's DataLoader."""
    uses_jax = any(name.partition(".")[0] in _JAX for name in imports)
    return uses_jax and not any(name.startswith(_TORCH_RANKS) for name in imports)


def import_shared(imports: Collection[str], *, only_torch: bool = False) -> None:
    packages = {name.partition(".")[0] for name in imports}
    wanted = {"torch", "numpy"} if only_torch else _SHAREABLE
    for name in sorted(name for name in imports if name.partition(".")[0] in wanted):
        module, _, attribute = name.rpartition(".")
        with suppress(Exception):  # each rank will meet the error again, on the user's line
            if not module or not hasattr(import_module(module), attribute):
                import_module(name)
    if "torch" in sys.modules or not packages.isdisjoint(catalog.IMPORT_TORCH):
        with suppress(ImportError, AttributeError):  # each rank reports an unsupported torch
            for name in _TORCH_EXTRAS:
                import_module(name)
            sys.modules["shapespec.run.torch.private"].import_lazy_modules()


def _imported_in(path: str) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            tree = parse_file(path) if is_notebook(path) else ast.parse(file.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and node.attr == "distributed":
            yield ast.unparse(node)


def _user_files(name: str) -> Iterator[str]:
    search: list[str] | None = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search)
        if spec is None or (spec.origin and not is_user_file(spec.origin)):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield spec.origin
        search = list(spec.submodule_search_locations or ())


def _used_by(value: object) -> Iterator[object]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__func__, type(value.__self__))
    elif isinstance(value, type):
        yield from (member for member in vars(value).values() if isinstance(member, FunctionType))
    elif isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
        names = set(_names_in(value.__code__))
        yield from (value.__globals__.get(name, sys.modules.get(name)) for name in names)
        if {"torch", "distributed"} <= names:
            yield sys.modules.get("torch.distributed")
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
