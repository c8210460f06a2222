"""A job that trains on from a checkpoint of its own is the job that saved it.

The state at each save is kept. When a new optimizer begins on weights from one of those saves, and
the job has also taken back its optimizer or its counters, the two states are compared.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from shapespec.report.locations import Location, user_location
from shapespec.report.text import plural
from shapespec.run.kernel.checkpoints import (
    Averaged,
    FirstUpdate,
    OptimizerState,
    PlaceNotKept,
    Saved,
    Stamp,
)
from shapespec.run.kernel.events import Batch, Conclude, Fetch, Finish
from shapespec.run.kernel.learning import Update
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.summary import batch_leaves
from shapespec.run.skipping.counters import (
    Counters,
    are_restored,
    continued,
    counters,
    rates_by,
    true_step,
)
from shapespec.run.skipping.restart import Remembered
from shapespec.run.values.draws import Draws

_WATCHED = 3  # updates after a start
_MAX_SAVES = 512
_RATIO = 1.25  # of two rates that differ by enough to matter
_NEGLIGIBLE = 0.01
_AHEAD = sorted({0, *(round(1.3**power) for power in range(60))})  # counts of a schedule
_HASHED = 4096  # elements of each array


@dataclass(eq=False)
class _Reading:
    """One pass over a loader."""

    name: str
    length: int | None
    contents: list[int] = field(default_factory=list)  # of its first batches
    given: int = 0
    is_over: bool = False


@dataclass(eq=False)
class _Start:
    """One optimizer's training."""

    first: FirstUpdate
    position: int
    counters: Counters
    is_restart: bool
    reading: _Reading | None
    given: int  # batches until its first update
    rates: list[float] = field(default_factory=list)  # the first few
    counts: list[int] = field(default_factory=list)  # of its schedules, at the last of those
    latest_rate: float | None = None
    last_position: int = 0
    saved: Counters = field(default_factory=dict)  # at its latest save
    reads_once: bool = True
    averages: dict[int, set[Stamp | None]] = field(default_factory=dict)  # what each began as
    waiting: list[_Save] = field(default_factory=list)  # for its next rate


@dataclass(eq=False)
class _Save:
    location: Location
    position: int
    counters: Counters
    is_exact: bool  # nothing has been skipped until then
    start: _Start | None = None
    state: OptimizerState | None = None
    rates: list[float] = field(
        default_factory=list
    )  # of the steps before and after it, and its own
    is_within_pass: bool = False
    has_averages: bool = False


def listen(session: Session) -> None:
    _Resumes(session)


