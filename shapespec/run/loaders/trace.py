"""`trace_loader`: the batches that an epoch can produce, from a sample of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shapespec.core.errors import SpecTypeError, SpecValueError
from shapespec.report.codes import INCONCLUSIVE
from shapespec.report.findings import Finding, Severity
from shapespec.report.locations import error_location, user_location
from shapespec.report.text import plural, printable
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.releases import unsupported_release
from shapespec.run.kernel.session import Diagnosis, current_session, diagnosis_of
from shapespec.run.loaders import batch_checks
from shapespec.run.loaders.account.epochs import EpochSamples, figure_line
from shapespec.run.loaders.describe import loader_data, loader_lines
from shapespec.run.loaders.errors import worker_error
from shapespec.run.loaders.opening import open_for_trace
from shapespec.run.loaders.readers import Item, Reader, StreamReader, is_indexed, length_of, take
from shapespec.run.loaders.scan import Scan
from shapespec.run.loaders.state import save_state, seed_globals
from shapespec.run.loaders.summary import Summary, Variant

_LEADING = 2
_MAX_FAILURES = 10
_STREAM_SECONDS = 20.0
_COPYABLE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


@dataclass(frozen=True, repr=False)
class LoaderTrace:
    """What `trace_loader` found. The `notes` say what it could not see or could not undo."""

    spec: Any
    variants: list[Variant]
    findings: list[Finding]
    ranges: dict[str, tuple[int, int]]
    length: int | None
    batches_read: int
    last_batch: Literal["read", "inferred", "not reached"]
    notes: list[str]
    data: dict[str, int | None]  # `samples`, and the `repeated` and `skipped` ones of an epoch
    _data: dict[str, Any] = field(compare=False)

    @property
    def complete(self) -> bool:
        """Whether every batch of the epoch was read."""
        return self.last_batch == "read" and self.batches_read == self.length

    def to_dict(self) -> dict[str, Any]:
        """The spec and the coverage as JSON data, as a dry run's report lists them."""
        return copy.deepcopy({**self._data, "data": self.data, "notes": self.notes})

    def __repr__(self) -> str:
        lines = loader_lines(self._data)
        if self.data["repeated"] or self.data["skipped"]:
            lines.append(figure_line("  data", self.data))
        lines += [f"  note: {note}" for note in self.notes]
        return "\n".join([*map(printable, lines), *map(str, self.findings)])


def trace_loader(
    loader: Iterable[Any],
    *,
    full: bool = False,
    batches: int | None = None,
    progress: bool | None = None,
) -> LoaderTrace:
    """Read a seeded, spread-out sample of a loader's batches and its last one.

    `full` reads them all, with a bar unless `progress` is False; `batches` sets the size of the
    sample, or with `full` a limit. The loader's order, position and random state are as before.

    >>> import numpy as np
    >>> trace_loader([np.zeros((4, 3), "int8"), np.zeros((1, 3), "int8")]).spec
    int8[B, 3]
    """
    _check_arguments(loader, batches)
    if isinstance(loader, _COPYABLE_ITERATORS):
        loader = list(copy.copy(loader))
    tracer = _Tracer()
    with Patches() as undo:
        one_shot = save_state(loader, undo)
        seed_globals(undo)
        advance = (
            _progress_bar(undo, length_of(loader))
            if progress or (full and progress is None)
            else None
        )
        tracer.read(loader, undo, full, batches, advance)
    if getattr(loader, "num_workers", 0):  # the workers have read copies of the dataset
        one_shot = [name for name in one_shot if "sampler" in name]
    if one_shot and tracer.summary.count:
        taken = plural(tracer.summary.count, "batch", "batches")
        tracer.notes.append(
            f"{one_shot[0]} is a one-shot iterator and can't be rewound: tracing consumed {taken}, "
            "so build it again before training"
        )
    trace = tracer.result()
    if (session := current_session()) is not None:
        session.traced_loaders.append(trace.to_dict())
        session.report.findings += [f for f in trace.findings if f not in session.report.findings]
    return trace


def _check_arguments(loader: object, batches: object) -> None:
    if isinstance(loader, (str, bytes, Mapping)) or not (
        isinstance(loader, Iterable) or is_indexed(loader)
    ):
        hint = "; call it first" if callable(loader) else ""
        if isinstance(loader, Mapping):
            hint = "; pass one loader at a time, or a single batch in a list"
        kind = type(loader).__name__
        raise SpecTypeError(f"trace_loader needs an iterable of batches, got a {kind}{hint}")
    if batches is not None and (type(batches) is not int or batches < 1):
        raise SpecValueError(f"batches must be a positive int, got {batches!r}")


