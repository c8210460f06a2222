"""`dry_run`: run real code with abstract weights and device memory."""

from __future__ import annotations

import inspect
import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

from shapespec.core.errors import SpecTypeError, UsageError
from shapespec.report import cost
from shapespec.report.findings import Report
from shapespec.report.gpus import find_gpu
from shapespec.report.settings import load_settings
from shapespec.report.silencing import without_silenced
from shapespec.report.sizes import parse_size
from shapespec.run.driver import large_worlds, reruns
from shapespec.run.driver.attempt import attempt
from shapespec.run.driver.launching.torchrun import default_world
from shapespec.run.driver.options import Job, RunOptions
from shapespec.run.driver.stubs import missing_but_supplied
from shapespec.run.isolation import holding
from shapespec.run.isolation.data import entries
from shapespec.run.isolation.guard import NEW_FOLDERS, list_kept_files
from shapespec.run.isolation.network.hosts import read_hosts
from shapespec.run.kernel.session import ONE_AT_A_TIME, current_session
from shapespec.run.loaders.state import remember_job
from shapespec.run.ranks.imports import imports_of_function
from shapespec.run.skipping import coverage, library_loops, skips, unreached
from shapespec.run.values import retries
from shapespec.run.values.draws import Outlook

_MAX_UNREACHABLE = 8


def dry_run(
    fn: Callable[[], object],
    *,
    steps: int = 20,
    ranks: int = 1,
    only_ranks: str | Iterable[int] | None = None,
    full: bool = False,
    max_memory: int | str | None = None,
    stubs: Iterable[str] = (),
    protect_files: bool = True,
    timeout: float | None = None,
    keep_files: bool = False,
    late: bool = True,
    gpu: str | None = None,
    allow_hosts: Iterable[str] = (),
    data: entries.Given = None,
    all_ranks: bool = False,
) -> Report:
    """Call `fn()` as if on a GPU, and report whether it would survive.

    Host data is real; weights and device memory are abstract. An endless loop stops after `steps`
    optimizer steps. With `ranks`, `fn` runs once a rank, each in a process of its own, or only as
    `only_ranks` ("0,8-15"). Of more than 64 ranks, some stand for the rest unless `all_ranks` is
    set. `full` scans every batch of each loader, `max_memory` ("80GiB") fails a run whose peak
    exceeds it, `stubs` names modules that need a GPU to import, and `timeout` ends the run after so
    many seconds. `protect_files` keeps existing files from being changed, and removes the new ones
    that may hold made-up values, unless `keep_files` is set. With `late`, the run goes on to the
    job's later evaluations, saves, last step and restart. `gpu` ("h100") names the card, whose
    memory is then the limit. Only reads leave the run, except to the hosts in `allow_hosts`.
    `data` maps paths that the job reads to local samples or to specs.
    """
    require_no_arguments(fn, "dry_run's function")
    limit = None if max_memory is None else parse_size(max_memory)
    modules = (stubs,) if isinstance(stubs, str) else tuple(stubs)
    options = RunOptions(
        steps, ranks, only_ranks, full, limit, modules, protect_files, keep_files, timeout, late
    )
    job = Job(
        fn,
        default_world(None if ranks == 1 else ranks),
        cache(lambda: imports_of_function(fn)),
        remember=partial(remember_job, fn),
    )
    allowed = read_hosts([allow_hosts] if isinstance(allow_hosts, str) else allow_hosts)
    options = replace(
        options, gpu=gpu, allowed=allowed, all_ranks=all_ranks, data=entries.read_entries(data)
    )
    report = run_job(job, options)
    report.details["command"] = f"dry_run({getattr(fn, '__name__', type(fn).__name__)})"
    return report


