"""`shapespec check`."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from shapespec.report.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The files that hold contracts are imported, so their top-level code runs."
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="Python files or folders (default: `paths` in [tool.shapespec], or this folder)",
    )
    parser.add_argument(
        "--update",
        action="store_true",
        help="write the batch specs of the configured loaders and scripts to the lock file, "
        "or with --baseline the findings to that",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="fail only on findings that are not in FILE"
    )
    parser.add_argument(
        "--min-checked",
        type=_percent,
        metavar="PERCENT",
        help="fail if a smaller share of the annotated functions gets a verdict",
    )
    parser.add_argument(
        "-k",
        dest="patterns",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only the checks with this in their file::name; may hold * and be repeated",
    )


def execute(args: argparse.Namespace) -> Report:
    from shapespec.static.summary import check_project

    return check_project(
        args.paths,
        update=args.update,
        report_files=[Path(file) for file in (args.json, args.html) if file],
        baseline_file=args.baseline,
        patterns=args.patterns,
        min_checked=args.min_checked,
    )


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    raise argparse.ArgumentTypeError(f"must be a number from 0 to 100, got {text!r}")
