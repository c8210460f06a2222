"""What `shapes --annotate` changes in a project, such that `shapespec check` then passes."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from os.path import relpath
from pathlib import Path
from typing import Any

from shapespec.core.errors import UsageError
from shapespec.report.locations import display_path
from shapespec.report.settings import load_settings
from shapespec.static.annotating import Change, Function, changes_for
from shapespec.static.given import GivenError
from shapespec.static.given_tables import with_tables
from shapespec.static.project import Check, Project
from shapespec.static.sources import has_main_guard, parse

_Name = tuple[str, str]  # a function's file and qualified name
_MAX_ROUNDS = 8
_SHORT = 7  # a length that is within most limits, and that no width or count of heads shares
_UNGUARDED = '`check` would run its job; put that under `if __name__ == "__main__":`'


class _Sizes(IntEnum):
    """What the settings say of a function's dims, from the least to the most."""

    FREE = 0
    SHORT = 1  # those of the run, with a shorter length
    AS_RUN = 2


@dataclass
class Adoption:
    functions: list[Function]
    left_out: dict[str, str] = field(default_factory=dict)  # files and functions, with the reason
    fixed: Counter[_Name] = field(default_factory=Counter)  # see `_Sizes`

    def __post_init__(self) -> None:
        trees = filter(None, map(parse, {Path(each["file"]) for each in self.functions}))
        constants = (n.value for tree in trees for n in ast.walk(tree) if type(n) is ast.Constant)
        self._words = {each for each in constants if type(each) is str}
        scripts = {Path(each["file"]) for each in self.functions if each["is_in_script"]}
        unguarded = {s for s in scripts if s.suffix == ".py" and not has_main_guard(s)}
        self.functions = [each for each in self.functions if Path(each["file"]) not in unguarded]
        self.left_out |= {display_path(str(script)): _UNGUARDED for script in sorted(unguarded)}

    def changes(self) -> list[Change]:
        changes, settings, tables = changes_for(self.functions), load_settings(), dict[str, Any]()
        safe = {each["file"] for each in self.functions}  # to import
        for each in annotated_by(changes):
            if each["owner"]:
                tables.setdefault(each["owner"], self._public(each["built_with"]))
            objects = {
                name: {"factory": f"{Path(relpath(file, settings.root)).as_posix()}:{cls}"} | plain
                for name, (file, cls, plain) in each["objects"].items()
                if file in safe
            }
            specs = {name: {"spec": spec} for name, spec in each["specs"].items()}
            own = self._public(each["passed"] | objects) | specs | self._sizes_of(each)
            tables.setdefault(each["qualname"], own)
        return [*changes, *filter(None, [with_tables(settings, tables)])]

    def settle(self) -> None:
        """Give sizes to a function that fails the check, and if none helps, leave it alone."""
        for _ in range(_MAX_ROUNDS):
            changes = self.changes()
            with _written_for_a_while(changes):
                failures = _failures(changes)
            if not failures:
                return
            # A callee that lacks its sizes also fails its callers.
            if unfixed := [name for name in failures if self.fixed[name] < _Sizes.AS_RUN]:
                self.fixed.update(unfixed)
                continue
            self.functions = [each for each in self.functions if _name(each) not in failures]
            for name, reason in failures.items():
                del self.fixed[name]
                self.left_out[name[1]] = reason

    def _public(self, table: dict[str, Any]) -> dict[str, Any]:
        """Without the words that the source lacks, since those may be secrets."""
        return {
            name: self._public(value) if isinstance(value, dict) else value
            for name, value in table.items()
            if type(value) is not str or value in self._words or name == "factory"
        }

    def _sizes_of(self, function: Function) -> dict[str, int]:
        level = self.fixed[_name(function)]
        sizes = {} if level == _Sizes.FREE else dict(function["sizes"])
        if level == _Sizes.SHORT and "T" in sizes:
            sizes["T"] = min(sizes["T"], _SHORT)
        return sizes


def annotated_by(changes: Iterable[Change]) -> list[Function]:
    return [each for change in changes for each in change.functions]


def write(changes: Iterable[Change]) -> None:
    for change in changes:
        try:
            Path(change.file).write_bytes(change.after)
        except OSError as error:
            raise UsageError(f"can't write {change.file}: {error.strerror}") from None


@contextmanager
def _written_for_a_while(changes: Sequence[Change]) -> Iterator[None]:
    new = [Path(change.file) for change in changes if not Path(change.file).exists()]
    done: list[Change] = []
    try:
        for change in changes:
            write([change])
            done.append(change._replace(after=change.before))
        yield
    finally:
        write(done)
        for file in new:
            file.unlink(missing_ok=True)


def _failures(changes: Sequence[Change]) -> dict[_Name, str]:
    ours, failures = set(map(_name, annotated_by(changes))), dict[_Name, str]()
    for check in Project(sorted({Path(file) for file, _ in ours})).checks() if ours else ():
        # A check that is of no function is the file's import.
        in_file = {name for name in ours if name[0] == check.location.file}
        names = in_file & {(check.location.file, check.name)} if check.is_of_function else in_file
        if names and (reason := _failure_of(check)):
            failures |= dict.fromkeys(names, reason.partition("\n")[0])
    return failures


def _failure_of(check: Check) -> str | None:
    try:
        outcome = check.run()
    except GivenError as error:
        return str(error)
    return outcome.findings[0].message if outcome.findings and outcome.status != "checked" else None


def _name(function: Function) -> _Name:
    return str(Path(function["file"]).resolve()), function["qualname"]
