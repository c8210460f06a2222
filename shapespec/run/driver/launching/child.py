"""The dry run of a Python process that the job started."""

from __future__ import annotations

import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NoReturn

from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.report.findings import Finding, Report
from shapespec.report.locations import Location, counting_as_user_code, is_user_file, user_frames_of
from shapespec.run.driver.attempt import gather_ranks, lead_ranks, run_session
from shapespec.run.driver.children import RUN_VARIABLE, SETTINGS
from shapespec.run.driver.launching import slurm
from shapespec.run.driver.launching.cluster import stand_in_for
from shapespec.run.driver.launching.commands import note_not_started, shell_line
from shapespec.run.driver.launching.launch import Launch, LaunchFault, StartsNoJob, World
from shapespec.run.driver.launching.lines import is_launcher, launch_of, program_of
from shapespec.run.driver.launching.search_path import code_of, find_program, is_our_python
from shapespec.run.driver.options import Job, RunOptions
from shapespec.run.driver.scripts import prepare_job, with_all_devices, with_rules
from shapespec.run.isolation import journal
from shapespec.run.isolation.policy import Policy
from shapespec.run.isolation.progress import Heartbeat
from shapespec.run.kernel import processes
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session, StopRun, diagnosis_of
from shapespec.run.ranks.imports import imports_of_script
from shapespec.run.ranks.merging import never_met
from shapespec.run.ranks.outcomes import RankOutcome, outcome_of, post_child_outcome
from shapespec.run.skipping import unreached
from shapespec.run.skipping.reach import with_probes


def run_child(words: Sequence[str]) -> NoReturn:
    """`words` is the command line after `python` and its options."""
    settings = json.loads(os.environ[RUN_VARIABLE])
    ((policy, options),) = journal.read(settings["folder"], SETTINGS)
    journal.Journal(policy.folder).add("child", os.getpid(), settings["starter"])
    options = replace(options, gpus=slurm.gpus_of_this_node() or options.gpus)
    target, arguments = program_of(words or ["-"])
    line = Location(*settings["line"]) if settings["line"][0] else shell_line(policy.folder)
    try:
        launch = _launch_of(target, arguments, options.gpus)
        if launch is None:
            outcome, status = _run_alone(target, arguments, options, policy)
        else:
            outcome = _run_ranks(launch, options, policy)
            status = int(outcome.ended_early)
    except LaunchFault as error:
        outcome, status = _refused(Finding("error", "collective-mismatch", str(error))), 1
    except ShapeSpecError as error:
        outcome, status = _refused(Finding("warning", "unsupported", str(error))), 1
    report = outcome.report
    report.findings = [
        f if f.file else replace(f, file=line.file, line=line.line) for f in report.findings
    ]
    post_child_outcome(policy.folder, outcome)
    processes.leave(status)


def _refused(finding: Finding) -> RankOutcome:
    return RankOutcome(0, Report([finding]), ended_early=True)


def _launch_of(target: str, arguments: Sequence[str], gpus: int | None) -> Launch | None:
    """None unless it starts ranks that can run in this Python."""
    if target == "srun" and is_our_python(find_program("python") or "python"):
        launch = launch_of(target, arguments)
        return None if launch.is_program else launch
    if not is_launcher(target):
        return None
    try:
        launch = launch_of(target, arguments, None if slurm.gpus_of_this_node() else gpus)
    except StartsNoJob:
        return None
    if launch.world is not None and "SLURM_JOB_NUM_NODES" in os.environ:
        slurm.require_nodes(launch.world, int(os.environ["SLURM_JOB_NUM_NODES"]))
        copies = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) // len(launch.world.nodes)
        world = slurm.with_gpus(launch.world, slurm.gpus_of_this_node())
        launch = replace(launch, world=replace(world, copies=copies or 1))
    return launch


def _run_ranks(launch: Launch, options: RunOptions, policy: Policy) -> RankOutcome:
    record, line = journal.Journal(policy.folder), [launch.target, *launch.arguments]
    node = launch.world.node if launch.world else 0
    with record.locked():
        earlier = journal.entries_of(policy.folder, "launched")
        record.add("launched", line, node)
    if any(each == line and other != node for each, other in earlier):
        return RankOutcome(0, Report())  # another node's launcher has run this one's ranks too
    with Patches() as patches:
        job = prepare_job(launch, options, patches)
        if job.world.size == 1:
            options = replace(options, only_ranks=None)
        os.mkdir(folder := os.path.join(policy.folder, f"job-{os.getpid()}"))
        lead_ranks(job, options, policy, folder)
        report = gather_ranks(job, options, folder, 0.0)
    stopped = any(each.stopped for each in journal.read_all(folder, "rank-"))
    steps, has_failed = report.details.get("steps", 0), report.status != "ok"
    return RankOutcome(0, report, steps=steps, stopped=stopped, ended_early=has_failed)


def _run_alone(
    target: str, arguments: Sequence[str], options: RunOptions, policy: Policy
) -> tuple[RankOutcome, int]:
    """Its outcome, and its exit status."""
    world = with_all_devices(World(gpus=options.gpus), lambda: imports_of_script(target))
    session = options.new_session(0, world)
    Heartbeat(session, policy.folder, None)
    if (stand_in := stand_in_for(target, arguments)) is not None:
        program = _Program(session, lambda: sys.exit(stand_in(session, arguments)))
    else:
        program = _Program(session, _starter(target, arguments), is_inline=target.startswith("-c"))
        if not target.startswith("-") and not os.path.exists(target):
            note_not_started(policy.folder)
        path = _file_of(target)
        program.is_installed = path is not None and not is_user_file(os.path.abspath(path))
        for root in code_of(path) if path is not None else ():
            session.patches.enter_context(counting_as_user_code(root))
    job = Job(with_rules(program.run, options.rules))
    run_session(job, session, options, policy, is_own_process=True, is_child=True)
    if program.is_installed and not session.budget.ops:  # it was a mere helper
        session.report.details.pop(unreached.KEY, None)
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    is_apart = tasks > 1 and not session.has_joined and "jax" not in sys.modules
    if is_apart and session.budget.steps and session.report.status == "ok":
        session.report.findings.append(never_met(tasks, "tasks"))
    return outcome_of(session), program.status


class _Program:
    """It ends as it would really. A helper's failure is for its parent to judge."""

    def __init__(
        self, session: Session, start: Callable[[], object], *, is_inline: bool = False
    ) -> None:
        self.status = 0
        self.is_installed = False  # such a command is a mere helper, unless it loads a framework
        self._session, self._start, self._is_inline = session, start, is_inline

    def run(self) -> None:
        try:
            self._start()
        except (StopRun, UsageError):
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
        is_own &= not self.is_installed or "torch" in sys.modules or "jax" in sys.modules
        return is_own or diagnosis_of(error) is not None


def _file_of(target: str) -> str | None:
    """A script, or a file of the package that `-m` names, unless that is a part of Python."""
    if not target.startswith("-m "):
        return target if os.path.isfile(target) else None
    package = target[3:].partition(".")[0]
    spec = PathFinder.find_spec(package, [os.getcwd(), *sys.path])
    is_ours = package in ("torch", "jax", "numpy", "shapespec", *sys.stdlib_module_names)
    return None if spec is None or is_ours else spec.origin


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
