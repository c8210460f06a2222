"""Choosing the numbers for each value that a job asks for.

A draw is typical unless one of three things holds. A *score* (one float, or a comparison with
labels) is drawn as for a model that improves with each step, so that early stopping lets the job
go on. A loop that keeps asking with no step in between is steered to its end. And an `Outlook`
from an earlier attempt steers what stopped the job there.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from shapespec.core.errors import ShapeSpecError
from shapespec.core.trees import leaves_with_paths
from shapespec.report.locations import Location, user_location
from shapespec.run.kernel.events import Batch, Bounds, Evidence, Step
from shapespec.run.kernel.session import Session
from shapespec.run.values import fills
from shapespec.run.values.extremes import Extremes, selection_in, skewed_draws
from shapespec.run.values.fills import Target
from shapespec.run.values.graph import Data, Effect, Fills, Node, Question, ReplayError, Values
from shapespec.run.values.nearby import nearby_values

_FIRST_QUALITY, _LAST_QUALITY, _PERFECT_QUALITY = 0.35, 0.9, 3.0
_REDRAWS, _MAX_REDRAWN = 8, 4096  # a small mask is often empty or full by chance
# Draws on one line with no step or batch between. Enough to pass a context of 1,024 tokens.
_PATIENCE, _MIN_PATIENCE = 1100, 8
_MAX_LABELS = 1 << 22
_ELEMENTS_PER_WORK, _REPLAYED_PER_WORK, _DRAW_WORK = 500, 50_000, 10


@dataclass(frozen=True)
class Outlook:
    """How an attempt draws otherwise than the first."""

    is_perfect: bool = False  # every prediction is right, and equal shapes get equal numbers
    pinned: Mapping[Location, float] = field(default_factory=dict)  # one number for a line's scores
    truths: Mapping[Location, bool] = field(default_factory=dict)  # for a line's guesses
    plateau: int | None = None  # the step from which on the scores do not improve


class Guess(NamedTuple):
    """A truth value that went by arrays too large to replay."""

    location: Location
    truth: bool
    ops: int  # before it


class Draws:
    """One run's draws, as `session.extension(Draws)`."""

    def __init__(self, session: Session) -> None:
        self.outlook = Outlook()
        self.count = 0  # of the values that the job has asked for
        self.last_score: tuple[Location, float] | None = None
        self.last_guess: Guess | None = None
        # From the engines: an exact array as NumPy's, and a number for this rank's data.
        self.readers: list[Callable[[object], Data | None]] = []
        self.data_seed: Callable[[], int] = int
        self.extremes = Extremes(session, lambda: self.data_seed())
        self._session = session
        self._drawn: Counter[object] = Counter()
        self._scores: Counter[object] = Counter()  # since the last step
        self._in_a_row: Counter[Location] = Counter()
        self._endings: dict[Location, Iterator[int]] = {}
        self._batch: object = None
        session.events.on(Step, self._note_step)
        session.events.on(Batch, self._note_batch)

    def _note_step(self, _: Step) -> None:
        self._scores.clear()
        self._note_batch(None)

    def _note_batch(self, event: Batch | None) -> None:
        self._in_a_row.clear()
        self._endings.clear()
        if event is not None:
            self._batch = event.batch

    def answer(self, node: Node, how: str | None, *, is_size: bool = False) -> None:
        """Give a node its value. `how` names the job's request for the report."""
        while node.value is None:
            question = Question(node)
            replayed = sum(math.prod(each.shape) for each in question.recipes) // _REPLAYED_PER_WORK
            given = math.prod(node.shape) // _ELEMENTS_PER_WORK
            self._session.budget.spend(_DRAW_WORK + given + replayed)
            where = user_location() if question.is_guess() else None
            if where is not None and where in self.outlook.truths:
                question = Question(node, at_any_cost=True)
                if question.is_guess():
                    self.count += 1
                    node.keep(node.from_numpy(np.full(node.shape, self.outlook.truths[where])))
                    return
            try:
                question.keep(self._values_for(question, how, is_size))
            except ReplayError as error:
                error.node.make_source()
                continue
            if where is not None:
                truth = bool(node.to_numpy(node.value).item())
                self.last_guess = Guess(where, truth, self._session.budget.ops)

    def guess(self, likely: bool, assumption: str) -> bool:
        """A truth value that no draw can tell. If it stops the job, the other one is tried."""
        where = user_location()
        self.count += 1
        self.last_guess = Guess(
            where, self.outlook.truths.get(where, likely), self._session.budget.ops
        )
        if self.last_guess.truth == likely:
            self._session.assume(assumption, where)
        return self.last_guess.truth

    def seed_for(self, key: object) -> int:
        """For an operation that is random itself."""
        return int(self._random(key, self._drawn, 0).integers(1 << 62))

    def reachable(self, node: Node, allowed: range, ignored: int | None = None) -> Bounds | None:
        """A range that integers do take and that `allowed` does not hold. Nothing is kept."""
        question = Question(node)
        usual = self._typical(question)
        others = (values for _, values in skewed_draws(question, usual, {}))
        for number, values in enumerate(chain([question.try_replay(usual)], others)):
            data = np.empty(0) if values is None else node.to_numpy(values[node])
            if (data := data[data != ignored]).size:
                low, high = int(data.min()), int(data.max())
                if low not in allowed or high not in allowed:
                    return Bounds(low, high, Evidence.REACHABLE if number else Evidence.PRESENT)
        return None

    def _values_for(self, question: Question, how: str | None, is_size: bool) -> Values:
        if not question.sources:
            return question.replay({}, mend_nan=True)
        node, where = question.node, user_location()
        is_single = math.prod(node.shape) == 1 and not is_size
        targets = self._targets(question, is_single)
        is_score = is_single and (node.kind == "f" or bool(targets))
        judges = is_score or (is_single and node.kind == "b" and not question.has(Effect.PICKS))
        self.count += 1
        if judges and where in self.outlook.pinned:
            chosen = self._pinned(question, self.outlook.pinned[where])
        elif is_score or targets:
            chosen = self._improving(question, targets, shrinks=is_score)
        else:
            chosen = self._typical(question)
        values = self._replayed(question, chosen)
        if how is not None and not is_score:
            values = self._otherwise(question, chosen, values, targets, is_size)
        if judges:
            self.last_score = where, float(abs(node.to_numpy(values[node]).item()))
        if how is not None:
            manner = "as for a model that improves with each step" if is_score else "at random"
            self._session.assume(f"{how} needed unknown values, which were drawn {manner}", where)
        return values

    def _otherwise(
        self,
        question: Question,
        chosen: Fills,
        values: Values,
        targets: Mapping[Node, Target],
        is_size: bool,
    ) -> Values:
        """Other values than the first that came, where a loop or a size calls for them."""
        node, where = question.node, user_location()
        self._in_a_row[where] += 1
        if self._has_lost_patience(where) and (node.kind == "b" or question.has(Effect.PICKS)):
            self._session.assume("a loop that waits for a certain output was given it", where)
            return self._ending(question, chosen, values, where)
        selection = selection_in(question, is_size)
        if selection is None:
            return values
        is_branch = node.kind == "b" and math.prod(node.shape) == 1
        if not is_branch and not targets and math.prod(selection.node.shape) <= _MAX_REDRAWN:
            for _ in range(_REDRAWS):
                if selection.condition(values) is None:
                    break
                values = question.try_replay(self._typical(question)) or values
        return self.extremes.visit(question, selection, chosen, values, targets) or values

    def _replayed(self, question: Question, chosen: Fills) -> Values:
        """A kernel may want positive numbers, as `log` does, and a model may well give those."""
        values = question.try_replay(chosen)
        if values is None:
            values = question.try_replay(self._typical(question, positive=True))
        return values or question.replay(chosen, mend_nan=True)

    def _random(self, key: object, counts: Counter[object], salt: int) -> np.random.Generator:
        """By shape and turn, so that neither the job's lines nor its other draws have a say."""
        counts[key] += not self.outlook.is_perfect
        turn = max(counts[key], 1)
        return np.random.default_rng(zlib.crc32(repr(key).encode()) << 64 | salt << 32 | turn)

    def _noise(self, node: Node, counts: Counter[object], positive: bool = False) -> Data:
        source = node.source()
        if source.seed is not None:
            return fills.typical(node, np.random.default_rng(source.seed), positive=positive)
        salt = 0 if source.is_replicated else self.data_seed()
        return fills.typical(node, self._random(node.shape, counts, salt), positive=positive)

    def _typical(self, question: Question, *, positive: bool = False) -> dict[Node, Data]:
        return {node: self._noise(node, self._drawn, positive) for node in question.sources}

    def _pinned(self, question: Question, number: float) -> Fills:
        return {
            node: np.full_like(data, number) if node.kind == "f" else data
            for node, data in self._typical(question).items()
        }

    def _improving(
        self, question: Question, targets: Mapping[Node, Target], *, shrinks: bool
    ) -> Fills:
        """Each evaluation gets the same noise as the one before, and a model that is better."""
        budget, chosen = self._session.budget, {}
        step = min(self._plateau(question), budget.position)
        progress = step / max(budget.max_steps, step + 1)
        quality = _FIRST_QUALITY + (_LAST_QUALITY - _FIRST_QUALITY) * progress
        if self.outlook.is_perfect:
            quality = _PERFECT_QUALITY + progress
        for node in question.sources:
            if node in targets:
                noise, rows = self._noise(node, self._scores), self._scores["rows"]
                chosen[node] = fills.aimed(noise, targets[node], quality, rows)
                self._scores["rows"] += 0 if self.outlook.is_perfect else targets[node].data.size
            elif shrinks and node.kind == "f":
                scale = fills.error_at(quality) / fills.error_at(_FIRST_QUALITY)
                chosen[node] = np.asarray(self._noise(node, self._scores) * scale)
            else:
                chosen[node] = self._noise(node, self._drawn)
        return chosen

    def _plateau(self, question: Question) -> float:
        """Ranks that score different data stop improving at different steps."""
        if self.outlook.plateau is None or self.outlook.is_perfect:
            return math.inf
        is_shared = all(node.source().is_replicated for node in question.sources)
        return self.outlook.plateau * (1 + (0 if is_shared else self.data_seed() % 101 / 200))

    def _targets(self, question: Question, is_single: bool) -> dict[Node, Target]:
        """What each source predicts: data that the record compares it with, or else the labels
        at hand, for predictions that go to the host to be scored there."""
        found: dict[Node, Target] = {}
        arrays: Iterable[Data] = [
            node.to_numpy(node.value)
            for node in reversed(question.exact)
            if math.prod(node.shape) <= _MAX_LABELS
        ]
        has_labels = bool(arrays)
        if not is_single and not has_labels and question.node.kind != "b":
            arrays = list(islice(self._labels_at_hand(), 64))
        squashed = question.has(Effect.SQUASHES) or question.node.kind != "f"
        regression = (is_single or not has_labels) and question.node.kind == "f"
        for node in question.sources if arrays else ():
            source = node.source()
            if node.kind == "f" and not source.sign and not source.is_replicated:
                target = fills.target_of(
                    node.shape, arrays, squashed=squashed, regression=regression
                )
                if target is not None and not found:
                    found[node] = target
        return found

    def _labels_at_hand(self) -> Iterator[Data]:
        held: list[object] = []
        with suppress(ShapeSpecError):
            held += [leaf for _, leaf in leaves_with_paths(self._batch)][::-1][:16]
        for value in chain(held, nearby_values(depth=1) if self.outlook.is_perfect else ()):
            is_numbers = isinstance(value, list) and value and type(value[0]) in (int, float)
            data = value if type(value) is np.ndarray else None
            with suppress(ValueError, TypeError):
                data = np.asarray(value) if is_numbers else data
            for read in self.readers if data is None else ():
                data = read(value) if data is None else data
            kinds = "biuf" if self.outlook.is_perfect else "biu"
            if data is not None and data.dtype.kind in kinds and data.size <= _MAX_LABELS:
                yield data

    def _has_lost_patience(self, where: Location) -> bool:
        draws, is_late = self._in_a_row[where], self._session.budget.is_half_idle
        return draws > _PATIENCE or (is_late and draws > _MIN_PATIENCE)

    def _ending(self, question: Question, chosen: Fills, values: Values, where: Location) -> Values:
        """Give a truth value its other side, or pick the id that the loop may be waiting for."""
        node = question.node
        if node.kind == "b" and not question.has(Effect.PICKS):
            usual = node.to_numpy(values[node])
            others = (other for _, other in skewed_draws(question, chosen, {}))
            return next((v for v in others if (node.to_numpy(v[node]) != usual).all()), values)
        places = max(source.shape[-1] if source.shape else 1 for source in question.sources)
        if where not in self._endings:
            held = [n for n in nearby_values() if type(n) is int and 0 <= n < places]
            likely = dict.fromkeys([places - 1, *held, *range(min(places, 4))])
            self._endings[where] = chain(likely, count())
        skew = fills.favouring(next(self._endings[where]) % places)
        steered = {each: skew(x) if each.kind == "f" else x for each, x in chosen.items()}
        return question.try_replay(steered) or values
