"""`shapespec shapes`."""

from __future__ import annotations

import argparse
import os
from importlib.util import find_spec
from typing import Any

from shapespec.cli import run
from shapespec.core.errors import UsageError
from shapespec.report.findings import Report
from shapespec.report.locations import display_path
from shapespec.report.shapes import annotated, comments_by_file
from shapespec.report.text import plural, printable
from shapespec.run.kernel.real_paths import is_inside


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser, steps=3)
    parser.add_argument(
        "--annotate",
        action="store_true",
        help="print a diff that gives the functions the specs that the run has seen",
    )
    parser.add_argument("--write", action="store_true", help="with --annotate: change the files")
    parser.usage = str(parser.usage).replace("shapespec run", "shapespec shapes")


def execute(args: argparse.Namespace) -> Report:
    if args.write and not args.annotate:
        raise UsageError("--write goes with --annotate")
    if args.annotate and find_spec("libcst") is None:
        raise UsageError("--annotate needs LibCST: pip install 'shapespec[annotate]'")
    report = run.execute(args, notes_shapes=True)
    functions = report.details.pop("functions", [])
    if args.annotate:
        _annotate(report, functions, args.target, writes=args.write)
        return report
    files = comments_by_file(report.details.setdefault("shapes", []))
    sources = {display_path(file): list(annotated(file, files[file])) for file in files}
    report.sections = sources | report.sections
    return report


def _annotate(
    report: Report, functions: list[dict[str, Any]], target: str | None, *, writes: bool
) -> None:
    from shapespec.static.adopting import Adoption, annotated_by, write

    roots = os.getcwd(), os.path.dirname(os.path.abspath(target or "job.py"))
    adoption = Adoption([f for f in functions if any(is_inside(f["file"], root) for root in roots)])
    if is_written := writes and report.status == "ok":
        adoption.settle()
    changes = adoption.changes()
    for change in changes:
        for line in change.diff():
            print("\t".join(map(printable, line.split("\t"))))
    files = sum(bool(change.functions) for change in changes)
    said = f"for {plural(len(annotated_by(changes)), 'function')} in {plural(files, 'file')}"
    if is_written:
        write(changes)
        lines = [f"written {said}"]
    elif writes:
        lines = [f"{said}; nothing was written, as the run is not ok"]
    else:
        lines = [f"{said}; --write checks and applies them"]
    if fixed := sorted(name for _, name in adoption.fixed):
        lines.append(f"given sizes in the settings, as they fail at others: {', '.join(fixed)}")
    lines += [f"left out {name}: {reason}" for name, reason in adoption.left_out.items()]
    report.sections["annotations"] = lines
