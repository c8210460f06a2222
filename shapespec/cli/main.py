"""Parsing the command line, showing the report, and the exit status."""

from __future__ import annotations

import argparse
import os
import sys
import threading
from collections.abc import Sequence
from importlib import import_module

from shapespec import __version__
from shapespec.cli.output import ReportFile, show_report, streams_kept
from shapespec.core.errors import ShapeSpecError
from shapespec.report.command import command_line
from shapespec.report.findings import Report
from shapespec.report.text import printable

# Each module has `add_arguments(parser)` and `execute(args) -> Report`.
COMMANDS = {
    "run": "dry-run a training script and say whether it would survive on a GPU",
    "fit": "find the greatest batch size, length or depth that fits a GPU",
    "shapes": "print a script's source with the spec of each array that a line makes",
    "check": "check annotated functions and configured pipelines, without a GPU",
    "inspect": "describe a token dataset or an array file from its metadata",
}
_RUN_SCRIPTS = ("run", "fit", "shapes")
EXIT_STATUS = {"ok": 0, "failed": 1, "inconclusive": 3}
USAGE_STATUS = 2


def build_parser(commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """The parser, with the arguments of `commands`; the other commands' modules stay unloaded."""
    parser = argparse.ArgumentParser(
        prog="shapespec",
        description="Check training code by its shapes and dtypes, without a GPU.",
        epilog="exit status: 0 ok, 1 errors found, 2 wrong usage or bad input, 3 inconclusive",
    )
    parser.add_argument("--version", action="version", version=f"shapespec {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in commands:
            import_module(f"shapespec.cli.{name}").add_arguments(command)
            _add_output_arguments(command, has_details=name != "inspect")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    typed, script_args = list(words), list[str]()
    if words[:1] and words[0] in _RUN_SCRIPTS and "--" in words:
        split = words.index("--")
        words, script_args = words[:split], words[split + 1 :]
    if "--restart-with" in words[:-1]:  # argparse would take `--resume` for a flag of ours
        at = words.index("--restart-with")
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    parser = build_parser(words[:1])
    args, unknown = parser.parse_known_args(words)
    if unknown:
        hint = "; put the script's own arguments after --" if args.command in _RUN_SCRIPTS else ""
        parser.error(printable(f"unrecognized arguments: {' '.join(unknown)}{hint}"))
    args.script_args, args.owns_process = script_args, argv is None
    is_piped = "-" in (args.json, args.html)
    if args.json and args.html and os.path.realpath(args.json) == os.path.realpath(args.html):
        parser.error("--json and --html need different files")
    try:
        with ReportFile(args.json, "JSON") as json_file, ReportFile(args.html, "HTML") as html_file:
            with streams_kept(args.owns_process, divert_output=is_piped):
                report: Report = import_module(f"shapespec.cli.{args.command}").execute(args)
            report.details["command"] = command_line(["shapespec", *typed])
            show_report(report, args.format, verbose=args.verbose, to_stderr=is_piped)
            json_file.write(report)
            html_file.write(report)
    except ShapeSpecError as error:
        for line in f"shapespec: {error}".splitlines():
            print(printable(line), file=sys.stderr)
        return USAGE_STATUS
    except KeyboardInterrupt:
        print("shapespec: interrupted", file=sys.stderr)
        return 130
    status = EXIT_STATUS[report.status]
    is_incomplete = not report.details.get("coverage", {}).get("complete", True)
    if "signal" in report.details:
        status = 128 + report.details["signal"]
    elif args.strict and report.status == "ok" and (report.findings or is_incomplete):
        status = EXIT_STATUS["failed"]
    others = set(threading.enumerate()) - {threading.current_thread()}
    if args.owns_process and not all(thread.daemon for thread in others):
        import_module("shapespec.run.kernel.processes").leave(status)  # they may never end
    return status


def _add_output_arguments(parser: argparse.ArgumentParser, *, has_details: bool) -> None:
    group = parser.add_argument_group("output")
    parser.set_defaults(verbose=False)
    if has_details:
        group.add_argument("-v", "--verbose", action="store_true", help="print the whole report")
    group.add_argument("--json", metavar="FILE", help="also write the report as JSON; - for stdout")
    group.add_argument("--html", metavar="FILE", help="also write the report as one web page")
    group.add_argument(
        "--strict", action="store_true", help="exit with 1 on warnings and incomplete runs too"
    )
    group.add_argument(
        "--format",
        choices=("text", "github"),
        default="text",
        help="github adds an annotation for each finding",
    )
