"""The learning rate over the job's true length, and whether its schedule fits that length.

The rate is known at each step that ran. Between those, and past the job's end, it comes from the
schedule's formula, provided that this gives the rates that were seen.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Batch, Conclude, Step
from shapespec.run.kernel.learning import Rate, RateFormula, Schedule, Update
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.counters import counters, has_short_epochs, rates_by, true_step
from shapespec.run.values.draws import Draws

_MIN_ZERO_STEPS, _MIN_STEPS, _MIN_EPOCHS = 5, 10, 4
_POINTS, _CHECKED, _MAX_CURVES = 120, 24, 4
_MAX_COUNT = 10**9
# A rate of at most this share of the peak, for at least this share of the job.
_ZERO, _NEXT_TO_ZERO = (1e-6, 0.1), (1e-3, 0.4)
_NEARLY = 0.9  # of a warm-up
_BARELY = 0.55  # of a decay
_SIZED_ALIKE = 0.03
_MIN_SHARE = 0.1  # of the job's steps; an optimizer with fewer is only tried out
_PACE_STEPS = 40


class _Point(NamedTuple):
    position: int
    rate: float
    counts: tuple[int, ...] = ()  # of each schedule
    backwards: int = 0


@dataclass
class _History:
    """What one optimizer was seen to do."""

    location: Location
    given_rate: float | None = None
    points: list[_Point] = field(default_factory=list)
    schedules: Sequence[Schedule] = ()
    batches: int | None = None  # in an epoch


@dataclass
class _Curve:
    location: Location
    steps: list[int]  # in the job's own numbers
    rates: list[float]
    formula: RateFormula | None = None
    count: int = 0  # of that schedule, at the last step
    is_fresh: bool = True  # whether it began at its start, and not at a checkpoint
    follows_scores: bool = False
    passes: int = 1  # backward passes to a step
    given_rate: float | None = None
    epochs: float = 1
    is_by_epoch: bool = False  # so a shortened epoch leaves its schedule right

    @property
    def length(self) -> int:
        return self.steps[-1] - self.steps[0] + 1

    @property
    def pace(self) -> str:
        return f"the schedule is stepped {self.count:,} times in {self.length:,} optimizer steps"


def listen(session: Session) -> None:
    histories: dict[Hashable, _History] = {}
    functional = _Functional(session)
    lengths: deque[int | None] = deque([None], maxlen=1)  # of the loader that was read last

    def updated(update: Update) -> None:
        if update.has_gradients and update.rates and None not in update.rates:
            history = _History(update.built_at, update.given_rate, batches=lengths[-1])
            history, budget = histories.setdefault(update.optimizer, history), session.budget
            rate = max(rate or 0.0 for rate in update.rates)
            counts = tuple(schedule.count for schedule in update.schedules)
            history.points.append(_Point(budget.position, rate, counts, budget.backwards))
            history.schedules = update.schedules

    def conclude() -> None:
        # Of the optimizers that one line builds, as for k folds, the last stands for all.
        by_line = {history.location: history for history in histories.values()}
        curves = [_curve_of(session, each) for each in list(by_line.values())[-_MAX_CURVES:]]
        curves = curves or functional.curves()
        if curves:
            session.report.details["learning_rate"] = [*map(_data_of, curves)]
            _judge(session, curves, share=len(by_line) / max(len(histories), 1) or 1)

    session.events.on(Batch, lambda batch: lengths.append(batch.length))
    session.events.on(Update, updated)
    session.events.at(Conclude, conclude)


def _curve_of(session: Session, history: _History) -> _Curve:
    points, schedules = history.points, history.schedules
    seen = {true_step(session, point.position): point for point in points}
    rates = {step: point.rate for step, point in seen.items()}
    curve = _Curve(schedules[-1].built_at if schedules else history.location, [], [])
    curve.follows_scores = any(schedule.follows_scores for schedule in schedules)
    curve.given_rate = history.given_rate
    curve.passes = max(points[:2][-1].backwards - points[0].backwards, 1)
    curve.is_fresh = max(points[0].counts, default=0) <= 1
    curve.is_by_epoch = bool(schedules) and len({point.counts for point in points[:4]}) == 1
    curve.count = max(points[-1].counts, default=0)
    # A schedule that is made of others is built after them.
    for index in reversed(range(len(points[0].counts))):
        checked = [*points[:: len(points) // _CHECKED + 1], points[-1]]
        own = rates_by(session, schedules[index].formula, [x.counts[index] for x in checked])
        if own and np.allclose(own, [x.rate for x in checked], 1e-3, 1e-9 * max(rates.values())):
            curve.formula, curve.count = schedules[index].formula, points[-1].counts[index]
            steps = [step for step in _spread(min(seen), max(seen)) if step not in seen]
            counts = np.interp(steps, list(seen), [x.counts[index] for x in seen.values()])
            found = rates_by(session, curve.formula, counts.astype(int).tolist())
            rates |= dict(zip(steps, found, strict=False))
            break
    curve.steps = sorted(rates)
    curve.rates = [rates[step] for step in curve.steps]
    curve.epochs = curve.length * curve.passes / history.batches if history.batches else 1
    return curve


def _spread(first: int, last: int) -> list[int]:
    return sorted({round(step) for step in np.linspace(first, last, _POINTS)})


class _Functional:
    """An optimizer that is a function. Its schedule's count is found in the state that it returns.

    One call may make many updates, as in a scan, or one in several, so its pace is measured.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._rates: dict[Location, Rate] = {}
        self._changes: list[tuple[int, int]] = []  # positions, and the count before each
        self._optimizers = 0
        session.events.on(Rate, self._note_rate)
        session.events.at(Step, self._note_step)

    def _note_rate(self, rate: Rate) -> None:
        before = self._rates.get(where := user_location())
        if before is None or before.state is None:  # a constant may only turn the sign
            self._rates[where] = rate

    def _note_step(self) -> None:
        budget = self._session.budget
        states = {rate.state for rate in self._rates.values()} - {None}
        if not self._rates or len(self._changes) > 2 or budget.gaps:
            return
        self._optimizers = self._optimizers or budget.optimizers
        if states and budget.position < _PACE_STEPS:
            found = counters(self._session).items()
            counts = [n for path, n in found if getattr(path[-1], "family", None) in states]
            if counts and (not self._changes or max(counts) != self._changes[-1][1]):
                self._changes.append((budget.position, max(counts)))

    def curves(self) -> list[_Curve]:
        session, budget = self._session, self._session.budget
        total = true_step(session, budget.position + 1) - 1
        scheduled = {where: rate for where, rate in self._rates.items() if rate.state}
        if not total or len(scheduled) > 1 or not self._rates:
            return []
        if not scheduled:
            sizes = [rates_by(session, rate.formula, [0]) for rate in self._rates.values()]
            steps, rate = [1, total], max(sizes)
            return [_Curve(next(iter(self._rates)), steps, rate * 2)] if all(sizes) else []
        ((where, (formula, _)),) = scheduled.items()
        if len(self._changes) < 3 or self._optimizers != budget.optimizers:
            far = rates_by(session, formula, _far_counts(0))
            return [_Curve(where, [1, total], [0.0, 0.0])] if far and not any(far) else []
        (_, first), (earlier, low), (later, high) = self._changes
        pace, steps = (high - low) / (later - earlier), _spread(1, total)
        counts = [first + int((step - 1) * pace) for step in steps]
        rates = rates_by(session, formula, counts) if pace > 0 else []
        passes = round(1 / pace) if 0 < pace < 1 else 1
        curve = _Curve(where, steps, rates, formula, counts[-1], not first, passes=passes)
        return [curve] if rates else []


