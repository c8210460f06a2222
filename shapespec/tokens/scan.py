"""Reading every token, for ids outside the vocabulary and signs of a wrong width."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import numpy as np

from shapespec.core.errors import SpecTypeError
from shapespec.core.token_width import wrong_width_sign
from shapespec.report.findings import Finding, Report
from shapespec.report.text import plural
from shapespec.tokens.arguments import whole_number
from shapespec.tokens.corpus import Paths, read_corpus
from shapespec.tokens.formats.files import Shard

PIECE_BYTES = 2**26  # mapped at a time, and one task for an executor
MAX_PENDING = 1024  # tasks handed to an executor ahead of their results
MAX_FILES_LISTED = 20
MAX_IDS_LISTED = 5  # of each file
_WINDOW = 2**16  # tokens compared at a time, once a piece is known to hold a bad id
_SAMPLE = 1024

Progress = Callable[[int, int], object]


class _Piece(NamedTuple):
    shard: Shard
    first: int
    tokens: int
    scan_id: UUID  # Dask would answer an equal task from an earlier scan's result


@dataclass
class _Tally:
    """What was found in a piece, or in several pieces of one file."""

    largest: int
    outside: int = 0
    examples: list[tuple[int, int]] = field(default_factory=list)  # offset and id
    width_sign: tuple[int, str] | None = None  # offset and reason

    def add(self, later: _Tally) -> None:
        self.largest = max(self.largest, later.largest)
        self.outside += later.outside
        self.examples = (self.examples + later.examples)[:MAX_IDS_LISTED]
        self.width_sign = self.width_sign or later.width_sign


def scan_tokens(
    path: Paths,
    vocab_size: int,
    *,
    dtype: object = None,
    column: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Report:
    """Read all tokens in bounded memory; report ids outside `range(vocab_size)` and wrong widths.

    `path`, `dtype` and `column` are as for `TokenBlocks`. An `executor`'s workers must see the
    files under the same paths. `progress` is called with the tokens done and the tokens in all.
    The report also has `scanned`, `max_id`, `out_of_range` (a count) and `bad_ids` (the first few).
    """
    if executor is not None and not hasattr(executor, "submit"):
        raise SpecTypeError(f"executor needs a submit(), got a {type(executor).__name__}")
    if progress is not None and not callable(progress):
        raise SpecTypeError(f"progress is a function of two counts, got {progress!r:.60}")
    return scan_shards(read_corpus(path, dtype, column), vocab_size, executor, progress)


def scan_shards(
    shards: list[Shard], vocab_size: int, executor: Executor | None, progress: Progress | None
) -> Report:
    vocab_size = whole_number("vocab_size", vocab_size, least=1)
    shards = list({shard._replace(parts=None): shard for shard in shards}.values())
    total, done = sum(shard.tokens for shard in shards), 0
    tallies: dict[Shard, _Tally] = {}
    for piece, tally in _scan_pieces(_pieces(shards), vocab_size, executor):
        if tallies.setdefault(piece.shard, tally) is not tally:
            tallies[piece.shard].add(tally)
        done += piece.tokens
        if progress is not None:
            progress(done, total)
    return _report(tallies, vocab_size, total)


def _pieces(shards: list[Shard]) -> Iterator[_Piece]:
    scan_id = uuid4()
    for shard in shards:
        step = PIECE_BYTES // shard.dtype.itemsize
        for first in range(0, shard.tokens, step):
            yield _Piece(shard, first, min(step, shard.tokens - first), scan_id)


def _scan_pieces(
    pieces: Iterable[_Piece], vocab_size: int, executor: Executor | None
) -> Iterator[tuple[_Piece, _Tally]]:
    """In order. `Executor.map` would hold a future for every piece of the corpus."""
    if executor is None:
        yield from ((piece, _scan_piece(piece, vocab_size)) for piece in pieces)
        return
    pending: deque[tuple[_Piece, Future[_Tally]]] = deque()

    def collect(leaving: int) -> Iterator[tuple[_Piece, _Tally]]:
        while len(pending) > leaving:
            piece, future = pending.popleft()
            yield piece, future.result()

    try:
        for piece in pieces:
            pending.append((piece, executor.submit(_scan_piece, piece, vocab_size)))
            yield from collect(MAX_PENDING)
        yield from collect(0)
    finally:
        for _, future in pending:
            future.cancel()


def _scan_piece(piece: _Piece, vocab_size: int) -> _Tally:
    ids = piece.shard.map(piece.first, piece.tokens, prefault=True)
    # Seen as unsigned, a negative id is a very large one, so one pass finds both faults.
    unsigned = ids.view(ids.dtype.str.replace("i", "u"))
    highest = min(vocab_size - 1, np.iinfo(ids.dtype).max)
    tally = _Tally(int(unsigned.max()), width_sign=_width_sign(ids, piece.first))
    if tally.largest <= highest:
        return tally
    tally.largest = int(ids.max())
    for start in range(0, len(ids), _WINDOW):
        outside = unsigned[start : start + _WINDOW] > highest
        tally.outside += int(np.count_nonzero(outside))
        if room := MAX_IDS_LISTED - len(tally.examples):
            offsets = (start + np.flatnonzero(outside)[:room]).tolist()
            tally.examples += [(piece.first + at, int(ids[at])) for at in offsets]
    return tally


def _width_sign(ids: np.ndarray[Any, Any], first: int) -> tuple[int, str] | None:
    """Sampled at both ends and between them, as files of two widths may have been joined."""
    last = max(len(ids) - _SAMPLE, 0) // 8 * 8  # a whole id of any width begins here
    for start in dict.fromkeys((0, last // 16 * 8, last)):
        if reason := wrong_width_sign(ids[start : start + _SAMPLE]):
            return first + start, reason
    return None


def _report(tallies: dict[Shard, _Tally], vocab_size: int, total: int) -> Report:
    outside = [(shard, tally) for shard, tally in tallies.items() if tally.outside]
    misread = [(shard, tally.width_sign) for shard, tally in tallies.items() if tally.width_sign]
    listed = outside[:MAX_FILES_LISTED]
    findings = [_range_finding(shard, tally, vocab_size) for shard, tally in listed]
    findings += [_width_finding(shard, *sign) for shard, sign in misread[:MAX_FILES_LISTED]]
    count = sum(tally.outside for _, tally in outside)
    summary = f"scanned {plural(total, 'token')}, "
    if count:
        summary += f"{count:,} outside the vocabulary, in {plural(len(outside), 'file')}"
    else:
        summary += "all inside the vocabulary"
    if max(len(outside), len(misread)) > MAX_FILES_LISTED:
        summary += f"; only the first {MAX_FILES_LISTED} files with each fault are listed"
    details = {
        "scanned": total,
        "max_id": max((tally.largest for tally in tallies.values()), default=None),
        "out_of_range": count,
        "bad_ids": [
            {"file": shard.path, "offset": offset, "byte": _byte(shard, offset), "id": token}
            for shard, tally in listed
            for offset, token in tally.examples
        ],
    }
    return Report(findings, summary=summary, details=details)


def _byte(shard: Shard, offset: int) -> int | None:
    return None if shard.parts else shard.byte_of(offset)


def _range_finding(shard: Shard, tally: _Tally, vocab_size: int) -> Finding:
    offset, token = tally.examples[0]
    notes = [
        f"id {id_} at offset {at}" + ("" if shard.parts else f" (byte {shard.byte_of(at)})")
        for at, id_ in tally.examples
    ]
    notes.append(
        f"{tally.outside:,} of this file's {plural(shard.tokens, 'token')} outside; "
        f"the largest id is {tally.largest}"
    )
    if tally.width_sign:
        fix = "the dtype looks wrong; see the token-width warning"
    elif token < 0:
        fix = f"negative ids are labels to ignore, or ids that overflowed {shard.dtype}"
    else:
        fix = f"use the tokenizer that wrote the file, or a vocabulary of {tally.largest + 1}"
    message = f"token id {token} at offset {offset} is outside a vocabulary of {vocab_size}"
    return Finding("error", "token-range", message, shard.path, notes=tuple(notes), help=fix)


def _width_finding(shard: Shard, offset: int, reason: str) -> Finding:
    return Finding(
        "warning",
        "token-width",
        f"the tokens may not be {shard.dtype}: from offset {offset}, {reason}",
        shard.path,
        help="read the file with the dtype that it was written with",
    )
