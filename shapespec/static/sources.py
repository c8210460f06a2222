"""Finding the files that may hold contracts, without importing any of them."""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shapespec.core.errors import UsageError
from shapespec.integrations import catalog
from shapespec.report.locations import is_user_file

_SKIPPED_FOLDERS = {"__pycache__", "build", "dist", "node_modules", "site-packages", "venv"}
_LIBRARIES = ("shapespec", *catalog.ANNOTATE_ARRAYS)
_MENTION = re.compile("|".join((*_LIBRARIES, r"Spec\(")).encode())
_RELATIVE = re.compile(rb"from\s+(\.+)")
_MAX_BYTES = 8 << 20

Function = ast.FunctionDef | ast.AsyncFunctionDef


def python_files(paths: Iterable[Path], root: Path, exclude: Sequence[str]) -> dict[Path, bool]:
    """Each file, and whether it was named outright."""
    found: dict[Path, bool] = {}
    for path in paths:
        if path.is_dir():
            found |= {f: found.get(f, False) for f in _walk(path.resolve(), root, exclude)}
        elif not path.exists():
            raise UsageError(f"{path} does not exist")
        elif path.suffix.lower() != ".py" or not path.is_file():
            raise UsageError(f"{path} is not a Python file or a folder")
        elif not is_excluded(path.resolve(), root, exclude):
            found[path.resolve()] = True
    return found


def is_excluded(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    if not path.is_relative_to(root):
        return False
    relative = path.relative_to(root)
    names = [*relative.parts, *(p.as_posix() for p in (relative, *relative.parents[:-1]))]
    return any(fnmatch.filter(names, p.removeprefix("./").rstrip("/")) for p in patterns)


def _walk(folder: Path, root: Path, exclude: Sequence[str]) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        here = Path(parent)
        folders[:] = sorted(n for n in folders if _is_source_folder(here / n, root, exclude))
        for file in (here / name for name in sorted(files) if name.endswith(".py")):
            if file.is_file() and not is_excluded(file, root, exclude):
                yield file


def _is_source_folder(folder: Path, root: Path, exclude: Sequence[str]) -> bool:
    generated = folder.name in _SKIPPED_FOLDERS and not (folder / "__init__.py").exists()
    environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    hidden = folder.name.startswith(".")
    return not (generated or environment or hidden or is_excluded(folder, root, exclude))


def parse(file: Path) -> ast.Module | None:
    try:
        if file.stat().st_size > _MAX_BYTES:
            return None
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def has_main_guard(script: Path) -> bool:
    """Without one, importing a script runs its job."""
    tests = (
        node.test for node in ast.walk(parse(script) or ast.Pass()) if isinstance(node, ast.If)
    )
    return any("__name__" in _dotted_names(test) for test in tests)


def functions_in(tree: ast.AST) -> list[Function]:
    return [node for node in ast.walk(tree) if isinstance(node, Function)]


def annotations_of(function: Function) -> list[ast.expr]:
    arguments = (node for node in ast.walk(function.args) if isinstance(node, ast.arg))
    return [hint for hint in (*(a.annotation for a in arguments), function.returns) if hint]


@functools.cache
def package_root(file: Path) -> Path:
    """The folder that must be on `sys.path` for the file to be imported under its full name."""
    root = file.parent
    for _ in range(_levels_above(file)):  # a namespace package
        root = root.parent
    while True:
        while (root / "__init__.py").exists() and root != root.parent and root.name.isidentifier():
            root = root.parent
        # Any file of the package may reach above it, into a folder that has no `__init__.py`.
        top = root / file.relative_to(root).parts[0]
        if root == root.parent or not top.is_dir() or not _reaches_above(top):
            return root
        root = root.parent


def _levels_above(file: Path) -> int:
    """How far its relative imports reach: 1 is its own folder."""
    tree = parse(file) if file.is_file() and _RELATIVE.search(file.read_bytes()) else None
    imports = (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)) if tree else ()
    return max((node.level for node in imports), default=0)


@functools.cache
def _reaches_above(folder: Path) -> bool:
    files = _walk(folder, folder, ())
    return any(_may_reach(f, len(f.relative_to(folder).parts)) for f in files)


def _may_reach(file: Path, depth: int) -> bool:
    with contextlib.suppress(OSError):
        dots = _RELATIVE.findall(file.read_bytes())
        return any(len(each) > depth for each in dots) and _levels_above(file) > depth
    return False


def forget_packages() -> None:
    _reaches_above.cache_clear()
    package_root.cache_clear()


