"""`shapespec shapes`."""

from __future__ import annotations

import argparse

from shapespec.cli import run
from shapespec.report.findings import Report
from shapespec.report.locations import display_path
from shapespec.report.shapes import annotated, comments_by_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser, steps=3)
    parser.usage = str(parser.usage).replace("shapespec run", "shapespec shapes")


def execute(args: argparse.Namespace) -> Report:
    report = run.execute(args, notes_shapes=True)
    files = comments_by_file(report.details.setdefault("shapes", []))
    sources = {display_path(file): list(annotated(file, files[file])) for file in files}
    report.sections = report.sections | sources if args.html else sources
    return report