def _progress_bar(undo: Patches, total: int | None) -> Callable[[], None]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    # No thread and no redirection, since the loader may be about to fork its workers.
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    if not bar.disable:
        undo.enter_context(bar)
    task = bar.add_task("tracing batches", total=total)
    drawn = [0.0]

    def advance() -> None:
        bar.advance(task)
        if bar.get_time() - drawn[0] > 0.1:
            drawn[0] = bar.get_time()
            bar.refresh()

    return advance


class _Tracer:
    def __init__(self) -> None:
        self.summary, self.signs = Summary(), batch_checks.ValueSigns()
        self.samples = EpochSamples()
        self.notes: list[str] = []
        self.location = user_location()
        self.failures = 0
        self.reader: Reader = StreamReader(iter(()), None)
        self._findings: dict[object, Finding] = {}
        self._ended = False

    def read(
        self,
        loader: object,
        undo: Patches,
        full: bool,
        batches: int | None,
        advance: Callable[[], None] | None,
    ) -> None:
        for item in self._items(loader, undo, full, batches):
            self.summary.observe(item.position, item.batch)
            self.signs.observe(item.batch, self.summary)
            self.samples.order = self.reader.order
            self.samples.observe(item, item.batch)
            for path, remark in item.remarks:
                self._add("warning", remark, key=(remark.code, path))
            if advance is not None:
                advance()

    def _items(
        self, loader: object, undo: Patches, full: bool, batches: int | None
    ) -> Iterator[Item]:
        """The batches to look at. An error of the loader's becomes a finding."""
        try:
            self.reader = open_for_trace(loader, undo, self.fail)
            yield from self._sample(self.reader, full, batches)
        except _TooManyFailures:
            self.notes.append(f"tracing stopped after {self.failures} batches had failed")
        except Exception as error:
            self._report(error, self.reader.position + (not self.reader.seekable))

    def _sample(self, reader: Reader, full: bool, batches: int | None) -> Iterator[Item]:
        leading = min(_LEADING, batches or _LEADING)
        try:
            for _ in range(leading):
                yield take(reader)
        except StopIteration:
            self._ended = True
            return
        count = None if batches is None else max(batches - leading, 1)
        stop = batches if full else None
        scan = Scan(reader, full=full, count=count, stop=stop, seconds=_STREAM_SECONDS)
        yield from scan
        self._ended = scan.reached_end

    def fail(self, error: Exception, position: int) -> None:
        """Hear of a batch that failed, after which the loader can go on."""
        self._report(error, position)
        if self.failures >= _MAX_FAILURES:
            raise _TooManyFailures

    def _report(self, error: Exception, position: int) -> None:
        if release := unsupported_release(error):
            raise release from None
        self.failures += 1
        plain = Diagnosis("exception", f"{type(error).__name__}: {error}")
        found = diagnosis_of(error) or worker_error(error) or plain
        where = found.location or error_location(error)
        notes = (*found.notes, f"in batch {position}")
        located = Diagnosis(
            found.code,
            found.message or plain.message,
            notes,
            found.help,
            where if where.file else None,
        )
        self._add("warning" if found.code in INCONCLUSIVE else "error", located, located.message)

    def _add(self, severity: Severity, found: Diagnosis, key: object) -> None:
        where = found.location or self.location
        finding = Finding(
            severity, found.code, found.message or "", *where, found.notes, found.help
        )
        self._findings.setdefault(key, finding)

    def result(self) -> LoaderTrace:
        summary, reader = self.summary, self.reader
        if self._ended and not summary.count and not self.failures:
            self._add("warning", batch_checks.empty_epoch("the loader", reader), "empty")
        for found in self.signs.token_widths():
            self._add("warning", found, found.code)
        length = reader.position + 1 if self._ended else reader.length
        if self._ended:
            self.samples.end(reader.position + 1)
        if overlap := self.samples.overlap_of_workers("the loader"):
            self._add("warning", overlap, overlap.code)
        if self._ended and reader.length not in (None, length):
            self.notes.append(f"len() says {reader.length:,} batches, but there are {length:,}")
        last: Literal["read", "inferred", "not reached"] = "not reached"
        if self._ended:
            last = "inferred" if reader.inferred else "read"
        coverage = {"length": length, "read": summary.count, "last_batch": last}
        data = loader_data("loader", summary, reader.batch_size, coverage)
        return LoaderTrace(
            spec=summary.joined(reader.batch_size),
            variants=list(summary.variants.values()),
            findings=sorted(self._findings.values(), key=lambda found: found.severity),
            ranges={path: (low, high) for path, (low, high) in data["ranges"].items()},
            length=length,
            batches_read=summary.count,
            last_batch=last,
            notes=[*self.notes, *summary.irregularities()],
            data=self.samples.figures(),
            _data=data,
        )


class _TooManyFailures(BaseException):
    """Not an `Exception`, as it has to pass through the handlers of a loader's wrappers."""
