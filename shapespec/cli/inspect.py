"""`shapespec inspect`: describe token datasets and array files, and scan tokens."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

from shapespec.core.errors import UsageError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.report.findings import Report
from shapespec.tokens.arguments import whole_number
from shapespec.tokens.corpus import SPEC_READERS, TOKEN_SUFFIXES, find_files, read_corpus
from shapespec.tokens.describe import describe_arrays, describe_tokens
from shapespec.tokens.formats import arrow
from shapespec.tokens.formats.files import suffix_of
from shapespec.tokens.formats.tables import USUAL_COLUMNS
from shapespec.tokens.scan import Progress, scan_shards

_DATA_SUFFIXES = tuple(dict.fromkeys((*TOKEN_SUFFIXES, *SPEC_READERS)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help=f"a litdata or MDS folder; a {', '.join(_DATA_SUFFIXES)} file; a folder or a glob",
    )
    parser.add_argument(
        "--block-size", type=int, metavar="N", help="count blocks of N tokens, and what they drop"
    )
    parser.add_argument("--dtype", metavar="D", help="the dtype of raw files, such as uint16")
    parser.add_argument("--column", metavar="NAME", help="the column of a table that holds tokens")
    parser.add_argument(
        "--vocab-size", type=int, metavar="N", help="read all tokens and report ids outside 0..N-1"
    )


def execute(args: argparse.Namespace) -> Report:
    for flag, number in (("--block-size", args.block_size), ("--vocab-size", args.vocab_size)):
        if number is not None:
            whole_number(flag, number, least=1)

    _refuse_to_overwrite_data(args.json, args.paths)

    if args.block_size is args.vocab_size is args.dtype is args.column is None:
        files = find_files(args.paths, _DATA_SUFFIXES)
        specs = {f: SPEC_READERS[suffix_of(f)](f) for f in files if suffix_of(f) in SPEC_READERS}
        if not _may_be_tokens(specs):
            return describe_arrays(specs, [file for file in files if file not in specs])
    shards = read_corpus(args.paths, args.dtype, args.column)
    report = describe_tokens(shards, args.block_size, args.vocab_size)
    if args.vocab_size is not None:
        with _progress_bar() as progress:
            scan = scan_shards(shards, args.vocab_size, None, progress)
        report.findings[:0] = scan.findings
        report.details |= scan.details
        report.summary += f"; {scan.summary}"
        if scan.details["max_id"] is not None:
            report.sections["dataset"].append(f"largest id  {scan.details['max_id']}")
    return report


def _refuse_to_overwrite_data(target: str | None, paths: list[str]) -> None:
    """In `--json *.bin`, the first shard would be taken for the report's name."""
    if target is None or target == "-" or not os.path.isfile(target) or not os.path.getsize(target):
        return
    read = filter(os.path.exists, find_files(paths, _DATA_SUFFIXES))
    if suffix_of(target) in _DATA_SUFFIXES or any(os.path.samefile(target, f) for f in read):
        raise UsageError(f"won't write the JSON report over {target}, which holds data")


def _may_be_tokens(specs: dict[str, dict[str, ShapeDtypeStruct]]) -> bool:
    """Without a flag that says so, only .npy files of one integer dtype and one axis are, and
    tables with a column that has a usual name for tokens."""
    if specs and all(map(arrow.claims, specs)):
        usual = [[named[n] for n in USUAL_COLUMNS if n in named] for named in specs.values()]
        return all(len(found) == 1 and found[0].dtype.kind in "iu" for found in usual)
    if any(suffix_of(file) != ".npy" for file in specs):
        return False
    kinds = {(spec.ndim, spec.dtype) for named in specs.values() for spec in named.values()}
    return len(kinds) <= 1 and all(ndim == 1 and dtype.kind in "iu" for ndim, dtype in kinds)


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    from rich.console import Console
    from rich.progress import Progress as Bar

    console = Console(stderr=True)
    with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("scanning tokens", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
