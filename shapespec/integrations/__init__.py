"""What we know of libraries other than NumPy, JAX and torch: one module for each.

A module here is named as its library is imported, and is loaded only once that library is. It
defines any of the hooks that docs/architecture.md lists. `install(session)` is the one for a dry
run; generic code asks the others through `answers` or `first_answer`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapespec.integrations import _catalog as catalog
from shapespec.integrations._pytest import source_rewriter
from shapespec.report.locations import is_user_file

if TYPE_CHECKING:
    from shapespec.run.kernel.session import Session

__all__ = [
    "answer_of_maker",
    "answers",
    "catalog",
    "first_answer",
    "install",
    "libraries",
    "source_rewriter",
    "supplied",
]


@cache
def libraries() -> tuple[str, ...]:
    """The libraries that have a module here."""
    files = sorted(os.listdir(os.path.dirname(__file__)))
    return tuple(file[:-3] for file in files if file.endswith(".py") and file[0] != "_")


def install(session: Session) -> None:
    """Have each library prepared for a dry run, now or as soon as it has been imported."""

    def around(library: str) -> AbstractContextManager[object]:
        # A module of the user's may have the library's name, and none of its contents.
        file = getattr(sys.modules.get(library), "__file__", None) or "<none>"
        is_users = library in libraries() and is_user_file(file)
        return suppress(AttributeError, ImportError) if is_users else session.supporting(library)

    def prepare(library: str, module: ModuleType) -> None:
        if hook := getattr(import_module(f"{__name__}.{library}"), "install", None):
            hook(session)

    session.patches.set(session.patches, "around_import_actions", around)
    for library in libraries():
        session.patches.when_imported(
            catalog.IN_NAMESPACE.get(library, library), partial(prepare, library)
        )


def supplied(name: str) -> object:
    """Our own version of a function, such as `flash_attn.flash_attn_func`, if we have one."""
    if (entry := catalog.SUPPLIED.get(name.partition(".")[0])) is None:
        return None
    return import_module(f"{__name__}.{entry[2]}").FUNCTIONS.get(name)


def answers(hook: str, *args: object) -> Iterator[Any]:
    """What the loaded libraries' hooks of this name return, leaving out None."""
    for library in libraries():
        if sys.modules.get(library) is not None:
            module = sys.modules.get(f"{__name__}.{library}") or import_module(
                f"{__name__}.{library}"
            )
            function = getattr(module, hook, None)
            if function is not None and (answer := function(*args)) is not None:
                yield answer


def answer_of_maker(hook: str, value: object) -> Any:
    """Ask only the library that defines a value's class."""
    library = type(value).__module__.partition(".")[0]
    if library not in libraries():
        return None
    function = getattr(import_module(f"{__name__}.{library}"), hook, None)
    return None if function is None else function(value)


def first_answer(hook: str, *args: object) -> Any:
    return next(answers(hook, *args), None)
