"""One attempt at a job: it runs under the file guard, and what it made up is discarded.

`attempt` can be called again and again, and finds the files each time as a real run would. Our own
command, and any job of several ranks, runs under a supervisor in processes of its own. A job of one
rank that is started from a live process runs in that process.
"""

from __future__ import annotations

import gc
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np

from shapespec import analyses, integrations
from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.report.findings import Report
from shapespec.run.axes.line_specs import LineSpecs
from shapespec.run.driver.children import Children
from shapespec.run.driver.launching import commands
from shapespec.run.driver.launching.launch import World
from shapespec.run.driver.options import Job, RunOptions
from shapespec.run.driver.stubs import install_stubs
from shapespec.run.isolation import guard, journal
from shapespec.run.isolation.data import reading
from shapespec.run.isolation.data.missing import MissingData
from shapespec.run.isolation.endings import Ending
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.isolation.machine import hide_real_gpus, install_nvidia_smi
from shapespec.run.isolation.outside import guard_network
from shapespec.run.isolation.policy import Level, Policy
from shapespec.run.isolation.progress import Heartbeat
from shapespec.run.isolation.supervisor import Supervision, supervise
from shapespec.run.job import recipes, seeding
from shapespec.run.job.following import compile_ahead
from shapespec.run.job.verdict import record_error, summary_of
from shapespec.run.kernel import processes
from shapespec.run.kernel.mailbox import ENDED, MAX_TOGETHER, Mailbox
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.rank_lists import chosen_ranks
from shapespec.run.kernel.session import Session, activate
from shapespec.run.kernel.stack import call_with_room
from shapespec.run.loaders import watch
from shapespec.run.ranks import choosing, outcomes
from shapespec.run.ranks.imports import freeze_imports, import_shared, is_jax_job
from shapespec.run.ranks.launch import run_ranks
from shapespec.run.ranks.merging import add_children, merge, never_met
from shapespec.run.skipping import library_loops
from shapespec.run.skipping.jumps import Jumps
from shapespec.run.skipping.reach import Reach
from shapespec.run.values import retries

_FIRST_SEED = 0x5EED0000  # far from those that people choose


def attempt(job: Job, options: RunOptions) -> Report:
    started = time.perf_counter()
    _ranks_of(job, options)  # a wrong choice is refused before anything starts
    levels: tuple[Level, ...] = ("python",) if options.protect_files else ("off",)
    if options.protect_files and options.owns_process and processes.CAN_FORK:
        levels = guard.levels_to_try()
    if options.repeats or not (options.owns_process or _is_one_process(job)):
        # Here, so that the next run needn't. Other libraries must find the stubs as they load.
        import_shared(job.imports(), only_torch=bool(options.stubs))
    is_here = _is_one_process(job) and not (options.owns_process and processes.CAN_FORK)
    policy = guard.new_policy(
        levels[0],
        keep_files=options.keep_files,
        network=guard.network_level(is_supervised=not is_here),
        allowed=options.allowed,
        unreachable=options.unreachable,
        data=options.data,
    )
    if is_here:
        return _attempt_here(job, options, policy)
    os.mkdir(folder := os.path.join(policy.folder, "job"))

    def gather(policy: Policy) -> Report:
        report = gather_ranks(job, options, folder, time.perf_counter() - started)
        add_children(report, outcomes.of_children(policy.folder), journal.read(folder, "rank-0"))
        _judge_command(job, report, policy)
        return report

    lead = partial(lead_ranks, job, options, folder=folder)
    return supervise(
        Supervision(
            policy, levels, lead, gather, options.started, options.timeout, options.owns_process
        )
    )


def lead_ranks(job: Job, options: RunOptions, policy: Policy, folder: str) -> None:
    """Run each rank in a process of its own. They leave their notes and outcomes in `folder`."""
    ranks, is_alone = _ranks_of(job, options), _is_one_process(job)
    if not is_alone:
        with Patches() as patches:  # an import may write files too
            guard.Files(policy, patches).share()
            install_stubs(patches, options.stubs)
            import_shared(job.imports())
            if len(ranks) > 1 and not options.notes_shapes:
                compile_ahead(job.files())
        processes.disown_finalizers()  # torch's would copy much of the shared memory in each rank
    # One process with many devices gets no launcher's variables.
    job = replace(job, world=World(job.world.nodes)) if is_alone and job.world.size > 1 else job

    def run_rank(rank: int) -> None:
        session = options.new_session(rank, job.world)
        if not is_alone:
            session.mailbox = Mailbox(folder, ranks, rank)
            _share_the_machine(quiet=rank != ranks[0])
        Heartbeat(session, policy.folder, rank)
        try:
            run_session(job, session, options, policy, is_own_process=True)
        except ShapeSpecError as error:
            journal.post(policy.folder, "error", error)
        journal.post(folder, f"rank-{rank}", outcomes.outcome_of(session))
        has_abstract_arrays = bool(journal.entries_of(policy.folder, "abstract"))
        processes.leave(0, closes_files=not (policy.discards and has_abstract_arrays))

    run_ranks(run_rank, ranks, policy.folder, folder)


