"""A dry run's pass over a loader: its first batches, the unusual ones, and its last.

A `Pass` moves through phases, each a method that gives the next batch. `_next_leading` hands on
the first batches in order, for most of the step budget. `_next_scanned` then reads ahead for
batches unlike those seen, and `_next_chosen` hands on what it found, and the last batch. Code that
calls `next()` with no guard counts on the loader's true length, so it gets `_next_refilled` or
`_next_in_order`, which cut nothing. For late code, `_next_whole` fills a pass up to its true
length, most of which a jump then `skip`s.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from shapespec import integrations
from shapespec.report.locations import is_user_file, user_location
from shapespec.run.job import frames
from shapespec.run.kernel.budget import BACKWARDS_PER_STEP
from shapespec.run.kernel.events import Batch, BatchOrigin, Fetch
from shapespec.run.kernel.reading import reading
from shapespec.run.loaders import batch_checks, reading_loops
from shapespec.run.loaders.account.uses import Uses
from shapespec.run.loaders.readers import Item, Reader, take
from shapespec.run.loaders.records import Cut, GoesWhole, Record, Records, Shortened
from shapespec.run.loaders.scan import Scan
from shapespec.run.loaders.selection import (
    RANK_PERIOD,
    BatchSelection,
    longest_whole_pass,
    rank_count,
)
from shapespec.run.loaders.summary import Novelty, batch_leaves

_SCAN_SECONDS = 8.0
_MAX_RESERVE = 7  # steps left for the last batch and for later epochs
_MAX_ACCUMULATED = 2 * BACKWARDS_PER_STEP + 2
_FULL_STREAM_BATCHES = 100_000  # a full dry run has to end, though its stream may not
_ENDLESS_BATCHES = 10**7
_BATCH_WORK, _ROWS_PER_WORK, _BYTES_PER_WORK = 10, 4, 20_000
_FEW = 4  # batches, which late code reads sooner than skip


class Pass:
    def __init__(
        self, records: Records, record: Record, reader: Reader, reopen: Callable[[], Reader]
    ) -> None:
        self.reader = reader
        self.over = False
        self._records, self._record, self._reopen = records, record, reopen
        self._session = session = records.session
        self._first = not record.scanned
        self._whole = longest_whole_pass(session.budget.max_steps, session.world_size)
        self._lead = max(
            1, session.budget.max_steps - max(1, min(session.budget.max_steps // 3, _MAX_RESERVE))
        )
        # Not a bound method: without a cycle, workers end as soon as the loop is left.
        self._phase: Callable[[Pass], Item] = Pass._next_leading
        self._queue: deque[Item] = deque()
        self._cut: Cut | None = None
        self._given = self._rows = self._read = self._first_position = self._first_work = 0
        self._stack: frames.Stack = ()
        self._site: reading_loops.ReadingLoop | None = None
        self._limit: int | None = None  # of the batches that the loop would really take
        self._location = user_location()
        self._start = self._latest = (session.budget.steps, session.budget.backwards)
        self._steps_per_batch = 1
        self._may_overrun = self._prefetched = self._trained = self._endless = False
        self._warn_if_read = self._in_step = False
        self._was_asked = self._went_whole = self._has_skipped = self._needs_reopening = False
        self._latest_batch: Callable[[], Any] | None = None  # while it only repeats one
        self._number = record.passes = record.passes + 1
        record.after_training |= self._start != (0, 0)
        self._uses = session.extension(Uses)
        self._use = self._uses.begin(record.name, reader.dataset, reader.order)

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def given(self) -> int:
        return self._given

    @property
    def length(self) -> int | None:
        return self.reader.length or self._record.length

    @property
    def left(self) -> int | None:
        """The batches that a real pass would still give."""
        length = self.length
        if self._in_step and self._limit is not None:
            length = self._limit
        return None if length is None else max(length - self._given, 0)

    @property
    def surely_left(self) -> int:
        return max(self._record.read - self._given, 0)

    @property
    def steps_left_out(self) -> int:
        """If it went on to its chosen batches now."""
        steps = self._session.budget.position - self._first_position + self._prefetched
        batches = max((self.left or 0) - len(self._queue), 0)
        return round(batches * steps / max(self._given, 1))

    @property
    def is_trained_on(self) -> bool:
        return self._trained

    @property
    def is_whole(self) -> bool:
        return self._phase is Pass._next_whole and not self.over

    def skip(self, count: int) -> None:
        """Count batches as given."""
        self._given += count
        self._has_skipped = True
        if self._phase is Pass._next_in_order and self._record.length is not None:
            self._phase = Pass._next_refilled
        if self._cut is None and self.left is not None:
            self._keep_last(self.left)  # the queue held all the rest of a short epoch

    def _keep_last(self, count: int) -> None:
        while len(self._queue) > count:
            self._queue.popleft()

    def repeat(self, is_on: bool) -> None:
        """While on, give one batch over and over, to wrappers that must count each."""
        if is_on and self._phase is Pass._next_chosen and not self._went_whole:
            self._needs_reopening = self._scan.reached_end  # the scan has left nothing to read
        self._latest_batch = cache(lambda: self._next_filler().batch) if is_on else None

    def hurry(self) -> None:
        """Give no more of the first batches, but only the unusual ones and the last."""
        self._lead = 1

    def shorten(self) -> None:
        """Go on to the last batch after all."""
        if self.is_whole:
            self._phase, self._went_whole = Pass._next_chosen, False
            self._records.cuts.extend(filter(None, [self._cut]))

    def iterate_again(self) -> None:
        """A loop starts on this very iterator."""
        self._warn_if_read = self.over and self._given > 0

    def next_batch(self) -> Any:
        if self.over:
            self._check_reuse()
            raise StopIteration
        if self._latest_batch is not None:
            self._given += 1
            return self._latest_batch()
        self._session.events.emit(Fetch(is_first=not self._given))
        self._note_training()
        try:
            item = self._phase(self)
        except StopIteration:
            self._end()
            raise
        self._count(item)
        self._uses.give(self._use, self._location, item.position + 1 == self.length)
        origin = BatchOrigin(self._record.name, item.position)
        source = item.source and item.source._replace(epoch=self._number, location=self._location)
        self._session.events.emit(Batch(_payload(item.batch), origin, self.reader.length, source))
        return item.batch

    def _note_training(self) -> None:
        """Note whether the loop trained on the previous batch, and how many steps it took."""
        records, session = self._records, self._session
        now = (session.budget.steps, session.budget.backwards)
        if not self._stack:
            self._first_position, self._first_work = session.budget.position, session.budget.work
            self._stack, self._location, self._start = frames.current_stack(), user_location(), now
            self._site = reading_loops.reading_site()
            records.running.add(self)
            if self._record.trained or self._stack in records.trained_from:
                session.budget.allowance = 0
            else:
                is_within = session.budget.steps < session.budget.max_steps
                self._may_overrun = is_within and not session.budget.is_whole
        elif now != self._latest:
            self._trained = self._record.trained = True
            records.trained_from.add(self._stack)
            self._steps_per_batch = max(self._steps_per_batch, now[0] - self._latest[0])
        elif self._given == 1:
            self._prefetched = True
        self._latest = now

    def _count(self, item: Item) -> None:
        rows = item.rows or _leading_size(item.batch)
        self._given, self._rows = self._given + 1, self._rows + rows
        nbytes = sum(getattr(leaf, "nbytes", 0) for _, leaf in batch_leaves(item.batch))
        self._session.budget.spend(_BATCH_WORK + rows // _ROWS_PER_WORK + nbytes // _BYTES_PER_WORK)
        self._record.given += 1
        if self._cut is not None:
            self._cut.given, self._cut.rows = self._given, self._rows
        if not self._endless:
            self._session.budget.note_progress()
            if self._may_overrun and self._trained:
                steps = self._steps_per_batch * (2 if self._prefetched else 1)
                budget = self._session.budget
                budget.allowance = max(budget.allowance, budget.steps + steps)

    def _end(self) -> None:
        self.over = True
        self._records.running.discard(self)
        self._queue.clear()
        if self._cut is not None:
            self._cut.ended = self._cut.is_over = True
            self.reader.close()
        if self._given:
            return
        record, reader = self._record, self.reader
        if record.given and reader.length != 0:
            self._records.warn(
                batch_checks.used_up(f"the data behind {record.name}"), self._location
            )
        elif not any(cut.rows == reader.samples for cut in self._records.cuts):  # built on a cut
            self._records.warn(batch_checks.empty_epoch(record.name, reader), self._location)

    def _check_reuse(self) -> None:
        site = self._site
        again = self._warn_if_read and site == reading_loops.reading_site()
        if again and site and not site.by_next and reading_loops.runs_through(site.loop):
            self._records.warn(
                batch_checks.used_up(f"the iterator of {self._record.name}"), self._location
            )

    def _observe(self, item: Item) -> Novelty:
        record, where = self._record, self._location
        self._read += 1
        record.repeats += item.repeats
        record.read = max(record.read, self._read)
        novelty = record.summary.observe(item.position, _payload(item.batch))
        record.signs.observe(_payload(item.batch), record.summary)
        self._use.observe(item, _payload(item.batch))
        for path, remark in item.remarks:
            key = path[-1] if path else None
            if (remark.code, path) not in record.remarked:
                record.remarked.add((remark.code, path))
                handled = reading_loops.is_turned_back(where.file or "", where.line or 0, key)
                if remark.code != "transposed-list" or not handled:
                    self._records.warn(remark, remark.location or where)
        if item.position + 1 == self.reader.length and record.last_batch != "read":
            record.last_batch = "inferred" if item.inferred else "read"
        return novelty

    def _next_in_order(self) -> Item:
        try:
            item = take(self.reader)
        except StopIteration:
            self._note_end()
            raise
        self._observe(item)
        return item

    def _note_end(self) -> None:
        record, reader = self._record, self.reader
        record.scanned = True
        if self._use.read is not None:
            self._use.read.end(reader.position + 1)
        if reader.position >= 0 or not record.given:
            record.length = reader.position + 1
            if record.last_batch != "read":
                record.last_batch = "inferred" if reader.inferred else "read"

    def _next_leading(self) -> Item:
        if self._wants_leading():
            return self._next_in_order()
        if not self._first and not frames.expects_an_end():
            self._endless, self._phase = True, Pass._next_in_order
        else:
            self._begin_scan()
        return self._phase(self)

    def _wants_leading(self) -> bool:
        session, given = self._session, self._given
        length = self._record.length if self.reader.length is None else self.reader.length
        lengths = [length, *(other.reader.length for other in self._partners())]
        if self._has_skipped or session.budget.is_whole:
            return session.budget.is_whole
        if session.budget.keeps_evaluations and not self._record.trained:
            return True
        if given > 1 and session.budget.is_late and (length or math.inf) > given + _FEW:
            return self._first and not self._trained and given < self._lead
        if not given or any(n is not None and given <= n <= self._whole for n in lengths):
            return True
        if session.world_size > 1:
            return given < self._whole - RANK_PERIOD
        steps = session.budget.steps - self._start[0]
        accumulating = session.budget.backwards > self._start[1] and session.budget.has_optimizer
        wanted = min(2, self._lead) if self._first else 1
        if accumulating and steps < wanted and session.budget.steps < session.budget.max_steps:
            return given < _MAX_ACCUMULATED
        return (
            self._first
            and given < self._lead
            and not (steps and session.budget.steps >= self._lead)
        )

    def _partners(self) -> list[Pass]:
        """The passes that the same loop reads side by side with this one, as through `zip`."""
        mine = (self._site and self._site[:2]) or self._stack
        others = (other for other in self._records.running if other is not self)
        return [
            other for other in others if mine == ((other._site and other._site[:2]) or other._stack)
        ]

    def _begin_scan(self) -> None:
        session, reader = self._session, self.reader
        alone, full = session.world_size == 1, session.full and self._first
        partners = self._partners()
        self._in_step = bool(partners)
        limits = [reading_loops.batch_limit(), *(other.reader.length for other in partners)]
        reached = (n for n in limits if n is not None and n < (reader.length or math.inf))
        stop = self._limit = min(reached, default=None)
        if full and stop is None and (reader.length or math.inf) > _ENDLESS_BATCHES:
            stop = None if reader.seekable else _FULL_STREAM_BATCHES
        count = None if self._first or not alone else 0
        seconds = _SCAN_SECONDS if alone else math.inf
        if self._first and not partners:
            with reading():
                self._record.odd_samples = reader.seek_odd_samples(self._rows)
        odd = self._record.odd_samples.indices if self._first and self._record.odd_samples else ()
        self._scan = Scan(reader, full=full, count=count, stop=stop, seconds=seconds, hurry=alone)
        spares = self._whole - self._given if reader.length is None or not alone else 0
        self._selection = BatchSelection(spares, full and alone and not partners, odd)
        self._record.scanned = True
        self._phase = Pass._next_scanned

    def _next_scanned(self) -> Item:
        if not self._queue:
            for item in self._scan:
                self._selection.offer(item, self._observe(item))
                self._session.budget.note_progress()
                if early := self._selection.overflow():
                    self._note_cut()
                    self._queue.extend(early)
                    break
            else:
                self._end_scan()
                return self._phase(self)
        return self._queue.popleft()

    def _end_scan(self) -> None:
        ended, selection = self._scan.reached_end, self._selection
        if ended:
            self._note_end()
        length, count = self._record.length, None
        if self._has_skipped:
            count = None
        elif self._session.world_size > 1:
            count = rank_count(length or self._whole, self._whole) - self._given
        elif ended and length is not None and length <= self._whole:
            count = length - self._given
        elif self._in_step:
            count = 1  # an unusual batch would put it out of step with the others
        self._queue.extend(selection.chosen(count))
        self._selection = BatchSelection(0, False)
        if not ended or self._given + len(self._queue) != length:
            self._note_cut()
        self._endless = self._record.last_batch == "not reached" and not self._in_step
        self._phase = Pass._next_chosen

    def _note_cut(self) -> None:
        if self._cut is None:
            stack = tuple(entry for entry in self._stack if is_user_file(entry[0].co_filename))
            self._cut = Cut(
                self._record, stack, self._site, self.reader.samples, self._given, self._rows
            )
            self._records.cuts.append(self._cut)
            self._session.events.emit(Shortened(self._cut))
            budget = self._session.budget
            each = (budget.work - self._first_work) / max(self._given, 1)
            budget.leave_out(0 if self._trained else each * (self.left or 0))

    def _next_chosen(self) -> Item:
        session = self._session
        # Where no end was found, the budget is better spent on more batches than left over.
        spending = self._endless and session.budget.steps > self._start[0] and self._limit is None
        spending &= session.world_size == 1
        if self._goes_on_whole():
            return self._next_whole()
        if self._queue:
            item = self._queue.popleft()
        elif self._cut is None:
            raise StopIteration
        elif not frames.expects_an_end():
            return self._begin_refill()
        elif spending and session.budget.steps < session.budget.max_steps:
            item = self._next_in_order()
        else:
            raise StopIteration
        has_more = self._queue or (spending and session.budget.steps + 1 < session.budget.max_steps)
        if self._cut is not None and not has_more:
            self._cut.ended = True
            self._records.final_batches += not self._went_whole
        return item

    def _goes_on_whole(self) -> bool:
        events, is_late = self._session.events, self._session.budget.is_late
        wants = events.wants(GoesWhole)
        is_near_end = len(self._queue) <= 1 or self._has_skipped or (is_late and not self._first)
        is_trained = self._trained or self._record.trained
        if self._was_asked or not (wants and self._cut and is_trained and is_near_end):
            return False
        self._was_asked = True
        if not (
            self._has_skipped or (frames.expects_an_end() and any(events.ask(GoesWhole(self))))
        ):
            return False
        self._keep_last(1 if is_late else self.left or 1)
        if self._cut in self._records.cuts:
            self._records.cuts.remove(self._cut)
        self._needs_reopening = self._scan.reached_end or self.reader.seekable
        self._phase, self._went_whole = Pass._next_whole, True
        return True

    def _next_whole(self) -> Item:
        if self.left is not None and self.left <= len(self._queue):
            self._phase, self._endless = Pass._next_chosen, False
            return self._next_chosen()
        try:
            return self._next_filler()
        except StopIteration:  # it can be read only once, or its end was not known
            self.shorten()
            self._endless = False
            return self._next_chosen()

    def _next_filler(self) -> Item:
        if self._needs_reopening:
            self._needs_reopening = False
            self.reader.close()
            self.reader = self._reopen()
        return take(self.reader)

    def _begin_refill(self) -> Item:
        """A bare `next()` counts on the loader's true length, so it gets that many batches."""
        self._endless = True
        if self._scan.reached_end or self.reader.seekable:
            self.reader.close()
            self.reader = self._reopen()
        self._phase = Pass._next_refilled
        return self._phase(self)

    def _next_refilled(self) -> Item:
        if self._record.length is not None and self._given >= self._record.length:
            if self._cut is not None and self._cut in self._records.cuts:
                self._records.cuts.remove(self._cut)
            raise StopIteration
        return take(self.reader)


def _payload(batch: object) -> object:
    """What the loop will see of a batch that a library has wrapped."""
    inner = integrations.first_answer("unwrap_batch", batch) if type(batch) is dict else None
    return batch if inner is None else inner


def _leading_size(batch: object) -> int:
    shapes = (getattr(leaf, "shape", ()) for _, leaf in batch_leaves(batch))
    return next((shape[0] for shape in shapes if shape and type(shape[0]) is int), 1)
