"""`dry_run`: run real code with abstract weights and device memory."""

from __future__ import annotations

import inspect
import os
import random
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module

import numpy as np

from shapespec import analyses, integrations
from shapespec.core.errors import SpecTypeError, SpecValueError, UsageError
from shapespec.report.findings import Report
from shapespec.report.settings import load_settings
from shapespec.report.silencing import without_silenced
from shapespec.report.sizes import parse_size
from shapespec.run.isolation.endings import Ending
from shapespec.run.isolation.file_hooks import overlay_of, refuse_other_writes
from shapespec.run.isolation.patches import Patches
from shapespec.run.loaders import watch
from shapespec.run.ranks.imports import import_shared, imports_of_function, is_jax_job
from shapespec.run.ranks.launch import run_ranks
from shapespec.run.ranks.merging import merge
from shapespec.run.ranks.selection import chosen_ranks
from shapespec.run.session import ONE_AT_A_TIME, Session, activate, current_session
from shapespec.run.stubs import install_stubs
from shapespec.run.values import retries
from shapespec.run.values.draws import Outlook
from shapespec.run.verdict import record_error, summary_of


@dataclass(frozen=True)
class RunOptions:
    steps: int = 20
    ranks: int = 1
    only_ranks: str | Iterable[int] | None = None
    full: bool = False
    max_memory: int | None = None
    stubs: tuple[str, ...] = ()
    protect_files: bool = False
    outlook: Outlook = field(default_factory=Outlook)
    owns_process: bool = False  # the process ends with the run, so the guard can last until then

    def __post_init__(self) -> None:
        for name in ("steps", "ranks"):
            value = getattr(self, name)
            if not isinstance(value, int) or isinstance(value, bool) or value < 1:
                raise SpecValueError(f"{name} must be a whole number of at least 1, got {value!r}")


def dry_run(
    fn: Callable[[], object],
    *,
    steps: int = 20,
    ranks: int = 1,
    only_ranks: str | Iterable[int] | None = None,
    full: bool = False,
    max_memory: int | str | None = None,
    stubs: Iterable[str] = (),
    protect_files: bool = False,
) -> Report:
    """Call `fn()` as if on a GPU, and report whether it would survive.

    Host data is real; weights and device memory are abstract. An endless loop stops after `steps`
    optimizer steps. With `ranks`, `fn` runs once a rank, each in a process of its own, or only as
    `only_ranks` ("0,8-15"). `full` scans every batch of each loader, `max_memory` ("80GiB") fails
    a run whose peak exceeds it, `stubs` names modules that need a GPU to import, and
    `protect_files` keeps existing files from being changed.
    """
    require_no_arguments(fn, "dry_run's function")
    limit = None if max_memory is None else parse_size(max_memory)
    modules = (stubs,) if isinstance(stubs, str) else tuple(stubs)
    options = RunOptions(steps, ranks, only_ranks, full, limit, modules, protect_files)
    return run_job(fn, options, lambda: imports_of_function(fn))


def run_job(
    fn: Callable[[], object], options: RunOptions, imports: Callable[[], set[str]]
) -> Report:
    """`imports` names the libraries that the job uses, which matters only for several ranks."""
    settings = load_settings()
    options = replace(options, stubs=(*options.stubs, *settings.stubs))
    ranks = chosen_ranks(options.only_ranks, options.ranks)

    with ONE_AT_A_TIME:
        if current_session() is not None:
            raise UsageError("a dry run is already going on; they can't be nested")
        report = retries.with_retries(
            lambda outlook: _attempt(fn, replace(options, outlook=outlook), imports, ranks)
        )
    report.findings = without_silenced(report.findings, settings.ignore)
    return report


def _attempt(
    fn: Callable[[], object], options: RunOptions, imports: Callable[[], set[str]], ranks: list[int]
) -> Report:
    def new_session(rank: int) -> Session:
        return Session(options.steps, options.full, options.ranks, rank, options.max_memory)

    if options.ranks == 1 or is_jax_job(used := imports()):
        return run_session(fn, new_session(0), options)
    started = time.perf_counter()
    import_shared(used, options.stubs)
    outcomes = run_ranks(lambda session: run_session(fn, session, options), new_session, ranks)
    return merge(outcomes, options.ranks, time.perf_counter() - started)


def run_session(fn: Callable[[], object], session: Session, options: RunOptions) -> Report:
    started = time.perf_counter()
    with session.patches as patches:
        activate(session)
        patches.around_import_actions = session.supporting
        _keep_process_state(patches)
        if options.protect_files:
            overlay_of(session).protects = True
            if options.owns_process:
                refuse_other_writes(overlay_of(session))
        if options.stubs:
            install_stubs(patches, options.stubs)
        analyses.install(session)
        retries.prepare(session, options.outlook)
        ending = Ending(session)
        session.entry_frame = sys._getframe()
        try:
            for name in ("jax", "torch"):
                patches.when_imported(name, partial(_install_engine, name, session))
            watch.install(session)
            integrations.install(session)
            fn()
        except (KeyboardInterrupt, UsageError):
            raise
        except BaseException as error:
            record_error(session, error)
        ending.finish()
        for finish in session.on_finish:
            finish()
    report = session.report
    report.details |= {"steps": session.budget.steps, "operations": session.budget.ops}
    report.summary = summary_of(session, time.perf_counter() - started)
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
