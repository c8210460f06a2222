"""The blocks of the user's files that never ran, and which of them would touch tensors."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from shapespec.report.findings import Report
from shapespec.report.locations import Location
from shapespec.report.text import plural
from shapespec.run.job import frames, loops
from shapespec.run.job.following import Following
from shapespec.run.job.rewriting import CodeBlock, Function, Probes

KEY = "blocks"  # in a report's details, from a session to `publish`

_FRAMEWORKS = ("torch", "jax", "jaxlib")
_MAX_SHOWN = 5
_MAX_TEXT = 60


class Unreached(NamedTuple):
    line: int
    end_line: int
    matters: bool
    text: str
    is_open: bool  # whether a skipped step might have led to it
    distance: tuple[bool, ...] = ()  # from the training loop; see `find`


Files = dict[str, list[Unreached]]  # each file that was followed


def names_of_tensors() -> set[str]:
    """The running code's variables that hold an array, or a module or object of a framework."""
    found = set()
    for frame in frames.user_frames():
        for name, value in frames.variables(frame).items():
            kinds = type(value).__mro__
            modules = [str(kind.__module__) for kind in kinds]
            modules += [value.__name__] if kinds[0] is type(ast) else []
            is_array = hasattr(kinds[0], "shape") and kinds[0].__module__ != "numpy"
            holds = hasattr(kinds[0], "state_dict") or hasattr(kinds[0], "apply_gradients")
            if is_array or holds or any(m.partition(".")[0] in _FRAMEWORKS for m in modules):
                found.add(name)
    return found


def find(
    following: Following,
    tensors: set[str],
    given_up: Iterable[Location] = (),
    unforeseen: Collection[Location] = (),
    loop_files: Collection[str] = (),
) -> Files:
    """`given_up` has the lines at which the run could not go on, and `unforeseen` those of tests
    that a skipped step might have turned.

    Nearest to the job are the blocks in `loop_files`, then those in files of which a function ran.
    In each, a branch that was not taken comes before a function that was never called.
    """
    open_branches: set[ast.stmt] = set()
    found: dict[str, list[CodeBlock]] = {}
    entered: dict[str, set[ast.stmt]] = {}  # a function may have been given probes more than once
    for probes, extents in following.extents.items():
        blocks, reached = found.setdefault(probes.file, []), entered.setdefault(probes.file, set())
        for number, block in enumerate(probes.blocks):
            if probes.ran[number]:
                reached.add(block.statements[0])
            elif any(_begins_within(block.statements[0], lines) for lines in extents):
                blocks.append(block)
                if _is_open(block, probes, unforeseen):
                    open_branches.add(block.statements[0])
    for file, blocks in found.items():
        blocks[:] = [each for each in blocks if each[0][0] not in entered[file]]
    for name, at in given_up:
        if name in found and (path := loops.statements_around(name, at or 0)[1:]):
            found[name].append(CodeBlock([path[-1]], False))  # type: ignore[list-item]
    files: Files = {}
    for file, blocks in found.items():
        bodies = _first_lines_of_functions(file) if blocks else set()
        is_idle = not any(first.lineno in bodies for first in entered[file])
        files[file] = [
            each._replace(distance=(file not in loop_files, is_idle, each.line in bodies))
            for each in _described(file, blocks, tensors, open_branches)
        ]
    return files


def _first_lines_of_functions(file: str) -> set[int]:
    """Of their bodies, after any docstring."""
    functions = (node for node in ast.walk(loops.parse_file(file)) if isinstance(node, Function))
    return {
        first.lineno
        for node in functions
        for first in node.body[ast.get_docstring(node, False) is not None :][:1]
    }


def _is_open(block: CodeBlock, probes: Probes, unforeseen: Collection[Location]) -> bool:
    if block.guard is None or block.before is None or probes.ran[block.before] != 1:
        return False
    parts = [node for node in ast.walk(block.guard) if isinstance(node, ast.expr)]
    return any(
        isinstance(node, ast.Call) or Location(probes.file, node.lineno) in unforeseen
        for node in parts
    )