def gather_ranks(job: Job, options: RunOptions, folder: str, seconds: float) -> Report:
    found = outcomes.of_ranks(folder, _ranks_of(job, options))
    for outcome in found:
        outcome.node = job.world.place_of(outcome.rank).node
    report = found[0].report if _is_one_process(job) else merge(found, job.world.size, seconds)
    if (choice := _choice_of(job, options)) is not None:
        report.details["ranks"]["chosen"] = choice.reasons()
        report.details[choosing.KEY] = choice, choosing.next_choice(choice, job.world.nodes, found)
    has_met = _is_one_process(job) or any(outcome.has_joined for outcome in found)
    has_trained = any(outcome.steps and not outcome.ended_early for outcome in found)
    if job.is_launched and report.status == "ok" and has_trained:
        if not has_met:
            report.findings.append(never_met(job.world.size))
        elif job.world.copies > 1:
            report.findings.append(never_met(job.world.copies, "tasks"))
    return report


def run_session(
    job: Job,
    session: Session,
    options: RunOptions,
    policy: Policy,
    *,
    is_own_process: bool = False,
    is_child: bool = False,
) -> Interrupts:
    """Run one rank in this process, and fill the session's report."""
    started = time.perf_counter()
    with session.patches as patches:
        activate(session)
        patches.around_import_actions = session.supporting
        _keep_process_state(patches)
        _set_variables(job.world, session.rank)
        if is_own_process:
            _seed(session)
            hide_real_gpus(patches)
        if is_own_process and (options.owns_process or is_child):
            freeze_imports(session)
        install_nvidia_smi(session, policy.folder)
        guard.guard_files(session, policy, owns_process=is_own_process)
        reading.install(session)
        session.extension(MissingData)
        guard_network(session, owns_process=is_own_process)
        interrupts = _take_interrupts(session, options, policy, is_own_process, is_child)
        ending = Ending(session, interrupts)
        children = Children(session, interrupts, (policy, _for_children(job, options)))
        children.install(owns_process=is_own_process)
        install_stubs(patches, options.stubs)
        analyses.install(session)
        seeding.install(session)
        retries.prepare(session, options.outlook)
        reach = Reach(
            session,
            interrupts,
            late=options.late,
            passed=options.passed_errors,
            restart_with=options.restart_with,
        )
        if session.mailbox is not None and _choice_of(job, options) is not None:
            session.extension(Jumps).note_first_runs()
        if options.notes_shapes:
            session.extension(Jumps).following.arrays = session.extension(LineSpecs).note
        if options.late:
            library_loops.install(session, options.library_loops)
        session.entry_frame = sys._getframe()

        def start() -> None:
            interrupts.is_armed = False  # a stop in the middle of a patch would leave half of it
            for name in ("jax", "torch"):
                patches.when_imported(name, partial(_install_engine, name, session))
            watch.install(session)
            integrations.install(session)
            if options.notes_recipes:
                recipes.install(session)
            interrupts.is_armed = True
            reach.start(job.start, is_child=is_child)

        def tell_the_other_ranks() -> None:
            if session.mailbox is not None:
                session.mailbox.post(ENDED)

        again = partial(reach.restart, job.start), ending.finish
        for part in (start, ending.finish, *again, tell_the_other_ranks, children.finish):
            status = _run_part(part, session, interrupts)
            children.leave_if_forked(status)
        interrupts.is_over = True
        session.finish()
    session.report.details |= {"steps": session.budget.steps, "operations": session.budget.ops}
    session.report.summary = summary_of(session, time.perf_counter() - started)
    return interrupts


