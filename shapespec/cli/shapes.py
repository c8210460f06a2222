"""`shapespec shapes`."""

from __future__ import annotations

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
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
    from shapespec.static.annotating import changes_for

    roots = os.getcwd(), os.path.dirname(os.path.abspath(target or "job.py"))
    own = [each for each in functions if any(is_inside(each["file"], root) for root in roots)]
    changes = changes_for(own)
    for change in changes:
        for line in change.diff():
            print("\t".join(map(printable, line.split("\t"))))
    said = f"{plural(sum(c.count for c in changes), 'function')} in {plural(len(changes), 'file')}"
    if not writes or report.status != "ok":
        advice = "nothing was written, as the run is not ok" if writes else "--write applies them"
        report.sections["annotations"] = [f"for {said}; {advice}"]
        return
    for change in changes:
        try:
            Path(change.file).write_bytes(change.after)
        except OSError as error:
            raise UsageError(f"can't write {change.file}: {error.strerror}") from None
    report.sections["annotations"] = [f"written for {said}"]
