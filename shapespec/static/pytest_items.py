"""The checks of a project as pytest items."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from shapespec.core.errors import UsageError
from shapespec.report.findings import Report
from shapespec.static.project import Check, Project, nothing_checked


class CheckItem(pytest.Item):
    def __init__(self, *, check: Check, project: Project, **options: Any) -> None:
        super().__init__(**options)
        self._check, self._project = check, project
        self.add_marker("shapespec")

    def runtest(self) -> None:
        try:
            outcome = self._check.run()
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        report = Report(self._project.reportable(outcome.findings))
        if report.status != "ok":
            pytest.fail("\n\n".join(map(str, report.findings)), pytrace=False)
        if outcome.status == "skipped":
            pytest.skip(f"{outcome.name}: {outcome.detail}")
        for finding in report.findings:
            self.warn(pytest.PytestWarning(str(finding)))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._check.location.line or 1) - 1, f"shapespec: {self.name}"


class Checks(pytest.Collector):
    def collect(self) -> Iterator[CheckItem]:
        config = self.config
        given = config.args if config.args_source is config.ArgsSource.ARGS else []
        try:
            with contextlib.chdir(config.invocation_params.dir):
                project = Project([Path(arg.partition("::")[0]).resolve() for arg in given])
                checks = list(project.checks())
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        if not checks:
            raise self.CollectError(str(nothing_checked(skipped=False)))
        for check in checks:
            path = Path(check.location.file or config.rootpath)
            nodeid = f"{Path(os.path.relpath(path, config.rootpath)).as_posix()}::{check.name}"
            yield CheckItem.from_parent(
                self, name=check.name, path=path, nodeid=nodeid, check=check, project=project
            )


class Collection:
    """The hooks that are registered only with `--shapespec`."""

    def __init__(self) -> None:
        self._outcomes: Counter[str] = Counter()

    @pytest.hookimpl(wrapper=True)  # before the hooks of `-k`, `-m` and `--last-failed`
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Any:
        items += session.genitems(Checks.from_parent(session, name="shapespec", nodeid="shapespec"))
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.location[2].startswith("shapespec: "):
            self._outcomes[report.outcome] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._only_skips and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._only_skips:
            terminalreporter.write_line(str(nothing_checked(skipped=True)), red=True)

    @property
    def _only_skips(self) -> bool:
        return self._outcomes.keys() == {"skipped"}