def run_job(job: Job, options: RunOptions) -> Report:
    settings = load_settings()
    only_ranks, gpu = options.only_ranks, settings.gpu if options.gpu is None else options.gpu
    options = replace(
        options,
        card=None if gpu is None else find_gpu(gpu, settings.gpus),
        stubs=(*options.stubs, *settings.stubs),
        allowed=(*options.allowed, *read_hosts(settings.allow_hosts)),
        data=entries.merged(entries.read_entries(settings.data, str(settings.root)), options.data),
        only_ranks=only_ranks if isinstance(only_ranks, str | None) else list(only_ranks),
    )
    with ONE_AT_A_TIME:
        if current_session() is not None:
            raise UsageError("a dry run is already going on; they can't be nested")
        report = _all_attempts(job, options)
        while (supplied := _with_what_was_missing(report, options)) != options:
            report = _all_attempts(job, options := supplied)
        if options.all_ranks and large_worlds.lacks_late_code(report, options):
            late = _all_attempts(job, replace(options, all_ranks=False))
            report = large_worlds.with_late_code(report, late)
    if "signal" in report.details and not options.owns_process:
        signal.raise_signal(report.details["signal"])  # it was meant for the caller too
    report.findings = without_silenced(report.findings, settings.ignore)
    card = options.card
    report.details["gpu"] = card and {"name": card.name, "memory_bytes": card.memory}
    cost.publish(report)
    unreached.publish(report)
    coverage.publish(report)
    return report


def _with_what_was_missing(report: Report, options: RunOptions) -> RunOptions:
    """Modules that we can supply, and hosts that the job may only have wanted to notify."""
    stubs = *options.stubs, *missing_but_supplied(report, options.stubs)
    hosts = dict.fromkeys([*options.unreachable, *report.details.pop(holding.UNREACHABLE)])
    return replace(options, stubs=stubs, unreachable=tuple(hosts)[:_MAX_UNREACHABLE])


class _CutOff(Exception):
    """A signal or the timeout has ended an attempt, so no other follows."""


def _all_attempts(job: Job, options: RunOptions) -> Report:
    reports: list[Report] = []
    # A second run needs the files, and the caller's objects, as they were.
    can_repeat = options.late and options.protect_files and not options.keep_files
    start_afresh = job.remember() if can_repeat else None

    def once(options: RunOptions, outlook: Outlook) -> Report:
        reports.append(attempt(job, replace(options, outlook=outlook)))
        if any(found.code in ("timeout", "interrupted") for found in reports[-1].findings):
            raise _CutOff
        return reports[-1]

    def again(options: RunOptions) -> Report:
        return retries.with_retries(partial(once, options), options.outlook)[0]

    def whole(options: RunOptions) -> Report:
        assert start_afresh is not None
        start_afresh()
        return again(options)

    report = None
    try:
        report, outlook = retries.with_retries(partial(once, options), Outlook())
        for _ in range(large_worlds.MAX_ROUNDS):
            if (choice := large_worlds.better_choice(report, options)) is None:
                break
            options = replace(options, choice=choice)
            report = reruns.in_place_of(report, partial(again, replace(options, outlook=outlook)))
        loops = report.details.get(library_loops.KEY)
        if start_afresh is not None and loops and reruns.may_get_further(report, options):
            options = replace(options, library_loops=loops)
            report = reruns.further_of(report, partial(whole, replace(options, outlook=outlook)))
        if start_afresh is not None:
            report = reruns.settled(report, replace(options, outlook=outlook), whole)
    except _CutOff:
        # The first attempt's verdict stands where only the whole run was out of time.
        report = reports[-1] if report is None or "signal" in reports[-1].details else report
    large_worlds.note_ranks_left_out(report)
    for key in (retries.STOP_KEY, skips.KEY, library_loops.KEY, NEW_FOLDERS):
        report.details.pop(key, None)
    kept = (path for each in reports for path in each.details["files"]["kept"])
    list_kept_files(report, list(filter(os.path.lexists, kept)))
    return report


def require_no_arguments(fn: object, what: str) -> None:
    if not callable(fn):
        raise SpecTypeError(f"{what} must be callable, got a {type(fn).__name__}")
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise SpecTypeError(f"calling {what} would not run it: it is async or a generator")
    try:
        inspect.signature(fn, follow_wrapped=False).bind()
    except ValueError:  # a built-in without a signature
        return
    except TypeError as error:
        raise SpecTypeError(f"{what} is called without arguments, but: {error}") from None
