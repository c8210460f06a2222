"""`shapespec check`."""

from __future__ import annotations

import argparse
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
        help="write the batch specs of the configured loaders and scripts to the lock file",
    )


def execute(args: argparse.Namespace) -> Report:
    from shapespec.static.project import check_project

    report_file = Path(args.json) if args.json else None
    return check_project(args.paths, update=args.update, report_file=report_file)
