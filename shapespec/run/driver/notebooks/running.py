"""Starting a notebook as its kernel would: in its own folder, with all cells in order."""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import sys
from types import CodeType, ModuleType

from shapespec.integrations import catalog
from shapespec.report.locations import Location
from shapespec.run.driver.notebooks.magics import Shell
from shapespec.run.driver.notebooks.translation import run_cells
from shapespec.run.kernel.session import current_session


def start(code: CodeType) -> None:
    session = current_session()
    assert session is not None
    shell, module = session.extension(Shell), ModuleType("__main__")
    shell.user_ns = vars(module)
    vars(module).update(get_ipython=lambda: shell)
    session.patches.set(builtins, "display", _display)
    session.patches.set_item(sys.modules, "__main__", module)
    session.patches.set(sys, "path", [*sys.path, ""])  # a kernel imports from where `%cd` leads
    os.environ.update(catalog.NOTEBOOK_VARIABLES)
    os.chdir(os.path.dirname(code.co_filename))
    if not ast.parse("".join(linecache.getlines(code.co_filename))).body:
        session.add("warning", "nothing-checked", "the notebook has no code", location=Location())
    run_cells(code, vars(module))


def _display(*values: object, **_: object) -> None:
    print(*map(repr, values), sep="\n")