def _data_of(curve: _Curve) -> dict[str, Any]:
    stride = len(curve.steps) // (2 * _POINTS) + 1
    kept = sorted({*range(0, len(curve.steps), stride), len(curve.steps) - 1})
    points = [[curve.steps[n], curve.rates[n]] for n in kept if math.isfinite(curve.rates[n])]
    return {"file": curve.location.file, "line": curve.location.line, "points": points}


def _judge(session: Session, curves: list[_Curve], share: float) -> None:
    """`share` is about that of the job's steps which the last optimizer of each line makes."""
    has_ended = not (session.stopped or session.raised)
    if not any(rate for curve in curves for rate in curve.rates):
        curve = curves[0]
        rises = any(rates_by(session, curve.formula, [curve.count + 1, 2 * curve.count + 2]))
        if curve.length >= _MIN_ZERO_STEPS and (has_ended or not rises):
            message = f"the learning rate is 0 in all {curve.length:,} steps, so no weight moves"
            help = "check the rate and its schedule, as for an integer division or a length of 0"
            session.add(
                "warning", "zero-learning-rate", message, help=help, location=curve.location
            )
        return
    # Where the drawn scores stop improving, they may lower the rate and end the job.
    is_stalled = session.extension(Draws).outlook.plateau is not None
    total = max(curve.steps[-1] for curve in curves)
    for curve in curves:
        if curve.follows_scores or curve.length < max(_MIN_STEPS, _MIN_SHARE * share * total):
            continue
        # One of several optimizers may be switched off by hand.
        is_planned = curve.formula is not None or (not is_stalled and len(curves) == 1)
        may_lag = has_short_epochs(session) and not curve.is_by_epoch
        is_dead = is_planned and _judge_end(session, curve)
        if has_ended and curve.is_fresh and not (is_stalled or is_dead or may_lag):
            _judge_length(session, curve)


def _judge_end(session: Session, curve: _Curve) -> bool:
    peak, is_each_step = max(curve.rates), curve.count >= 0.9 * curve.length
    for level, least in (_ZERO, _NEXT_TO_ZERO)[: 1 + is_each_step] if peak > 0 else ():
        last_live = max(n for n, rate in enumerate(curve.rates) if rate > level * peak)
        start = curve.steps[last_live + 1 :][:1]
        if start and (share := (curve.steps[-1] - start[0] + 1) / curve.length) >= least:
            size = "0" if not max(curve.rates[last_live + 1 :]) else f"below {level * peak:.2g}"
            session.add(
                "warning",
                "zero-learning-rate",
                f"the learning rate falls from {peak:.3g} to {size} by step {start[0]:,} of "
                f"{curve.steps[-1]:,}, so {share:.0%} of the steps learn next to nothing",
                notes=(curve.pace,) * bool(curve.count),
                help="size the schedule in the unit in which it is stepped: epochs, steps or ranks",
                location=curve.location,
            )
            return True
    return False