class _Resumes:
    def __init__(self, session: Session) -> None:
        self._session, self._budget, events = session, session.budget, session.events
        self._starts: dict[Hashable, _Start] = {}
        self._owners: dict[int, _Start] = {}  # of each weight
        self._saves: dict[tuple[int, Hashable], _Save] = {}
        self._resumed: list[tuple[_Save, _Start]] = []
        self._readings: dict[str, _Reading] = {}
        self._reading: _Reading | None = None  # that gave the last batch
        self._is_asked = self._is_new_pass = self._loses_place = self._has_ended = False
        self._started_optimizers = -1
        events.on(FirstUpdate, self._note_start)
        events.on(Update, self._note_update)
        events.on(Averaged, self._note_average)
        events.on(Saved, self._note_save)
        events.on(Fetch, self._note_fetch)
        events.on(Batch, self._note_batch)
        events.at(PlaceNotKept, lambda: setattr(self, "_loses_place", True))
        events.at(Conclude, lambda: setattr(self, "_has_ended", not session.stopped))
        events.at(Finish, self._report)

    def _note_fetch(self, fetch: Fetch) -> None:
        self._is_asked, self._is_new_pass = True, fetch.is_first

    def _note_batch(self, batch: Batch) -> None:
        name = batch.origin.loader
        if self._is_new_pass or name not in self._readings:
            self._readings[name] = _Reading(name, batch.length)
        self._is_asked, self._reading = False, self._readings[name]
        reading = self._reading
        is_starting = self._started_optimizers != self._budget.optimizers
        if len(reading.contents) == reading.given < 2 and (is_starting or reading.contents):
            reading.contents.append(_contents_of(self._session, batch.batch))
        reading.given += 1
        reading.is_over = batch.origin.position + 1 == batch.length

    def _note_start(self, first: FirstUpdate) -> None:
        session, reading = self._session, self._reading
        is_restart = session.extension(Remembered).is_restart
        facts = self._budget.position, counters(session), is_restart, reading
        self._starts[first.state.optimizer] = _Start(first, *facts, reading.given if reading else 0)

    def _note_update(self, update: Update) -> None:
        if (start := self._starts.get(update.optimizer)) is None or not update.has_gradients:
            return
        rate = max((rate for rate in update.rates if rate is not None), default=0.0)
        if not start.rates:
            self._started_optimizers = self._budget.optimizers
            self._owners |= dict.fromkeys(start.first.state.addresses, start)
            stamp = start.first.weights
            key = (stamp.step if stamp and stamp.step else -1), start.first.state.kind
            if (save := self._saves.get(key)) is not None and _is_resumed(
                self._session, save, start
            ):
                self._resumed.append((save, start))
        if len(start.rates) < _WATCHED:
            start.rates.append(rate)
            start.counts = [schedule.count for schedule in update.schedules]
        while start.waiting:
            start.waiting.pop().rates.append(rate)
        start.latest_rate, start.last_position = rate, self._budget.position
        start.reads_once &= self._reading is start.reading

    def _note_average(self, event: Averaged) -> None:
        if (start := self._owners.get(event.weight)) is not None:
            start.averages.setdefault(event.weight, set()).add(event.began_as)

    def _note_save(self, saved: Saved) -> None:
        position = self._budget.position
        for state in saved.states:
            start, key = self._starts.get(state.optimizer), (position, state.kind)
            if start is None or start.latest_rate is None or len(self._saves) >= _MAX_SAVES:
                continue
            if (save := self._saves.get(key)) is None or save.start is not start:
                if save and save.start and save.start.last_position > start.last_position:
                    continue  # that of an earlier stage, which is still around
                is_exact = self._budget.first_skip is None
                save = _Save(user_location(), position, counters(self._session), is_exact, start)
                save.rates.append(start.latest_rate)
                has_run_out = self._is_asked and self._reading is start.reading
                save.is_within_pass = not (
                    start.reading is None or start.reading.is_over or has_run_out
                )
                start.saved = save.counters
                start.waiting.append(save)
                self._saves[key] = save
            save.state, save.has_averages = state, bool(start.averages)
            save.rates += [] if state.rate is None else [state.rate]

    def _report(self) -> None:
        for save, start in self._resumed:
            assert start.first.weights is not None
            differences = list(self._differences(save, start))
            _warn(self._session, save, start.first.weights.location, differences)

    def _differences(self, save: _Save, start: _Start) -> Iterator[str]:
        then, now, before = save.state, start.first.state, save.start
        assert then is not None and before is not None
        steps = true_step(self._session, save.position) - true_step(self._session, before.position)
        if then.has_moments and not now.has_moments:
            yield f"the optimizer's moments, from {plural(steps, 'step')}, are gone"
        elif (then.steps or 0) > 2 and now.steps is not None and now.steps <= 1:
            yield f"the optimizer's step count is back at {now.steps}, from {steps:,}"
        yield from _rate_differences(self._session, save, start)
        if save.has_averages and (lost := _lost_averages(start, then.addresses)):
            yield lost
        if then.loss_scale and now.loss_scale and not 0.5 <= now.loss_scale / then.loss_scale <= 2:
            yield f"the loss scale is {now.loss_scale:g}, and was {then.loss_scale:g}"
        total = true_step(self._session, before.last_position) - before.position
        if steps >= _NEGLIGIBLE * total and self._rewinds_data(save, start, steps):
            assert start.reading is not None
            yield (
                f"{start.reading.name} is back at its first batch while the steps count on, so the "
                f"data of {plural(steps, 'step')} is read again in a job that makes one pass"
            )

    def _rewinds_data(self, save: _Save, start: _Start, steps: int) -> bool:
        before = save.start
        if before is None or before.reading is None or start.reading is None or self._loses_place:
            return False
        first, again = before.reading.contents, start.reading.contents
        is_same = len(set(first)) == 2 and again[:1] == first[:1]
        is_one_pass = before.reads_once and start.reads_once
        is_one_pass &= self._has_ended or before.reading.length is None
        counts_on = any(
            save.counters[path] - before.counters[path] >= max(steps / 2, 2)
            for path in continued(before.counters, save.counters, before.saved, start.counters)
        )
        is_rewound = is_same and start.given == before.given and save.is_within_pass
        return is_rewound and is_one_pass and counts_on