def _run_part(part: Callable[[], object], session: Session, interrupts: Interrupts) -> int:
    """The status with which a process that ends here would exit."""
    try:
        try:
            interrupts.is_armed = True
            call_with_room(part)
        finally:
            interrupts.is_armed = False
    except (KeyboardInterrupt, UsageError):
        raise
    except BaseException as error:
        record_error(session, error)
        code = error.code if isinstance(error, SystemExit) else int(session.raised)
        return code if isinstance(code, int) else int(code is not None)
    return 0


def _attempt_here(job: Job, options: RunOptions, policy: Policy) -> Report:
    session, was_cut_off = options.new_session(0, job.world), True
    if job.world.size > 1:
        job = replace(job, world=World(job.world.nodes))
    try:
        interrupts = run_session(job, session, options, policy)
        add_children(
            session.report, outcomes.of_children(policy.folder), [outcomes.outcome_of(session)]
        )
        if interrupts.cutoff is not None:
            interrupts.cutoff.add_to(session.report, {interrupts.line: "rank 0"})
        _judge_command(job, session.report, policy)
        was_cut_off = interrupts.cutoff is not None
    finally:
        guard.conclude(policy, session.report, was_cut_off=was_cut_off)
    return session.report


def _judge_command(job: Job, report: Report, policy: Policy) -> None:
    if job.is_command:
        commands.judge(report, was_held_back=bool(journal.entries_of(policy.folder, "refused")))


def _take_interrupts(
    session: Session, options: RunOptions, policy: Policy, is_own_process: bool, is_child: bool
) -> Interrupts:
    supervisors = journal.entries_of(policy.folder, "supervisor") if is_own_process else []
    pass_on = partial(processes.send, supervisors[0][0]) if supervisors else None
    interrupts = Interrupts(session, pass_on)
    if not is_child and (supervisors or not is_own_process):  # a parent may end its own children
        interrupts.take_signals()
    if options.timeout is not None and not is_own_process:
        interrupts.limit_time(options.timeout, options.started)
    return interrupts


def _for_children(job: Job, options: RunOptions) -> RunOptions:
    only_ranks = options.only_ranks if job.is_command and job.world.size == 1 else None
    return replace(options, ranks=None, only_ranks=only_ranks, timeout=None, owns_process=False)


def _is_one_process(job: Job) -> bool:
    return job.world.size == 1 or is_jax_job(job.imports())


def _ranks_of(job: Job, options: RunOptions) -> list[int]:
    if job.is_command and job.world.size == 1:  # the choice is among the ranks that it starts
        return [0]
    if (choice := _choice_of(job, options)) is not None:
        return choice.numbers
    ranks = chosen_ranks(options.only_ranks, job.world.size)
    return [0] if _is_one_process(job) else ranks


def _choice_of(job: Job, options: RunOptions) -> choosing.Choice | None:
    """None where all ranks run, or those that the user has named."""
    is_open = options.only_ranks is None and not options.all_ranks
    if not is_open or job.world.size <= MAX_TOGETHER or _is_one_process(job):
        return None
    if options.choice is not None and options.choice.world_size == job.world.size:
        return options.choice
    return choosing.first_choice(job.world.nodes)


def _seed(session: Session) -> None:
    """Random streams that the job does not seed differ between ranks, and not between dry runs."""
    seed = _FIRST_SEED + session.rank
    random.seed(seed)
    np.random.seed(seed)
    session.patches.when_imported("torch", lambda torch: torch.default_generator.manual_seed(seed))


def _set_variables(world: World, rank: int) -> None:
    if world.variables is not None:
        variables = world.variables(world.place_of(rank))
        os.environ.update({name: str(value) for name, value in variables.items()})


def _share_the_machine(*, quiet: bool) -> None:
    gc.freeze()  # or each collection would copy every page that it shares with the parent
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # OpenMP's pool does not survive a fork
    if quiet:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  # open until the exit
        for descriptor in (1, 2):  # log handlers hold on to the old streams
            os.dup2(sys.stdout.fileno(), descriptor)


def _install_engine(name: str, session: Session, module: object) -> None:
    import_module(f"shapespec.run.{name}").install(session)


def _keep_process_state(patches: Patches) -> None:
    patches.callback(random.setstate, random.getstate())
    patches.callback(np.random.set_state, np.random.get_state())
    patches.callback(os.chdir, os.getcwd())
    patches.callback(_restore_environment, dict(os.environ))


def _restore_environment(before: dict[str, str]) -> None:
    for name in set(os.environ) - set(before):
        del os.environ[name]
    os.environ.update(
        {name: value for name, value in before.items() if os.environ.get(name) != value}
    )
