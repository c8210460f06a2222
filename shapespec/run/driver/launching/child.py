"""The dry run of a Python process that the job started."""

from __future__ import annotations

import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import NoReturn

from shapespec.core.errors import ShapeSpecError
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, user_frames_of
from shapespec.run.driver.attempt import gather_ranks, lead_ranks, run_session
from shapespec.run.driver.children import RUN_VARIABLE, SETTINGS
from shapespec.run.driver.launching.launch import World
from shapespec.run.driver.launching.lines import is_launcher, launch_of, program_of
from shapespec.run.driver.options import Job
from shapespec.run.driver.scripts import prepare_job, with_rules
from shapespec.run.isolation import journal
from shapespec.run.isolation.progress import Heartbeat
from shapespec.run.kernel import processes
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session, StopRun, diagnosis_of
from shapespec.run.ranks.outcomes import Outcome, outcome_of, post_child_outcome
from shapespec.run.skipping.reach import with_probes


def run_child(words: Sequence[str]) -> NoReturn:
    """`words` is the command line after `python` and its options."""
    settings = json.loads(os.environ[RUN_VARIABLE])
    ((policy, options),) = journal.read(settings["folder"], SETTINGS)
    journal.Journal(policy.folder).add("child", os.getpid(), settings["starter"])
    target, arguments = program_of(words or ["-"])
    line = Location(*settings["line"])
    if is_launcher(target):
        try:
            with Patches() as patches:
                launch = launch_of(target, arguments)
                job = prepare_job(launch, options, patches)
                os.mkdir(folder := os.path.join(policy.folder, f"job-{os.getpid()}"))
                lead_ranks(job, options, policy, folder)
                report = gather_ranks(job, options, folder, 0.0)
                stopped = any(each.stopped for each in journal.read_all(folder, "rank-"))
        except ShapeSpecError as error:
            report, stopped = Report([Finding("warning", "unsupported", str(error), *line)]), False
        steps, has_failed = report.details.get("steps", 0), report.status != "ok"
        outcome = Outcome(0, report, steps=steps, stopped=stopped, ended_early=has_failed)
        post_child_outcome(policy.folder, outcome)
        processes.leave(int(has_failed))
    session = options.new_session(0, World())
    Heartbeat(session, policy.folder, None)
    program = _Program(session, _starter(target, arguments), is_inline=target.startswith("-c"))
    try:
        run_session(
            Job(with_rules(program.run, options.rules)),
            session,
            options,
            policy,
            is_own_process=True,
            is_child=True,
        )
    except ShapeSpecError as error:
        session.add("warning", "unsupported", str(error))
        program.status = 1
    report = session.report
    report.findings = [
        f if f.file else replace(f, file=line.file, line=line.line) for f in report.findings
    ]
    post_child_outcome(policy.folder, outcome_of(session))
    processes.leave(program.status)


class _Program:
    """It ends as it would really. A helper's failure is for its parent to judge."""

    def __init__(self, session: Session, start: Callable[[], object], *, is_inline: bool) -> None:
        self.status = 0
        self._session, self._start, self._is_inline = session, start, is_inline

    def run(self) -> None:
        try:
            self._start()
        except StopRun:
            raise
        except SystemExit as error:
            self.status = error.code if isinstance(error.code, int) else int(error.code is not None)
            if not isinstance(error.code, int | None):
                print(error.code, file=sys.stderr)
            is_fault = self._session.budget.ops or self._is_fault(error.__context__)
            if is_fault and not self._session.raised:
                raise
        except BaseException as error:
            self.status = 1
            traceback.print_exc()
            if self._session.budget.ops or self._is_fault(error):
                raise

    def _is_fault(self, error: BaseException | None) -> bool:
        if not isinstance(error, Exception):
            return False
        is_probe = isinstance(error, ImportError)  # as in `python -c "import optional"`
        is_own = bool(user_frames_of(error)) or (self._is_inline and not is_probe)
        return is_own or diagnosis_of(error) is not None


def _starter(target: str, arguments: Sequence[str]) -> Callable[[], object]:
    """As the interpreter itself starts a command, a module, a script or its input."""
    kind, _, rest = target.partition(" ")
    is_file = kind not in ("-c", "-m", "-")
    first = os.path.dirname(os.path.realpath(target)) if is_file else os.getcwd() * (kind == "-m")
    if not sys.flags.safe_path:
        sys.path.insert(0, first)
    sys.argv = [target if is_file else kind, *arguments]
    sys.modules["__main__"] = main = ModuleType("__main__")

    def start() -> None:
        if kind == "-m":
            runpy.run_module(rest, run_name="__main__", alter_sys=True)
        elif not is_file:
            name, source = ("<string>", rest) if kind == "-c" else ("<stdin>", sys.stdin.read())
            exec(compile(source, name, "exec", dont_inherit=True), vars(main))
        elif os.path.isdir(target) or target.endswith((".pyz", ".zip", ".pyc")):
            runpy.run_path(target, run_name="__main__")
        else:
            main.__file__ = os.path.abspath(target)
            with open(target, "rb") as file:
                code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
            exec(with_probes(code), vars(main))

    return start