def _contents_of(session: Session, batch: object) -> int:
    value = 0
    for _, leaf in batch_leaves(batch):
        found = (read(leaf) for read in session.extension(Draws).readers)
        data = leaf if hasattr(leaf, "tobytes") else next((x for x in found if x is not None), None)
        if data is not None and hasattr(data, "flat"):
            value = zlib.crc32(data.flat[:: data.size // _HASHED + 1].tobytes(), value)
    return value


def _is_resumed(session: Session, save: _Save, start: _Start) -> bool:
    """And not a fine-tuning, which takes only the weights and may well count on in memory."""
    assert save.start is not None
    paths = continued(save.start.counters, save.counters, save.start.saved, start.counters)
    return start.first.was_loaded or are_restored(
        session, paths, start.counters, start.first.numbers
    )


def _rate_differences(session: Session, save: _Save, start: _Start) -> Iterator[str]:
    before, then, rate = save.start, save.state, start.rates[0]
    assert before is not None and then is not None
    low, high = min(save.rates), max(save.rates)
    is_off = not low / _RATIO <= rate <= high * _RATIO
    starts_over = all(map(math.isclose, start.rates, before.rates))
    # After a skip the saved rate may lag behind one that is computed anew from the step.
    is_scheduled = not math.isclose(before.rates[0], low) or not math.isclose(low, high)
    if is_off and (starts_over or (save.is_exact and is_scheduled and start.is_restart)):
        yield f"the learning rate is {rate:.3g}, and was {save.rates[-1]:.3g}"
    if len(then.schedules) == len(before.counts) == len(start.counts):
        found = (_schedule_difference(session, save, start, n) for n in range(len(start.counts)))
        yield from [*filter(None, found)][-1:]  # one that is made of others is built after them


def _schedule_difference(session: Session, save: _Save, start: _Start, index: int) -> str | None:
    """A schedule may well count from 0 again, if it then gives the rates that were to come."""
    assert save.start is not None and save.state is not None
    (old, saved), (new, count) = save.state.schedules[index], start.first.state.schedules[index]
    first = save.start.first.state.schedules[index][1]
    has_caught_up = start.counts[index] > max(save.start.counts[index], first + _WATCHED)
    if old.built_at != new.built_at:  # a later stage has its own
        return None
    if saved <= first or count != first or has_caught_up or old.is_told_its_count:
        return None
    wanted = rates_by(session, old.formula or new.formula, [saved + n for n in _AHEAD])
    coming = rates_by(session, new.formula, [count + n for n in _AHEAD])
    if (
        not wanted
        or not coming
        or not any(math.isclose(wanted[0], x, rel_tol=1e-3) for x in save.rates)
    ):
        return None
    factor = start.rates[0] / coming[0] if new.multiplies and coming[0] else 1
    gap = max(abs(factor * a - b) for a, b in zip(coming, wanted, strict=True))
    if (share := gap / max(*wanted, *coming, math.ulp(0))) <= _NEGLIGIBLE:
        return None
    return (
        f"the {new.name} at {new.built_at} counts from {count} again and not from {saved:,}, "
        f"which moves the rate by up to {share:.0%} of its peak"
    )


def _lost_averages(now: _Start, live: frozenset[int]) -> str | None:
    lost = [
        stamps
        for stamps in now.averages.values()
        if not any(x is not None and x.reset_at is None and x.address not in live for x in stamps)
    ]
    if 2 * len(lost) <= len(now.averages):
        return None
    how = "starts again from the live weights" if any(lost[0]) else "is not the one that was saved"
    return f"the moving average of {plural(len(lost), 'weight')} {how}"


def _warn(session: Session, save: _Save, loaded_at: Location, differences: list[str]) -> None:
    if differences:
        session.add(
            "warning",
            "resume-mismatch",
            f"the job that resumes from this checkpoint is not the same job: {differences[0]}",
            notes=(
                *differences[1:],
                f"saved at {save.location}, after step {true_step(session, save.position):,}",
            ),
            help="save that state with the weights, and load it before training goes on",
            location=loaded_at,
        )
