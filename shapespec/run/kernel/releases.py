"""One plain message for a release of torch or JAX that lacks a private name that we use."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from shapespec.core.errors import UnsupportedError
from shapespec.report.locations import PACKAGE_ROOT

_FRAMEWORKS = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "numpy": "numpy"}
_FILES_THAT_USE_PRIVATE_API = ("private.py", "patches.py")


class UnsupportedReleaseError(UnsupportedError):
    """The installed release of a library has moved or removed something that we need."""

    help = ""

    @classmethod
    def of(cls, library: str, cause: BaseException) -> UnsupportedReleaseError:
        release = f"{library} {getattr(sys.modules.get(library), '__version__', '')}".strip()
        error = cls(f"this shapespec does not support {release}: {cause}")
        error.help = f"upgrade shapespec, or downgrade {library}"
        error.add_note(error.help)
        return error


@contextmanager
def reaching_into(library: str) -> Iterator[None]:
    """Around code of ours alone, in which any missing name is the library's."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise UnsupportedReleaseError.of(library, error) from None


@contextmanager
def naming_unsupported_releases() -> Iterator[None]:
    """Around the user's code and ours: their errors pass, and ours become the plain one."""
    try:
        yield
    except Exception as error:
        found = unsupported_release(error)
        if found is None or found is error:
            raise
        raise found from None


def unsupported_release(error: BaseException | None) -> UnsupportedReleaseError | None:
    """The plain error, if `error` or one behind it comes of a private name that has gone."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, UnsupportedReleaseError):
            return error
        if (library := _framework_lacking_a_name(error)) and _we_asked_for_it(error):
            return UnsupportedReleaseError.of(library, error)
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def _framework_lacking_a_name(error: BaseException) -> str | None:
    if isinstance(error, ImportError):
        module = error.name or ""
    elif not isinstance(error, AttributeError):
        return None
    elif isinstance(owner := error.obj, ModuleType):
        module = owner.__name__
    else:
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    return _FRAMEWORKS.get(module.partition(".")[0])


def _we_asked_for_it(error: BaseException) -> bool:
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if code.co_name != "__getattr__" and frame.f_globals.get("__package__") != "importlib":
            file = code.co_filename
            return file.startswith(PACKAGE_ROOT) and file.endswith(_FILES_THAT_USE_PRIVATE_API)
    return False
