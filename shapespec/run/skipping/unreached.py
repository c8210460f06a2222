"""The blocks of the user's files that never ran, and which of them would touch tensors."""

from __future__ import annotations

import ast
import copy
import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from shapespec.report.findings import Report
from shapespec.report.locations import Location
from shapespec.report.text import plural
from shapespec.run.job import frames, loops
from shapespec.run.job.following import Following
from shapespec.run.job.probes import CodeBlock, Probes
from shapespec.run.job.rewriting import Function

KEY = "blocks"  # in a report's details, from a session to `publish`

_FRAMEWORKS = ("torch", "jax", "jaxlib")
_MAX_SHOWN = 5
_MAX_TEXT = 60


class Unreached(NamedTuple):
    line: int
    end_line: int
    column: int
    is_refusal: bool
    is_open: bool  # whether a skipped step might have led to it
    distance: tuple[bool, ...]  # from the training loop; see `find`
    tensors: set[str]  # the job's names for them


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
    unrun: dict[str, list[tuple[CodeBlock, Probes | None]]] = {}
    entered: dict[str, set[ast.stmt]] = {}  # a function may have been given probes more than once
    called: set[str] = set()
    for probes, extents in following.extents.items():
        blocks, reached = unrun.setdefault(probes.file, []), entered.setdefault(probes.file, set())
        for block, has_run in zip(probes.blocks, probes.ran[:], strict=False):
            if has_run:
                reached.add(block.statements[0])
                called.update([probes.file] * block.opens_function)
            elif any(_begins_within(block.statements[0], lines) for lines in extents):
                blocks.append((block, probes))
    for file, blocks in unrun.items():
        blocks[:] = [each for each in blocks if each[0].statements[0] not in entered[file]]
    for name, at in given_up:
        if name in unrun and (path := loops.statements_around(name, at or 0)[1:]):
            unrun[name].append((CodeBlock([path[-1]], False), None))  # type: ignore[list-item]

    def described(file: str, block: CodeBlock, probes: Probes | None) -> Unreached:
        first, last = block.statements[0], block.statements[-1]
        is_refusal = block.is_handler or isinstance(first, ast.Raise)
        is_open = probes is not None and not is_refusal and _is_open(block, probes, unforeseen)
        distance = file not in loop_files, file not in called, block.opens_function
        place = first.lineno, last.end_lineno or first.lineno, first.col_offset
        return Unreached(*place, is_refusal, is_open, distance, tensors)

    return {
        file: _outermost(described(file, *each) for each in blocks)
        for file, blocks in unrun.items()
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
    start = (getattr(first, "decorator_list", None) or [first])[0].lineno
    return start in lines and not (isinstance(first, Function) and start == lines.start)


def _mattering(blocks: Iterable[tuple[str, Unreached]]) -> Iterator[str]:
    """A line of text for each that would touch tensors."""
    for file, block in blocks:
        tree = loops.parse_file(file)
        statements = [] if block.is_refusal else _statements_of(block, tree)
        nodes = [node for each in statements for node in ast.walk(each)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        if any(isinstance(node, ast.Call) for node in nodes) and (
            names & block.tensors or names & _names_of_framework(tree, frozenset(block.tensors))
        ):
            head = copy.copy(statements[0])
            if isinstance(head, Function | ast.ClassDef | ast.If | ast.For | ast.While | ast.With):
                head.body = []  # only its first line is shown
            text = ast.unparse(head).partition("\n")[0]
            text = text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."
            yield f"{Location(file, block.line).up_to(block.end_line)}: {text}"


def _statements_of(block: Unreached, owner: ast.AST) -> list[ast.stmt]:
    start, found = (block.line, block.column), list[ast.stmt]()
    for node in ast.iter_child_nodes(owner):
        if isinstance(node, ast.stmt) and (node.lineno, node.col_offset) >= start:
            found += [node] * (node.lineno <= block.end_line)
        elif not isinstance(node, ast.expr) and getattr(node, "end_lineno", math.inf) >= block.line:
            found += _statements_of(block, node)
    return found


@lru_cache(maxsize=8)
def _names_of_framework(tree: ast.Module, tensors: frozenset[str]) -> set[str]:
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
    """`others` are outermost ones, in order."""
    place = bisect_right(others, block.line, key=lambda each: each.line)
    return place > 0 and block.end_line <= others[place - 1].end_line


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
    blocks.sort(key=lambda each: (each[1].distance, each[1].line - each[1].end_line))
    lines = list(islice(_mattering(blocks), _MAX_SHOWN))
    if lines and (more := len(blocks) - len(lines)):
        lines.append(f"and {plural(more, 'more block')}, which --json lists")
    report.sections["not reached"] = lines
