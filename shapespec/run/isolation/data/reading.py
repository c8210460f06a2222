"""One process's part of `--data`: its readers find the entries, and the report names them."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

from shapespec.integrations import catalog
from shapespec.report.locations import Location, display_path
from shapespec.run.isolation.data.spec_files import Holes
from shapespec.run.isolation.guard import Files, files_of
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    files = files_of(session)
    for entry in files.policy.data:
        is_local = isinstance(entry.source, str)
        what = display_path(str(entry.source)) if is_local else f"random values of {entry.source}"
        session.assume(f"{what} stood in for {display_path(entry.path)}", Location("", 0))
    if not files.policy.data:
        return
    Holes(files.policy.folder).install(session.patches)
    # Only where the kernel keeps a program from writing to the sample.
    if (policy := files.policy).level == "landlock" or (
        policy.level == "python" and policy.network != "python"
    ):
        session.patches.wrap(subprocess.Popen, "__init__", partial(_start, files))

    def patch(functions: dict[str, str], module: ModuleType) -> None:
        for function, keyword in functions.items():
            *owners, name = function.split(".")
            if hasattr(owner := reduce(getattr, owners, module), name):
                read = partial(_read, files, int(name == "__init__"), keyword)
                session.patches.wrap(owner, name, read)

    for name, functions in catalog.READ_IN_C.items() if files.policy.level != "overlay" else ():
        session.patches.when_imported(name, partial(patch, functions))


def _start(
    files: Files,
    original: Callable[..., None],
    /,
    process: Any,
    args: Any,
    *more: Any,
    **kwargs: Any,
) -> None:
    """A program sees no diverted path, so its command line gets the place in the scratch folder."""
    paths = "|".join(re.escape(entry.path) for entry in files.policy.data)
    given = re.compile(rf"(?<![\w./-])({paths})(?![\w.-])")

    def placed(word: Any) -> str:
        return given.sub(lambda found: files.diversion().scratch(found[0]), os.fsdecode(word))

    is_text = isinstance(args, str | bytes | os.PathLike)
    if is_text or os.fsdecode(args[0]) != sys.executable:
        args = placed(args) if is_text else list(map(placed, args))
    original(process, args, *more, **kwargs)


def _read(
    files: Files, at: int, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Its path is the argument at this position or of this name. A mode may follow it."""
    modes = (each for each in (kwargs.get("mode"), *args[at + 1 : at + 2]) if isinstance(each, str))
    mode = next((each for each in modes if set(each) <= set("rwb+")), "r")

    def place_of(path: Any) -> Any:
        return list(map(place_of, path)) if type(path) is list else files.path_for(path, mode)

    if keyword in kwargs:
        kwargs[keyword] = place_of(kwargs[keyword])
    elif at < len(args):
        args = *args[:at], place_of(args[at]), *args[at + 1 :]
    return original(*args, **kwargs)
