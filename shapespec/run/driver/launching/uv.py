"""The line of `uv run`. Nothing is resolved or installed: the command runs in what is there."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shapespec.core.errors import UsageError

_TAKES_VALUE = re.compile(
    r"-[CfiPpw]|--(with(-editable|-requirements)?|(no-)?extra|(no-|only-)?group|package|python"
    r"|project|directory|env-file|(default-)?index|(extra-)?index-(url|strategy)|find-links|color"
    r"|cache-dir|config-(file|setting)|link-mode|resolution|prerelease|exclude-newer"
    r"|python-(platform|preference)|[a-z-]+-package|torch-backend|keyring-provider|fork-strategy"
    r"|allow-insecure-host)"
)


class UvRun(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    folder: str  # empty for the current one

    @property
    def is_here(self) -> bool:
        """Whether it runs in this Python, and in this folder."""
        return not self.folder and "VIRTUAL_ENV" not in self.variables


def read(words: Sequence[str]) -> UvRun | None:
    """None for any other command of uv."""
    rest, flags, has_run = list(words), dict[str, str](), False
    while rest and (rest[0].startswith("-") or (rest[0] == "run" and not has_run)):
        name, equals, value = rest.pop(0).partition("=")
        has_run |= name == "run"
        if name == "--":
            break
        flags[name] = rest.pop(0) if _TAKES_VALUE.fullmatch(name) and rest and not equals else value
    if not has_run:
        return None
    if not rest:
        raise UsageError("uv run: there is no command after the flags")
    if {"-m", "--module"} & flags.keys():
        rest[:0] = "python", "-m"
    elif rest[0].lower().endswith(".py") or {"-s", "--script"} & flags.keys():
        rest.insert(0, "python")
    folder = flags.get("--directory", "")
    variables = _read_variables(flags["--env-file"]) if "--env-file" in flags else {}
    found = _environment_of(Path(folder, flags.get("--project", "")).absolute())
    is_of_project = {"--active", "--isolated"}.isdisjoint(flags)
    if is_of_project and found is not None and not found.samefile(sys.prefix):
        path = os.pathsep.join([str(found / "bin"), os.environ.get("PATH", os.defpath)])
        variables |= {"VIRTUAL_ENV": str(found), "PATH": path}
    return UvRun(rest, variables, folder)


def _environment_of(folder: Path) -> Path | None:
    name = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    places = (each / name for each in (folder, *folder.parents))
    return next((each for each in places if (each / "bin" / "python").exists()), None)


def _read_variables(path: str) -> dict[str, str]:
    try:
        words = shlex.split(Path(path).read_text("utf-8-sig"), comments=True)
    except (OSError, ValueError) as error:
        raise UsageError(f"uv run: can't read {path}: {error}") from None
    pairs = (word.partition("=") for word in words)
    return {name: value for name, equals, value in pairs if equals and name not in os.environ}
