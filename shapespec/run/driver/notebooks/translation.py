"""Turning a notebook's cells into one Python file, line for line.

Python under a magic such as `%time` stays Python, so the run can follow its loops. Every other
magic becomes a call of the shell in `magics.py`.
"""

from __future__ import annotations

import ast
import asyncio
import linecache
import os
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from shapespec.core.errors import UsageError
from shapespec.report.locations import Location
from shapespec.report.notebooks import Cell, code_cells
from shapespec.run.job.probes import compile_tree
from shapespec.run.skipping.reach import with_probes

_SHELL = "get_ipython()"
_RUN_PYTHON = ("time", "timeit", "prun", "capture", "memit")
_WITHOUT_PERCENT = ("cd", "ls", "pwd", "pip", "conda", "env", "run", "cat", "mkdir", "cp", "rm")
_CELL_MAGIC = re.compile(r"%%(\w+|!)\s*(.*)")
_MAGIC = re.compile(r"(\s*)([\w.,()\[\]* ]+=\s*)?(!!?|%(?=[A-Za-z_]))(.*)", re.DOTALL)
_HELP = re.compile(r"(\s*)(\?\??[\w.%*]*|[\w.%*]+\?\??)\s*")
_OPTIONS = re.compile(r"(-[nrpslTD]\s*[\w.]+\s+|-[tcqo]+\s+|--no-raise-error\s+)*")
_FUTURE = re.compile(r"from __future__ import [\w, ]+")
_TOKEN = re.compile(r"""\\.?|\#|'''|\"\"\"|['"()\[\]{}]""")


def compiled(path: str) -> CodeType:
    """All that reads the job's source through `linecache` gets the Python of the cells."""
    file, lines = os.path.abspath(path), _python_of(code_cells(path))
    linecache.cache[file] = 0, None, lines, file  # without a time, it is never read again
    try:
        return compile_tree(ast.parse("".join(lines), file), file)
    except SyntaxError as error:
        raise UsageError(
            f"{Location(file, error.lineno or 1)}: syntax error: {error.msg}"
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{path} is not Python that can be compiled: {error}") from None


def run_cells(code: CodeType, names: dict[str, Any]) -> None:
    if (waiting := eval(with_probes(code), names)) is not None:  # a cell has a top-level `await`
        asyncio.run(waiting)


def _python_of(cells: list[Cell]) -> list[str]:
    lines = [line for cell in cells for line in (f"# cell {cell.number}", *_cell(cell.lines))]
    # Any cell may start with these, and only the first line of a file.
    futures = {n: found[0] for n, line in enumerate(lines) if (found := _FUTURE.match(line))}
    for number in futures:
        lines[number] = ""
    if futures:
        lines[0] = "; ".join(futures.values())
    return [f"{line}\n" for line in lines]


def _cell(lines: list[str]) -> list[str]:
    blank = next((n for n, line in enumerate(lines) if line.strip()), len(lines))
    if blank == len(lines):
        return lines
    indent = lines[blank].removesuffix(lines[blank].lstrip())
    before, (first, *rest) = [""] * blank, (line.removeprefix(indent) for line in lines[blank:])
    if (magic := _CELL_MAGIC.fullmatch(first.rstrip())) is None:
        is_bare = first.split()[0] in _WITHOUT_PERCENT and not "".join(rest).strip()
        first = f"%{first}" if is_bare and _is_command(first) else first
        return [*before, *_statements([first, *rest])]
    name, arguments = magic.groups()
    if name not in _RUN_PYTHON:
        body = "\n".join(rest)
        call = f"{_SHELL}.run_cell_magic({name!r}, {arguments!r}, {body!r})"
        return [*before, call, *[""] * len(rest)]
    setup = _without_options(arguments) if name in ("timeit", "prun") else ""
    if name == "capture" and (variable := ["", *arguments.split()][-1]).isidentifier():
        setup = f"{variable} = {_SHELL}.captured()"
    return [*before, setup, *_cell(rest)]


def _is_command(line: str) -> bool:
    """`cd data` is one, as is `ls`, and `env = make()` is Python."""
    try:
        ast.parse(line)
    except (SyntaxError, ValueError):
        return True
    return bool(re.fullmatch(r"(ls|pwd)\s*|(cd|ls|cat|mkdir|rm) [-/]\S.*", line))


def _without_options(arguments: str) -> str:
    return _OPTIONS.sub("", f"{arguments} ", count=1).strip()


def _statements(lines: list[str]) -> Iterator[str]:
    """A `%` or a `!` starts a magic only at the start of a statement."""
    scanner, pending = _Scanner(), iter(lines)
    for line in pending:
        joined = 0
        if scanner.is_at_start and (asked := _HELP.fullmatch(line)):
            line = f"{asked[1]}pass"
        elif scanner.is_at_start and _MAGIC.fullmatch(line):
            while line.endswith("\\") and (following := next(pending, None)) is not None:
                line, joined = f"{line[:-1]} {following}", joined + 1
            line = _magic(line)
        scanner.read(line)
        yield from (line, *[""] * joined)


def _magic(line: str) -> str:
    if (found := _MAGIC.fullmatch(line)) is None:
        return line
    indent, target, sign, text = found.groups("")
    if sign != "%":
        method = "getoutput" if target or sign == "!!" else "system"
        return f"{indent}{target}{_SHELL}.{method}({text!r})"
    name, arguments = [*text.split(maxsplit=1), ""][:2]
    if name in _RUN_PYTHON:
        return _magic(f"{indent}{target}{_without_options(arguments) or 'None'}")
    return f"{indent}{target}{_SHELL}.run_line_magic({name!r}, {arguments!r})"


class _Scanner:
    """Follows brackets, strings and backslashes from line to line."""

    def __init__(self) -> None:
        self.is_at_start, self._depth, self._quote = True, 0, ""

    def read(self, line: str) -> None:
        token = ""
        for token in _TOKEN.findall(line):
            if self._quote:
                self._quote = "" if token.startswith(self._quote) else self._quote
            elif token == "#":
                break
            elif token[0] in "'\"":
                self._quote = token
            else:
                self._depth += (token in "([{") - (token in ")]}")
        if len(self._quote) == 1 and token != "\\":
            self._quote = ""
        self.is_at_start = not (self._quote or self._depth > 0 or token == "\\")
