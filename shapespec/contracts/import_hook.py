"""`install_import_hook`: `@checked` on every function of a package, as it is imported."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from shapespec.contracts.checked import checked_on_import, switched_on
from shapespec.core.errors import SpecTypeError, SpecValueError

_DECORATOR = "__shapespec_checked__"


class ImportHook(MetaPathFinder):
    """What `install_import_hook` returns. It ends with `uninstall()`, or with its `with` block."""

    def __init__(self, packages: Iterable[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in packages)

    def uninstall(self) -> None:
        """Modules that have been imported stay checked."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def __enter__(self) -> ImportHook:
        return self

    def __exit__(self, *error: object) -> None:
        self.uninstall()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not f"{fullname}.".startswith(self._prefixes):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(fullname, path, target)) is not None:
                if type(spec.loader) is SourceFileLoader:
                    spec.loader = _CheckingLoader(fullname, spec.loader.path)
                return spec
        return None


def install_import_hook(packages: str | Iterable[str]) -> ImportHook:
    """Apply `@checked` to these packages or modules, and all inside them, from now on.

    Modules that are already imported stay as they are.
    """
    names = (
        list(packages)
        if isinstance(packages, Iterable) and not isinstance(packages, str)
        else [packages]
    )
    for name in names:
        if not isinstance(name, str):
            raise SpecTypeError(f"a package is given by its name, got a {type(name).__name__}")
        if not all(part.isidentifier() for part in name.split(".")):
            raise SpecValueError(f'expected the name of a package, such as "models", got {name!r}')
    hook = ImportHook(names)
    if switched_on():
        sys.meta_path.insert(0, hook)
    return hook


class _CheckingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Past `__pycache__`, which imports without the hook share."""
        tree = ast.parse(self.get_data(self.path), self.path)
        _add_decorators(tree)
        start = int(ast.get_docstring(tree) is not None)
        start += sum(getattr(node, "module", None) == "__future__" for node in tree.body)
        name = ast.alias(checked_on_import.__name__, _DECORATOR)
        tree.body.insert(start, ast.ImportFrom(checked_on_import.__module__, [name], 0))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)


def _add_decorators(node: Any) -> None:
    """On a function ours is the innermost, so it sees the arrays that `vmap` or `jit` pass. On a
    class it is the outermost, so it sees what `@dataclass` has made."""
    decorators: list[Any] = getattr(node, "decorator_list", [])
    if any(ast.unparse(each).endswith("no_type_check") for each in decorators):
        return
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            _add_decorators(child)
    ours = ast.Name(_DECORATOR, ast.Load())
    if isinstance(node, ast.ClassDef):
        decorators.insert(0, ast.copy_location(ours, (*decorators, node)[0]))
    elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        arguments = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
        if node.returns or any(argument.annotation for argument in arguments):
            decorators.append(ast.copy_location(ours, node))
