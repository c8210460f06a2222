"""`shapespec run`."""

from __future__ import annotations

import argparse
import shlex

from shapespec.core.errors import UsageError
from shapespec.report.findings import Report
from shapespec.report.sizes import parse_size


def add_arguments(parser: argparse.ArgumentParser, steps: int = 20) -> None:
    parser.usage = (
        "shapespec run (train.py | train.py:main | -m MODULE) [options] [-- SCRIPT ARGS]\n"
        "       shapespec run [options] -- torchrun --nproc_per_node 8 train.py ARGS\n"
        "       shapespec run [options] -- (bash launch.sh | sbatch job.slurm | yolo train ...)"
    )
    parser.add_argument(
        "target", nargs="?", metavar="TARGET", help="train.py, train.py:main or a notebook"
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m")
    parser.add_argument(
        "--steps",
        type=int,
        default=steps,
        metavar="N",
        help=f"optimizer steps to trace (default {steps})",
    )
    parser.add_argument("--ranks", type=int, metavar="N", help="run as N ranks, as torchrun would")
    parser.add_argument("--only-ranks", metavar="LIST", help="run only these, such as 0,8-15")
    parser.add_argument(
        "--all-ranks", action="store_true", help="run every rank, also of more than 64"
    )
    parser.add_argument("--gpu", metavar="NAME", help="the card to run on, such as h100 or t4")
    parser.add_argument("--max-memory", metavar="SIZE", help="fail above this peak, such as 80GiB")
    parser.add_argument("--full", action="store_true", help="scan every batch of each loader")
    parser.add_argument(
        "--stub",
        action="append",
        default=[],
        metavar="MODULE",
        help="stand in for a module that needs a GPU to import; may be repeated",
    )
    parser.add_argument("--rules", metavar="FILE", help="a Python file that registers shape rules")
    parser.add_argument(
        "--allow-overwrite",
        action="store_true",
        help="let the script change and delete files that were there before",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="HOST",
        help="let the job send anything to this host, and not only read; may be repeated",
    )
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="PATH=LOCAL|SPEC",
        help="put a local file or folder, or a file made from a spec, at a path; may be repeated",
    )
    parser.add_argument(
        "--keep-files",
        action="store_true",
        help="keep every new file, although it may hold made-up values",
    )
    parser.add_argument(
        "--no-late",
        action="store_true",
        help="stop after the traced steps, without later evaluations, saves and the restart",
    )
    parser.add_argument(
        "--restart-with",
        metavar="ARGS",
        help="start the job again with these arguments added, such as '--resume out/last.pt'",
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="end the run as inconclusive after this"
    )


def execute(args: argparse.Namespace, **options: bool) -> Report:
    """`options` are further fields of `RunOptions`."""
    from shapespec.run.driver.scripts import run_script
    from shapespec.run.isolation.data.entries import read_entries
    from shapespec.run.isolation.network.hosts import read_hosts

    target, arguments = args.target or (args.module and f"-m {args.module}"), args.script_args
    if target is None and arguments:
        target, *arguments = arguments
    if target is None or (args.target and args.module):
        raise UsageError(
            "give one target: train.py, train.py:main, -m package.module or a launch line after --"
        )
    return run_script(
        target,
        arguments,
        steps=args.steps,
        ranks=args.ranks,
        only_ranks=args.only_ranks,
        all_ranks=args.all_ranks,
        stubs=tuple(name.strip() for names in args.stub for name in names.split(",")),
        rules=args.rules,
        gpu=args.gpu,
        full=args.full,
        max_memory=None if args.max_memory is None else parse_size(args.max_memory),
        protect_files=not args.allow_overwrite,
        allowed=read_hosts(name for names in args.allow_host for name in names.split(",")),
        data=read_entries(args.data),
        keep_files=args.keep_files,
        timeout=args.timeout,
        restart_with=_words_of(args.restart_with),
        late=not args.no_late,
        owns_process=args.owns_process,
        **options,
    )


def _words_of(text: str | None) -> tuple[str, ...] | None:
    try:
        return None if text is None else tuple(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"--restart-with: {error}") from None
