"""Which libraries a job uses, so that ranks can share one import of them."""

from __future__ import annotations

import ast
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from shapespec import analyses
from shapespec.core.code import names_in
from shapespec.core.walking import breadth_first
from shapespec.integrations import catalog
from shapespec.report.locations import is_user_file
from shapespec.run.job.loops import MAX_FILES, parse_file, statements_in
from shapespec.run.job.user_code import is_user_function, within_reach
from shapespec.run.kernel.events import Allocation
from shapespec.run.kernel.session import Session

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
_FULL_COLLECTIONS_RARER = 10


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


def files_imported_at_once(path: str) -> list[str]:
    """The user's modules that a script imports outside functions, and those that these do."""

    def imported(file: str) -> Iterator[str]:
        for node in statements_in(parse_file(file)):
            if isinstance(node, ast.Import):
                yield from (found for alias in node.names for found in _user_files(alias.name))
            elif isinstance(node, ast.ImportFrom):
                search = [str(Path(file).parents[: node.level][-1])] if node.level else None
                for alias in node.names:
                    yield from _user_files(f"{node.module or ''}.{alias.name}".lstrip("."), search)

    return list(islice(breadth_first([os.path.abspath(path)], imported, key=str), MAX_FILES))


def imports_of_function(fn: Callable[..., object]) -> set[str]:
    """The modules behind the names that a function uses, through the user's other functions."""
    reached: list[Any] = list(within_reach(fn))
    for function in filter(is_user_function, list(reached)):
        named = names_in(function.__code__)
        reached += map(sys.modules.get, named - function.__globals__.keys())  # imported inside it
        if {"torch", "distributed"} <= named:
            reached.append(sys.modules.get("torch.distributed"))
    modules = {each.__name__ for each in reached if issubclass(type(each), ModuleType)}
    return modules | {str(getattr(each, "__module__", "")) for each in reached if callable(each)}


def is_jax_job(imports: Collection[str]) -> bool:
    """A JAX job is one process with many devices. It may still use torch's DataLoader."""
    uses_jax = any(name.partition(".")[0] in _JAX for name in imports)
    return uses_jax and not any(name.startswith(_TORCH_RANKS) for name in imports)


def import_shared(imports: Collection[str], *, only_torch: bool = False) -> None:
    analyses.modules()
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


def freeze_imports(session: Session) -> None:
    """Keep the collector from searching all that libraries define, again and again.

    That ends with the first abstract array, and the job's own `gc.collect()` still finds all.
    This is only for a process that ends with the run.
    """
    freezes = True

    def load(original: Callable[..., object], /, *args: object) -> object:
        if freezes:
            gc.freeze()
        return original(*args)

    def collect(original: Callable[..., int], /, *args: int, **kwargs: int) -> int:
        gc.unfreeze()
        return original(*args, **kwargs)

    def stop(_: Allocation) -> None:
        nonlocal freezes
        freezes = False

    # What is frozen no longer counts, so full collections would come more often than usual.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * _FULL_COLLECTIONS_RARER)
    session.patches.wrap(SourceFileLoader, "get_code", load)
    session.patches.wrap(gc, "collect", collect)
    session.events.on(Allocation, stop)
    session.patches.callback(gc.disable)  # all that is left for this process is to report


def _imported_in(path: str) -> Iterator[str]:
    for node in ast.walk(parse_file(os.path.abspath(path))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and node.attr == "distributed":
            yield ast.unparse(node)


def _user_files(name: str, search: list[str] | None = None) -> Iterator[str]:
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search)
        if spec is None or (spec.origin and not is_user_file(spec.origin)):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield spec.origin
        search = list(spec.submodule_search_locations or ())
