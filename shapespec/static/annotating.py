"""Adding the specs that a dry run has seen to the source, and leaving all other text as it is."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst
from libcst.codemod import CodemodContext
from libcst.codemod.visitors import AddImportsVisitor
from libcst.metadata import MetadataWrapper, PositionProvider

from shapespec.integrations import catalog
from shapespec.report.locations import display_path

_CLASSES = {"torch": ("torch", "Tensor"), "jax": ("jax", "Array"), "numpy": ("numpy", "ndarray")}
_READ_ANNOTATIONS = ("jit.script", "custom_op", "singledispatch", *catalog.READ_ANNOTATIONS)
Function = dict[str, Any]  # see `SeenFunction.described`


class Change(NamedTuple):
    file: str
    before: bytes
    after: bytes
    functions: Sequence[Function] = ()  # those that it annotates; `specs` has what it had to leave

    def diff(self) -> Iterator[str]:
        old, new = (text.decode(errors="replace").splitlines() for text in self[1:3])
        name = display_path(self.file)
        return difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm="")


def changes_for(functions: list[Function]) -> list[Change]:
    files = sorted({each["file"] for each in functions if each["file"].endswith(".py")})
    sources = {file: Path(file).read_bytes() for file in files if Path(file).is_file()}
    trees = {file: ast.parse(source) for file, source in sources.items()}
    uses_library = any(
        origin.startswith(catalog.SHAPE_TYPES)
        for tree in trees.values()
        for origin in _bound(tree).values()
    )
    changes = []
    for file, source in sources.items():
        own = {(f["line"], f["name"]): f for f in functions if f["file"] == file}
        writer = _Writer(own, trees[file], uses_library)
        module = MetadataWrapper(cst.parse_module(source)).visit(writer)
        if writer.annotated:
            module = AddImportsVisitor(writer.context).transform_module(module)
            changes.append(Change(file, source, module.bytes, writer.annotated))
    return changes


def _bound(tree: ast.Module) -> dict[str, str]:
    """Each name in a file, with what an import at its top binds it to, and otherwise nothing."""
    names: dict[str, str] = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            break
        if isinstance(node, ast.Import):
            plain = (alias.name.partition(".")[0] for alias in node.names if not alias.asname)
            names |= {name: name for name in plain}
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    for each in ast.walk(tree):
        if isinstance(each, ast.FunctionDef | ast.ClassDef):
            names[each.name] = ""
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            names[each.id] = ""
    return names


class _Writer(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(
        self, functions: dict[tuple[int, str], Function], tree: ast.Module, uses_library: bool
    ) -> None:
        self._functions, self._uses_library, self._bound = functions, uses_library, _bound(tree)
        calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        self._is_scripted = any(ast.unparse(call).endswith("jit.script") for call in calls)
        self.context, self.annotated = CodemodContext(), list[Function]()

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        node, line = (
            updated_node,
            self.get_metadata(PositionProvider, original_node.name).start.line,
        )
        seen = self._functions.get((line, node.name.value))
        decorators = "".join(map(cst.Module([]).code_for_node, node.decorators))
        if seen is None or self._is_scripted or any(n in decorators for n in _READ_ANNOTATIONS):
            return node
        groups = {n: getattr(node.params, n) for n in ("posonly_params", "params", "kwonly_params")}
        changed = {n: [self._parameter(p, seen) for p in group] for n, group in groups.items()}
        node = node.with_changes(params=node.params.with_changes(**changed))
        # A call without an optional argument may return something else, which we have not seen.
        optional = {p.name.value for group in groups.values() for p in group if _is_optional(p)}
        is_whole = optional <= set(seen["seen_none"])
        if node.returns is None and is_whole and (result := seen["values"].get("return")):
            node = node.with_changes(returns=self._annotation(result))
        if not node.deep_equals(updated_node):
            kept = (p.name.value for group in groups.values() for p in group if p.annotation)
            arrays = {
                name: seen["values"].get(name) for name in kept if name not in seen["declared"]
            }
            specs = {n: _spec(*each[0][1:]) for n, each in arrays.items() if isinstance(each, list)}
            self.annotated.append(seen | {"specs": specs})
        return node

    def _parameter(self, parameter: cst.Param, seen: Function) -> cst.Param:
        choices = seen["values"].get(parameter.name.value)
        if parameter.annotation is not None or not choices:
            return parameter
        if _is_optional(parameter) and isinstance(choices, list):
            choices = [choices[0], None]
        elif _is_optional(parameter):
            return parameter
        annotation = self._annotation(choices)
        return parameter.with_changes(annotation=annotation, equal=cst.MaybeSentinel.DEFAULT)

    def _annotation(self, value: Any) -> cst.Annotation:
        return cst.Annotation(cst.parse_expression(self._text(value)))

    def _text(self, value: Any) -> str:
        if value is None:
            return self._member("typing", "Any")
        if isinstance(value, str):  # a class of settings, which may be defined further down
            return f'"{value}"'
        if isinstance(value, dict):
            return f"tuple[{', '.join(map(self._text, value['tuple']))}]"
        return " | ".join("None" if each is None else self._array(*each) for each in value)

    def _array(self, framework: str, family: str, dims: list[str]) -> str:
        cls = self._attribute(*_CLASSES[framework])
        if self._uses_library:
            kind = "Integer" if family == "int" else family.title().replace("Uint", "UInt")
            return f'{self._member(catalog.SHAPE_TYPES, kind)}[{cls}, "{" ".join(dims)}"]'
        spec = f'{self._member("shapespec", "Spec")}("{_spec(family, dims)}")'
        return f"{self._member('typing', 'Annotated')}[{cls}, {spec}]"

    def _known(self, origin: str) -> str | None:
        return next((name for name, bound in self._bound.items() if bound == origin), None)

    def _member(self, module: str, name: str) -> str:
        if known := self._known(f"{module}.{name}"):
            return known
        if name in self._bound:
            return self._attribute(module, name)
        AddImportsVisitor.add_needed_import(self.context, module, name)
        return name

    def _attribute(self, module: str, name: str) -> str:
        if known := self._known(f"{module}.{name}"):
            return known
        if (known := self._known(module)) is None:
            known = f"{module}_" if module in self._bound else module
            alias = None if known == module else known
            AddImportsVisitor.add_needed_import(self.context, module, asname=alias)
        return f"{known}.{name}"


def _spec(family: str, dims: list[str]) -> str:
    return f"{family}[{', '.join(dims)}]"


def _is_optional(parameter: cst.Param) -> bool:
    return isinstance(parameter.default, cst.Name) and parameter.default.value == "None"
