"""`shapespec fit`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from shapespec.cli import run
from shapespec.core.errors import UsageError
from shapespec.report.findings import Finding, Report
from shapespec.report.gpus import find_gpu
from shapespec.report.settings import load_settings
from shapespec.report.sizes import parse_size
from shapespec.report.text import format_apart, plural, printable

if TYPE_CHECKING:
    from shapespec.run.driver.fitting import Fit, Outcome, Trial

_PLACE = "{}"
_STEPS = 3  # the second has the optimizer's state, and the third what a loop keeps of the second


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser, steps=_STEPS)
    parser.usage = (
        "shapespec fit TARGET --gpu NAME [options] -- --batch-size {}\n"
        "       shapespec fit --gpu NAME [options] -- torchrun --nproc_per_node 8 train.py bs={}"
    )


def execute(args: argparse.Namespace) -> Report:
    from shapespec.run.driver.fitting import Trial, search

    if not any(_PLACE in word for word in args.script_args):
        raise UsageError("put {} where the number goes, after --, as in: -- --batch-size {}")
    limit, trials = _limit_of(args), list[Trial]()

    def run_with(number: int) -> Trial:
        words = [word.replace(_PLACE, str(number)) for word in args.script_args]
        try:
            with _silenced():
                given = argparse.Namespace(**vars(args) | {"script_args": words})
                report = run.execute(given, repeats=True)
        except UsageError as error:  # the script's parser may refuse only some numbers
            if not str(error).startswith("the script refused"):
                raise
            report = Report([Finding("error", "exception", str(error))])
        if "signal" in report.details:
            raise KeyboardInterrupt
        reserve = report.details.get("memory", {}).get("reserve_bytes", 0)
        needed = report.peak_bytes + reserve * (args.max_memory is None)
        trials.append(Trial(number, _outcome(report, needed > limit, trials), needed, report))
        print(printable(f"shapespec: {_described(trials[-1], limit)}"), file=sys.stderr, flush=True)
        return trials[-1]

    found = search(run_with, limit)
    return _report(found, limit, _argument(args.script_args), has_reserve=args.max_memory is None)


def _argument(words: list[str]) -> str:
    """The words that hold the number, each with the flag before it."""
    return " ".join(
        f"{before} {word}" if before.startswith("-") and word == _PLACE else word
        for before, word in pairwise(["", *words])
        if _PLACE in word
    )


def _limit_of(args: argparse.Namespace) -> int:
    settings = load_settings()
    name = args.gpu or settings.gpu
    card = None if name is None else find_gpu(name, settings.gpus)
    if args.max_memory is not None:
        return parse_size(args.max_memory)
    if card is None:
        raise UsageError("name the card with --gpu, or its memory with --max-memory")
    return card.memory


@contextmanager
def _silenced() -> Iterator[None]:
    """The job would print the same at each run."""
    sys.stdout.flush()
    copies = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            for number in copies:
                os.dup2(nowhere.fileno(), number)
            yield
        finally:
            for number, copy in copies.items():
                os.dup2(copy, number)
                os.close(copy)


def _outcome(report: Report, is_over: bool, earlier: list[Trial]) -> Outcome:
    if is_over or any(f.code in ("out-of-memory", "memory-growth") for f in report.findings):
        return "too large"
    # With a batch larger than its data, a job may end well and train nothing.
    has_trained = any(each.report.details.get("steps") for each in earlier)
    is_idle = has_trained and not report.details.get("steps")
    return "fits" if report.status == "ok" and not is_idle else "fails"


def _described(trial: Trial, limit: int) -> str:
    if trial.outcome != "fails":
        verb = "fits" if trial.outcome == "fits" else "is too large"
        needed, room = format_apart(trial.needed, limit)
        if trial.outcome == "too large" and trial.needed <= limit:
            return f"{trial.number} {verb}: it needs {needed} at first, and runs out later"
        return f"{trial.number} {verb}: it needs {needed} of {room}"
    findings = sorted(trial.report.findings, key=lambda found: found.severity != "error")
    reason = findings[0].message.partition("\n")[0] if findings else "it takes no step"
    return f"{trial.number} fails, and not for memory: {reason}"


def _report(fit: Fit, limit: int, argument: str, *, has_reserve: bool) -> Report:
    largest = fit.largest if fit.limit is not None else None
    shown = fit.largest or fit.limit or fit.trials[0]
    report, runs = shown.report, plural(len(fit.trials), "run")
    report.details |= {
        "argument": argument,
        "limit_bytes": limit,
        "counts_reserve": has_reserve,
        "largest": largest and largest.number,
        "headroom_bytes": largest and limit - largest.needed,
        "limited_by": fit.limit and ("memory" if fit.limit.outcome == "too large" else "failure"),
        "trials": [
            {
                "number": t.number,
                "outcome": t.outcome,
                "peak_bytes": t.report.peak_bytes,
                "needed_bytes": t.needed,
            }
            for t in fit.trials
        ],
    }
    report.sections["runs"] = [_described(trial, limit) for trial in fit.trials]
    needed, room = format_apart(shown.needed, limit)
    card = report.details.get("gpu")
    needs = f"it needs {needed}{' with the reserve' * has_reserve}, of {room}"
    needs += f" on {card['name']}" if card and has_reserve else ""
    if largest is not None and fit.limit is not None:
        given = f" ({argument.replace(_PLACE, str(largest.number))})" * (argument != _PLACE)
        after = _described(fit.limit, limit)
        report.summary = f"the largest that fits is {largest.number}{given}: {needs}; {after}"
    elif fit.largest is not None:
        message = f"the memory does not grow with {_PLACE}, up to {fit.largest.number:,}"
        help = "check that the script uses this argument, and that its data does not cap it"
        report.findings.append(Finding("warning", "nothing-checked", message, help=help))
        report.summary = f"no limit was found in {runs}"
    elif fit.limit is not None:
        found = [each for each in report.findings if each.code != "out-of-memory"]
        own = next((each for each in report.findings if each.code == "out-of-memory"), None)
        message = f"even at {shown.number} {needs}"
        error = own or Finding("error", "out-of-memory", message)
        report.findings = [replace(error, severity="error"), *found]
        report.summary = f"nothing fits: {message}"
    else:
        report.summary = f"the job did not pass in any of {runs}; this is the one at {shown.number}"
    return report