def _far_counts(count: int) -> list[int]:
    far = np.geomspace(count + 1, _MAX_COUNT, 2 * _POINTS)
    return sorted({*_spread(0, count), *(round(each) for each in far)})


def _judge_length(session: Session, curve: _Curve) -> None:
    report = partial(session.add, "warning", "schedule-length", location=curve.location)
    help = "size the schedule in the unit in which it is stepped: epochs, steps or batches"
    last, counts = curve.rates[-1], _far_counts(curve.count)
    if curve.formula is None:
        target = curve.given_rate or 0
        if last < _NEARLY * target and _is_straight_rise(curve):
            report(_warm_up_message(curve, target), help=help)
        return
    if end := _end_in_epochs(session, curve):
        report(
            f"the schedule's decay is over after {end:,} of the job's {curve.length:,} steps, "
            f"as if it counted the {curve.epochs:,.0f} epochs",
            notes=(curve.pace,),
            help=help,
        )
    if not curve.count or not (rates := rates_by(session, curve.formula, counts)):
        return
    turn = next((n for n in range(1, len(rates)) if rates[n] < rates[n - 1]), len(rates))
    top = rates.index(max(rates[:turn]))
    if counts[top] > curve.count:
        has_top = top < len(rates) - 1  # unlike the rise of a range test
        if has_top and last < _NEARLY * rates[top]:
            near = rates_by(session, curve.formula, _spread(counts[top - 1], counts[top + 1]))
            report(_warm_up_message(curve, max(*near, rates[top])), notes=(curve.pace,), help=help)
        return
    end = _end_of_decay(session, curve, counts[top:], rates[top:])
    if end and curve.count <= _BARELY * end and _is_sized_for(session, curve, end):
        report(
            f"the job ends {curve.count / end:.1%} of the way through a schedule of {end:,} steps, "
            f"with the learning rate still at {last:.3g}, from {rates[top]:.3g}",
            notes=(curve.pace,),
            help=help,
        )


def _end_in_epochs(session: Session, curve: _Curve) -> int | None:
    """The count at which a decay that is stepped with each update ends, if it fits the epochs."""
    epochs = round(curve.epochs)
    if epochs < _MIN_EPOCHS or curve.count < _MIN_STEPS * epochs:
        return None
    counts = sorted({*_spread(0, epochs + 1), *_spread(epochs + 1, 2 * epochs), curve.count})
    if not (rates := rates_by(session, curve.formula, counts)):
        return None
    top = rates.index(max(rates))
    low = rates.index(min(rates[top:]), top)
    is_deep = rates[low] <= max(rates) / 2
    return counts[low] if is_deep and epochs / 2 <= counts[low] <= epochs + 1 else None


def _warm_up_message(curve: _Curve, peak: float) -> str:
    reached = curve.rates[-1]
    return (
        f"the warm-up outlasts the job: at its last step, {curve.steps[-1]:,}, the learning rate "
        f"is {reached:.3g}, which is {reached / peak:.1%} of {peak:.3g}"
    )


def _is_straight_rise(curve: _Curve) -> bool:
    """As a warm-up that the job computes by itself."""
    steps, rates = np.array(curve.steps) - curve.steps[0], np.array(curve.rates)
    line = rates[0] + (rates[-1] - rates[0]) * steps / max(steps[-1], 1)
    return bool(rates[-1] > 4 * rates[0] and np.allclose(rates, line, 0, 0.02 * rates[-1]))


def _end_of_decay(
    session: Session, curve: _Curve, counts: list[int], rates: list[float]
) -> int | None:
    """The count at which the rate first gets to its lowest, if that is past the job's end."""
    for _ in range(3):  # each round narrows it down
        pairs = enumerate(pairwise(rates))
        turn = next((n for n, (a, b) in pairs if b > a and a < rates[0]), len(rates) - 1)
        low = rates.index(min(rates[: turn + 1]))
        if not low or counts[low] <= curve.count or counts[low] >= _MAX_COUNT:
            return None
        end, counts = counts[low], _spread(counts[low - 1], counts[low : low + 2][-1])
        if not (rates := rates_by(session, curve.formula, counts)) or len(counts) < _POINTS:
            break
    return counts[rates.index(min(rates))] if rates else end


def _is_sized_for(session: Session, curve: _Curve, end: int) -> bool:
    """Whether a length is the job's: in steps or in batches, of one rank or of all."""
    factors = [curve.passes, session.world_size]
    products = {math.prod(some) for n in range(3) for some in combinations(factors, n)}
    return any(math.isclose(end, n * curve.length, rel_tol=_SIZED_ALIKE) for n in products)