def _begins_within(first: ast.stmt, lines: range) -> bool:
    """In the function on these lines, and not with it."""
    start = min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))
    return start in lines and not (isinstance(first, Function) and start == lines.start)


def _described(
    file: str, blocks: list[CodeBlock], tensors: set[str], open_branches: set[ast.stmt]
) -> Iterator[Unreached]:
    telling = tensors | _names_of_framework(loops.parse_file(file), tensors) if blocks else tensors
    end = 0
    for statements, is_handler, *_ in sorted(
        blocks, key=lambda b: (b[0][0].lineno, -_end_of(b[0]))
    ):
        if end >= (end := max(end, _end_of(statements))):  # most lie within another
            continue
        first, nodes = statements[0], [node for s in statements for node in ast.walk(s)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        does_work = any(isinstance(node, ast.Call) for node in nodes)
        is_refusal = is_handler or isinstance(first, ast.Raise)
        head = copy.copy(first)
        if isinstance(head, Function | ast.ClassDef | ast.If | ast.For | ast.While | ast.With):
            head.body = []  # only its first line is shown
        text = ast.unparse(head).partition("\n")[0]
        text = text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."
        matters = does_work and not is_refusal and not names.isdisjoint(telling)
        yield Unreached(first.lineno, end, matters, text, first in open_branches and not is_refusal)


def _end_of(statements: list[ast.stmt]) -> int:
    return statements[-1].end_lineno or statements[0].lineno


def _names_of_framework(tree: ast.Module, tensors: set[str]) -> set[str]:
    """What a file imports from a framework, and its functions that use such names."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                source = getattr(node, "module", None) or alias.name
                if source.partition(".")[0] in _FRAMEWORKS:
                    names.add(alias.asname or alias.name.partition(".")[0])
    functions = (node for node in tree.body if isinstance(node, Function))
    return names | {each.name for each in functions if loops.names_in(each) & (names | tensors)}


def _outermost(blocks: Iterable[Unreached]) -> list[Unreached]:
    kept: list[Unreached] = []
    for block in sorted(blocks, key=lambda each: (each.line, -each.end_line)):
        if not kept or block.end_line > kept[-1].end_line:
            kept.append(block)
    return kept


def common(reports: Sequence[Report]) -> Files:
    """What none of a job's processes has reached."""
    merged: Files = {}
    for report in reports:
        for file, blocks in report.details.get(KEY, {}).items():
            other = merged.get(file, blocks)
            both = [b for b in blocks if _is_inside(b, other)]
            merged[file] = _outermost(both + [b for b in other if _is_inside(b, blocks)])
    return merged


def _is_inside(block: Unreached, others: list[Unreached]) -> bool:
    return any(each.line <= block.line and block.end_line <= each.end_line for each in others)


def has_open_branch(report: Report) -> bool:
    """Whether a skipped step might have taken a branch that never ran."""
    files: Files = report.details.get(KEY, {})
    return any(block.is_open for blocks in files.values() for block in blocks)


def publish(report: Report) -> None:
    files: Files = report.details.pop(KEY, {})
    blocks = [(file, block) for file, each in files.items() for block in each]
    blocks.sort(key=lambda each: each[1].distance)
    report.details["unreached"] = [
        {"file": file, "line": block.line, "end_line": block.end_line} for file, block in blocks
    ]
    if report.status != "ok":  # all that follows an error is unreached
        return
    mattering = [(file, block) for file, block in blocks if block.matters]
    mattering.sort(key=lambda each: (each[1].distance, each[1].line - each[1].end_line))
    lines = [
        f"{Location(file, block.line).up_to(block.end_line)}: {block.text}"
        for file, block in mattering[:_MAX_SHOWN]
    ]
    if lines and (more := len(blocks) - len(lines)):
        lines.append(f"and {plural(more, 'more block')}, which --json lists")
    report.sections["not reached"] = lines
