"""Everything that `shapespec check` looks at."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from shapespec.contracts.building import CannotBuildError
from shapespec.core.errors import UsageError
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, counting_as_user_code, display_path, is_user_file
from shapespec.report.settings import Settings, load_settings
from shapespec.report.silencing import without_silenced
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.network.hosts import read_hosts
from shapespec.run.isolation.outside import guard_network
from shapespec.run.isolation.programs import Programs
from shapespec.run.kernel.session import Session
from shapespec.static.budget import Allowance
from shapespec.static.failures import finding_for
from shapespec.static.given import Factories
from shapespec.static.importing import Workspace
from shapespec.static.outcomes import Outcome
from shapespec.static.pipelines import Pipelines, key_of
from shapespec.static.recipes import Observed
from shapespec.static.sources import Survey, forget_packages, package_root, python_files
from shapespec.static.subjects import Supplies
from shapespec.static.targets import NO_BODY, Target, contract_in, find_targets
from shapespec.static.verdicts import check_target

_NOTHING = "annotate a function with Spec, or name a loader or a script in [tool.shapespec]"


class Check(NamedTuple):
    name: str
    location: Location
    run: Callable[[], Outcome]
    is_of_function: bool = False  # and so changes nothing that another check reads


class Project:
    def __init__(self, paths: Sequence[Path], *, update: bool = False) -> None:
        self.settings = settings = _settings_for(paths)
        if update and not (settings.loaders or settings.scripts or self._has_lock()):
            raise UsageError("there is nothing to lock: [tool.shapespec] names no loader or script")
        contract_in.cache_clear()
        forget_packages()
        self.pipelines = Pipelines(settings, update=update)
        self._whole = not paths or update or any(map(self._holds_root, paths))
        self._paths = list(paths) or [settings.root / path for path in settings.paths] or [Path()]
        self._files = python_files(self._paths, settings.root, settings.exclude)
        self._search = [settings.root, settings.root / "src", Path.cwd()]
        self._workspaces: dict[Path, Workspace] = {}

    def checks(self) -> Iterator[Check]:
        """Imports each file that may hold a contract."""
        survey = Survey(self._search)
        for file, named in self._files.items():
            if survey.may_have_contracts(file, named=named):
                yield from self._checks_in(file, survey)
        for pipeline in self.pipelines.all if self._whole else self.pipelines.under(self._paths):
            run = functools.partial(self.pipelines.check, pipeline)
            yield Check(key_of(pipeline), Location(str(self.settings.file)), run)
        if self._whole and (leftovers := self.pipelines.check_leftovers()):
            at = Location(str(self.pipelines.file))
            yield _settled(
                Outcome("lock file", at, "failed", "stale entries", leftovers, functions=0)
            )

    def reportable(self, findings: Sequence[Finding]) -> list[Finding]:
        """The findings without repeats: a fault in a function also fails its callers."""
        first: dict[object, Finding] = {}
        for finding in without_silenced(findings, self.settings.ignore):
            first.setdefault((finding.code, finding.file, finding.line or finding.message), finding)
        return list(first.values())

    def _checks_in(self, file: Path, survey: Survey) -> Iterator[Check]:
        name = f"import {display_path(str(file))}"
        if self.pipelines.starts_on_import(file):
            reason = 'importing it would train; add `if __name__ == "__main__":`'
            count = survey.count_annotated(file)
            yield _settled(Outcome(name, Location(str(file)), "skipped", reason, functions=count))
            return
        try:
            with self._entered(file) as workspace:
                targets = find_targets(workspace.load(file), file, survey)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also `sys.exit()`, and pytest's skip of a whole module
            finding = finding_for(error, Location(str(file)))
            reason = finding.message.partition("\n")[0]
            outcome = Outcome(name, Location(str(file)), "skipped", reason, [finding])
            outcome.functions, outcome.is_import = survey.count_annotated(file), True
            if type(error).__name__ == "Skipped":
                outcome.findings = []
            elif finding.severity == "error":
                outcome.status = "failed"
            yield _settled(outcome)
            return
        for target in targets:
            run = functools.partial(self._run, target, file)
            yield Check(target.name, target.location, run, is_of_function=True)

    def _run(self, target: Target, file: Path) -> Outcome:
        recipes = self.pipelines.recipes()
        with self._entered(file) as workspace:
            load = functools.partial(self._load, workspace)
            factories = Factories(self.settings.root, load)
            supplies = Supplies(self.settings.given, factories, Observed(recipes, load))
            allowance = Allowance(self.settings.max_seconds, self.settings.max_memory)
            outcome = check_target(target, supplies, allowance)
        outcome.functions = int(target.skip != NO_BODY)
        return outcome

    def _load(self, workspace: Workspace, file: Path) -> ModuleType:
        """Beside the checked module, so that both mean the same by a class."""
        if self.pipelines.starts_on_import(file):
            raise CannotBuildError(f"importing {display_path(str(file))} would train")
        return workspace.load_beside(file, package_root(file))

    @contextlib.contextmanager
    def _entered(self, file: Path) -> Iterator[Workspace]:
        root = package_root(file)
        workspace = self._workspaces.setdefault(
            root, Workspace(root, self._search, self.settings.stubs)
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(workspace.entered())
            session = Session()
            stack.enter_context(session.patches)
            # A function may save or send what it computes.
            files_of(session, "python", read_hosts(self.settings.allow_hosts))
            guard_network(session)
            Programs(session).confine_all()
            if not is_user_file(str(file)):
                stack.enter_context(counting_as_user_code(str(file)))
            yield workspace

    def _has_lock(self) -> bool:
        return (self.settings.root / self.settings.lock).exists()

    def _holds_root(self, path: Path) -> bool:
        return self.settings.root.is_relative_to(path.resolve())


def nothing_checked(*, skipped: bool) -> Finding:
    help = (
        "say what is missing with @checked(given={...}), or in the settings"
        if skipped
        else _NOTHING
    )
    return Finding("warning", "nothing-checked", "nothing was checked", help=help)


def _settings_for(paths: Sequence[Path]) -> Settings:
    """The working directory's settings, unless the first path lies outside that project."""
    own = load_settings()
    if not paths or (own.file and paths[0].resolve().is_relative_to(own.root)):
        return own
    return load_settings(paths[0] if paths[0].is_dir() else paths[0].parent)


def _settled(outcome: Outcome) -> Check:
    return Check(outcome.name, outcome.location, lambda: outcome)
