"""Tracing the configured loaders and scripts, and comparing their batches with the lock."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shapespec.contracts.transforms import diff_lines
from shapespec.core.errors import UsageError
from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, display_path
from shapespec.report.settings import Loader, Script, Settings, did_you_mean
from shapespec.report.text import plural
from shapespec.run.driver.scripts import run_script
from shapespec.run.job.recipes import KEY as RECIPES
from shapespec.run.job.recipes import Recipes
from shapespec.run.loaders.trace import trace_loader
from shapespec.static.failures import finding_for
from shapespec.static.importing import Workspace
from shapespec.static.lock import Batches, line_of, read_lock, write_lock
from shapespec.static.outcomes import Outcome
from shapespec.static.sources import has_main_guard, package_root

Pipeline = Loader | Script

_UPDATE = "if the change is meant, run `shapespec check --update` and commit the lock file"
_PYTEST_FLAGS = (
    *("-o", "addopts="),  # the project's own might start workers, or stop at the first failure
    *("-p", "shapespec.static.pytest_examples", "-p", "no:cacheprovider"),
    *("-qq", "--tb=no", "-rN", "-W", "ignore", "--continue-on-collection-errors"),
)
_TESTS_SECONDS = 600


class Pipelines:
    """Checks the configured pipelines. A damaged lock stops it first, and is left unchanged."""

    def __init__(self, settings: Settings, *, update: bool = False) -> None:
        self.settings, self.update = settings, update
        self.all: list[Pipeline] = [*settings.loaders, *settings.scripts]
        self.file = settings.root / settings.lock
        self._locked = read_lock(self.file)
        self._updated = dict(self._locked)
        self.changes: list[str] = []
        self._reports: dict[Script, Report] = {}

    def under(self, paths: Sequence[Path]) -> list[Pipeline]:
        """The pipelines whose file, or else whose project, is inside one of the paths."""
        homes = {p: self._source_file(p) or self.settings.root for p in self.all}
        return [
            p for p in self.all if any(homes[p].is_relative_to(path.resolve()) for path in paths)
        ]

    def starts_on_import(self, file: Path) -> bool:
        """Whether the file is a configured script that has no `__main__` guard."""
        whole = (script for script in self.settings.scripts if script.source.endswith(".py"))
        return file in map(self._source_file, whole) and not has_main_guard(file)

    def check(self, pipeline: Pipeline) -> Outcome:
        name = key_of(pipeline)
        source = self._source_file(pipeline)
        outcome = Outcome(
            name, Location(str(source or self.settings.file)), "checked", "", functions=0
        )
        if source is not None and not source.is_file():
            raise UsageError(f"{self.settings.file}: the {name} names {source}, which is no file")
        with contextlib.chdir(self.settings.root), contextlib.redirect_stdout(sys.stderr):
            if isinstance(pipeline, Loader):
                batches = self._trace_loader(pipeline, source, outcome)
            else:
                batches = self._run_script(pipeline, outcome)
        if undecided := [f for f in outcome.findings if f.code in INCONCLUSIVE]:
            outcome.status, outcome.detail = "skipped", undecided[0].message.partition("\n")[0]
        if not _has_errors(outcome.findings) and not undecided:
            outcome.detail = plural(len(batches), "batch spec")
            outcome.findings += self._compare(batches, [k for k in self._locked if _is_of(k, name)])
        if _has_errors(outcome.findings):
            outcome.status, outcome.detail = "failed", "see above"
        return outcome

    def recipes(self) -> list[Recipes]:
        """What the scripts build. Their runs also serve their own checks."""
        runnable = [s for s in self.settings.scripts if (self._source_file(s) or Path()).exists()]
        with contextlib.chdir(self.settings.root), contextlib.redirect_stdout(sys.stderr):
            reports = [self._report_of(script, notes_recipes=True) for script in runnable]
            reports += [self._of_tests] if self.settings.tests else []
        return [report.details[RECIPES] for report in reports if RECIPES in report.details]

    @functools.cached_property
    def _of_tests(self) -> Report:
        """A dry run of the project's tests. Its values are drawn, so their verdicts are void."""
        for test in self.settings.tests:
            if not Path(test.partition("::")[0]).exists():
                raise UsageError(f"{self.settings.file}: tests names {test}, which does not exist")
        if find_spec("pytest") is None:
            raise UsageError(
                "the setting `tests` needs pytest; install it with `pip install pytest`"
            )
        words = [*_PYTEST_FLAGS, "--", *self.settings.tests]
        options = {"stubs": self.settings.stubs, "timeout": _TESTS_SECONDS, "late": False}
        return run_script("-m pytest", words, notes_recipes=True, steps=1 << 30, **options)

    def _report_of(self, script: Script, *, notes_recipes: bool) -> Report:
        if script not in self._reports:
            options = {"steps": script.steps, "ranks": script.ranks, "gpu": script.gpu}
            self._reports[script] = run_script(
                script.target, list(script.args), notes_recipes=notes_recipes, **options
            )
        return self._reports[script]

    def check_leftovers(self) -> list[Finding]:
        """Check the lock for entries of pipelines that are no longer configured."""
        names = [key_of(pipeline) for pipeline in self.all]
        return self._compare({}, [k for k in self._locked if not any(_is_of(k, n) for n in names)])

    def save(self) -> None:
        if self._updated != self._locked or (self.all and self.changes):
            write_lock(self.file, self._updated)

    def _compare(self, batches: Batches, locked: Iterable[str]) -> list[Finding]:
        findings = []
        for name in dict.fromkeys([*batches, *locked]):
            old, new = self._locked.get(name), batches.get(name)
            if old == new:
                continue
            lines = diff_lines(old or {}, new or {})
            if self.update:
                self.changes += [f"{name}: {line}" for line in lines]
                self._updated.pop(name, None)
                self._updated |= {} if new is None else {name: new}
                continue
            shown = display_path(str(self.file))
            problem = "has changed" if old is not None else f"is not in {shown}"
            problem = problem if new is not None else f"is in {shown}, but is no longer traced"
            at = Location() if old is None else Location(str(self.file), line_of(self.file, name))
            message = f"the batch of the {name} {problem}"
            findings.append(Finding("error", "lock-drift", message, *at, tuple(lines), _UPDATE))
        return findings

    def _source_file(self, pipeline: Pipeline) -> Path | None:
        target = pipeline.source if isinstance(pipeline, Script) else pipeline.target
        match = re.fullmatch(r"(.*\.py)(:[\w.]+)?", target, re.IGNORECASE)
        if match is None or target.startswith("-m "):
            return None
        return (self.settings.root / match[1]).resolve()

    def _trace_loader(self, loader: Loader, source: Path | None, outcome: Outcome) -> Batches:
        root = self.settings.root
        workspace = Workspace(
            package_root(source) if source else root, [root, root / "src"], self.settings.stubs
        )
        name, _, attribute = loader.target.rpartition(":")
        with workspace.entered():
            try:
                module = workspace.load(source) if source else self._import(name)
                found = functools.reduce(self._attribute, attribute.split("."), module)
                makes_one = isinstance(found, type) or not isinstance(found, Iterable)
                iterable: Any = found() if callable(found) and makes_one else found
                trace = trace_loader(iterable, full=loader.full, progress=False)
            except UsageError:
                raise
            except (Exception, SystemExit) as error:
                outcome.findings.append(finding_for(error, outcome.location))
                return {}
        outcome.findings += [f if f.file else _at(f, outcome.location) for f in trace.findings]
        return {outcome.name: _fields(trace.to_dict())}

    def _run_script(self, script: Script, outcome: Outcome) -> Batches:
        report = self._report_of(script, notes_recipes=False)
        outcome.findings += report.findings
        outcome.assumptions += report.assumptions
        batches: Batches = {}
        for data in report.details.get("loaders", ()):
            # A line number in a name would make every edit above it a drift.
            name = base = f"{outcome.name} / {re.sub(r':[0-9]+', '', data['name'])}"
            while name in batches:
                name = f"{base} #{sum(other.startswith(base) for other in batches) + 1}"
            batches[name] = _fields(data)
        return batches

    def _import(self, name: str) -> object:
        try:
            return importlib.import_module(name)
        except (ModuleNotFoundError, TypeError) as error:
            missing = getattr(error, "name", None)
            if not name.startswith(".") and not f"{name}.".startswith(f"{missing}."):
                raise
            raise UsageError(f"{self.settings.file}: there is no module {name!r}") from None

    def _attribute(self, holder: object, name: str) -> object:
        if not hasattr(holder, name):
            hint = did_you_mean(name, dir(holder))
            label = getattr(holder, "__name__", type(holder).__name__)
            raise UsageError(f"{self.settings.file}: {label} has no {name!r}{hint}")
        return getattr(holder, name)


def key_of(pipeline: Pipeline) -> str:
    return f"{'loader' if isinstance(pipeline, Loader) else 'script'} {pipeline.name}"


def _is_of(entry: str, pipeline: str) -> bool:
    return entry == pipeline or entry.startswith(f"{pipeline} / ")


def _has_errors(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _at(finding: Finding, location: Location) -> Finding:
    return replace(finding, file=location.file, line=location.line)


def _fields(data: dict[str, Any]) -> dict[str, str]:
    """An axis that varies is locked with its greatest size; its least follows the data's length."""

    def bounded(match: re.Match[str]) -> str:
        bounds = data.get("dims", {}).get(match[0])
        return f"{match[0]}<={bounds[1]}" if bounds else match[0]

    fields = {}
    for path, usual in data["spec"].items():
        texts = [usual, *data.get("alternatives", {}).get(path, ())]
        texts.sort(key=lambda text: ("[" not in text, text))  # whichever a shuffle brings first
        name = re.sub(r'^batch(?:\["([^\W\d]\w*)"\]|\.(\w+))', r"\1\2", path)
        fields[name] = re.sub(r"\w+", bounded, " | ".join(texts))
    return fields