class Survey:
    """Follows the names in annotations through imports, to see whether they lead to a spec.

    Importing runs a file, so a training script that has no contract must be left alone.
    """

    def __init__(self, search: Sequence[Path]) -> None:
        self._search = [*search, *(Path(entry) for entry in sys.path if entry)]
        self._modules: dict[Path, _Names | None] = {}

    def may_have_contracts(self, file: Path, *, named: bool = False) -> bool:
        tree = parse(file)
        if tree is None and named:  # the import will say what is wrong with it
            return True
        if tree is None:
            try:
                with open(file, "rb") as stream:
                    return bool(_MENTION.search(stream.read(_MAX_BYTES).replace(b"\0", b"")))
            except OSError as error:
                raise UsageError(f"can't read {file}: {error.strerror}") from None
        return self.leads_to_a_spec(file, functions_in(tree))

    def count_annotated(self, file: Path) -> int:
        """For a file that can't be imported."""
        tree = parse(file)
        return sum(self.leads_to_a_spec(file, [f]) for f in functions_in(tree)) if tree else 1

    def leads_to_a_spec(self, file: Path, functions: Iterable[Function]) -> bool:
        hints = [hint for function in functions for hint in annotations_of(function)]
        pending = [(file, name) for hint in hints for name in _dotted_names(hint)]
        seen = set(pending)
        while pending:
            for step in self._follow(*pending.pop()):
                if step is None:
                    return True
                if step not in seen and len(step[1]) < 200:
                    seen.add(step)
                    pending.append(step)
        return False

    def _follow(self, file: Path, dotted: str) -> Iterator[tuple[Path, str] | None]:
        """Where a name comes from; None for one of the libraries of specs."""
        if file not in self._modules:
            tree = parse(file)
            self._modules[file] = None if tree is None else _Names(tree)
        names = self._modules[file]
        if names is None:
            return
        head, _, rest = dotted.partition(".")
        yield from ((file, name) for name in names.definitions.get(head, ()))
        starred = [(level, f"{module}.{head}") for level, module in names.starred]
        for level, target in names.imports.get(head) or starred:
            parts = [part for part in f"{target}.{rest}".split(".") if part]
            if level == 0 and parts[0] in _LIBRARIES and _is_about_specs(parts):
                yield None
            elif level or parts[0] not in _NEVER_FOLLOWED:
                yield from self._locate(file, level, parts)

    def _locate(self, file: Path, level: int, parts: list[str]) -> Iterator[tuple[Path, str]]:
        own = [file.parents[min(level, len(file.parents)) - 1]] if level else []
        root = [package_root(file)] if is_user_file(str(file)) else []  # a library's is on the path
        for folder in own or [file.parent, *root, *self._search]:
            for split in range(len(parts) - 1, -1 if level else 0, -1):
                stem = folder.joinpath(*parts[:split])
                for source in (stem / "__init__.py", Path(f"{stem}.py")):
                    if source.is_file():
                        yield source, ".".join(parts[split:])
                        return


_NEVER_FOLLOWED = {
    "numpy",
    "torch",
    "jax",
    "typing_extensions",
    *catalog.DEFINE_JAX_MODULES,
    *sys.stdlib_module_names,
}


def _is_about_specs(parts: list[str]) -> bool:
    return parts[0] in catalog.ANNOTATE_ARRAYS or parts[-1] in ("Spec", "ShapeDtypeStruct")


class _Names:
    """What each name in a file is imported from, or defined in terms of."""

    def __init__(self, tree: ast.Module) -> None:
        self.imports: dict[str, list[tuple[int, str]]] = {}
        self.starred: list[tuple[int, str]] = []
        self.definitions: dict[str, list[str]] = {}
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._add_imports(node)
            elif isinstance(node, ast.ClassDef):
                fields = [item.annotation for item in node.body if isinstance(item, ast.AnnAssign)]
                self._define(node.name, [*node.bases, *fields])
            elif (
                isinstance(node, (ast.Assign, ast.AnnAssign)) or type(node).__name__ == "TypeAlias"
            ):
                targets = vars(node).get("targets") or [
                    vars(node).get("target") or vars(node)["name"]
                ]
                for target in targets:
                    if isinstance(target, ast.Name) and vars(node)["value"] is not None:
                        self._define(target.id, [vars(node)["value"]])
            elif isinstance(
                node, ast.FunctionDef
            ):  # such as `def Ids(axes): return Annotated[...]`
                results = (item.value for item in node.body if isinstance(item, ast.Return))
                self._define(node.name, [result for result in results if result])

    def _add_imports(self, node: ast.Import | ast.ImportFrom) -> None:
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            if alias.name == "*":
                self.starred.append((level, module))
                continue
            name = alias.name if alias.asname or "." not in alias.name else alias.name.split(".")[0]
            self.imports.setdefault(alias.asname or name, []).append((level, f"{module}.{name}"))

    def _define(self, name: str, parts: list[ast.expr]) -> None:
        used = [dotted for part in parts for dotted in _dotted_names(part)]
        self.definitions.setdefault(name, []).extend(used)


def _dotted_names(node: ast.AST) -> Iterator[str]:
    pending = [node]
    while pending:
        current = pending.pop()
        attributes: list[str] = []
        while isinstance(current, ast.Attribute):
            attributes.insert(0, current.attr)
            current = current.value
        if isinstance(current, ast.Name):
            yield ".".join([current.id, *attributes])
        elif isinstance(current, ast.Constant) and isinstance(current.value, str):
            yield from re.findall(r"[^\W\d][\w.]*", current.value[:500])  # a quoted annotation
        else:
            pending.extend(ast.iter_child_nodes(current))
