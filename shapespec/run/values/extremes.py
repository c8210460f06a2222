"""Trying the rare draws that kill real jobs: nothing selected, exactly one, or everything.

The first time that a size follows values on some line, the sources are skewed until the mask or
the routing is extreme, and a copy of the run goes on from there for one step. Only the sources are
changed, so each such execution could happen. If a copy fails, the run gets a warning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.run.isolation.trials import Trials
from shapespec.run.job.frames import outside_frames
from shapespec.run.kernel.events import Collective, Conclude
from shapespec.run.kernel.session import Session
from shapespec.run.values import fills
from shapespec.run.values.fills import Target
from shapespec.run.values.graph import Effect, Fills, Node, Question, Values

_MAX_PLACES = 32
_MAX_ELEMENTS = 1 << 26  # replayed in the search at one place
_MAX_SKEWED_ALONE = 3

_NOTHING = "no element passes the test"
_ONE = "exactly one element passes the test"
_ALL = "every element passes the test"
_SAME = "all rows make the same choice, so that other choices get none"
_ALONE = "one row is alone in its choice"
_LOW, _HIGH = "all values are very low", "all values are very high"
_HOST_SECONDS = 3.0  # of a copy whose work is in Python, where no operations are counted
_MAX_ON_HOST = 1 << 20
_HELP = "a typical step passes; handle this case, since a long run may meet it"
_RANK_HELP = "make the same collectives on every rank whatever it selects, or exchange sizes first"


class Selection(NamedTuple):
    """The mask and the choices that a size follows. One of them may be missing."""

    node: Node
    picks: Node | None
    is_size: bool = False  # of an array, and not a number that Python reads
    on_host: bool = False  # Python gets the numbers, and we can't see what it selects of them

    def condition(self, values: Values) -> str | None:
        """What is extreme about a mask, if anything is."""
        if self.node.kind != "b":
            return None
        data = self.node.to_numpy(values[self.node])
        return {1: _ONE, data.size: _ALL, 0: _NOTHING}.get(int(np.count_nonzero(data)))

    def conditions(self, values: Values) -> list[str]:
        found = [self.condition(values)]
        if self.picks is not None and (data := self.picks.to_numpy(values[self.picks])).size > 1:
            counts = np.unique(data, return_counts=True)[1]
            if counts.min() == counts.max() > 1 and len(counts) * counts[0] == data.size:
                found += [_SAME] * (len(counts) <= (data.shape[-1] if data.ndim > 1 else 1))
            elif counts.min() == 1 and 2 * counts.max() * len(counts) > data.size > 2 * len(counts):
                found.append(_ALONE)
        return [condition for condition in found if condition is not None]


def selection_in(question: Question, is_size: bool) -> Selection | None:
    """None where no size can follow: for one float, or one position such as a sampled token."""
    node = question.node
    arrays = [each for each in question.nearest_first() if math.prod(each.shape) > 1]
    is_array = math.prod(node.shape) > 1
    if node.kind == "f" and not is_size:
        return Selection(node, None, on_host=True) if is_array else None
    effects = {each: recipe.effect for each, recipe in question.recipes.items()}
    mask = next((each for each in arrays if each.kind == "b"), None)
    picks = next((n for n in arrays if n.kind == "i" and effects.get(n) is Effect.PICKS), None)
    counts = is_size or node.kind == "b" or question.has(Effect.COUNTS)
    nearest = mask or (picks if counts or is_array else None)
    on_host = is_array and not counts
    return None if nearest is None else Selection(nearest, picks, is_size, on_host)


def skewed_draws(
    question: Question, usual: Fills, targets: Mapping[Node, Target]
) -> Iterator[tuple[Fills, Values]]:
    """Draws in which all sources are skewed alike, and then those in which only one is."""
    free = [node for node in question.sources if node.kind == "f" and not node.source().sign]

    def candidates() -> Iterator[Fills]:
        for node, target in targets.items():
            for quality in (2.0, -1.0):
                yield {node: fills.aimed(usual[node], target, quality)}
        alone = [[node] for node in free] if 1 < len(free) <= _MAX_SKEWED_ALONE else []
        for nodes in (free, *alone) if free else ():
            for skew in fills.skews(has_channels=all(len(node.shape) > 3 for node in nodes)):
                yield {node: np.asarray(skew(usual[node])) for node in nodes}

    size = sum(math.prod(node.shape) for node in (*question.sources, *question.recipes))
    for _, changed in zip(range(max(_MAX_ELEMENTS // max(size, 1), 2)), candidates(), strict=False):
        if (values := question.try_replay(skewed := {**usual, **changed})) is not None:
            yield skewed, values


def _extreme_draws(
    question: Question, selection: Selection, usual: Fills, targets: Mapping[Node, Target]
) -> dict[str, Values]:
    if selection.node.kind == "f":
        shifted = islice(skewed_draws(question, usual, {}), 2)
        ordered = sorted((v for _, v in shifted), key=lambda v: _level(selection.node, v))
        return dict(zip((_LOW, _HIGH), ordered, strict=False))
    found: dict[str, tuple[Fills, Values]] = {}
    wanted = 3 * (selection.node.kind == "b") + 2 * (selection.picks is not None)

    def offer(skewed: Fills, values: Values | None) -> None:
        for condition in selection.conditions(values) if values is not None else ():
            assert values is not None
            found.setdefault(condition, (skewed, values))

    for skewed, values in skewed_draws(question, usual, targets):
        offer(skewed, values)
        if len(found) == wanted:
            break
    pairs = []
    if _NOTHING in found and _ONE not in found:
        pairs.append((found[_NOTHING][0], found[_ALL][0] if _ALL in found else usual))
    if _SAME in found:
        found.pop(_ALONE, None)
        alike = found[_SAME][0]
        pairs.append((alike, {node: -x if node.kind == "f" else x for node, x in alike.items()}))
    for most, odd in pairs:
        for node in question.sources[:_MAX_SKEWED_ALONE]:
            for mixed in fills.mixtures(most[node], odd[node]) if most[node].size else ():
                offer({**most, node: mixed}, question.try_replay({**most, node: mixed}))
    return {each: found[each][1] for each in (_NOTHING, _ONE, _ALL, _SAME, _ALONE) if each in found}


def _level(node: Node, values: Values) -> float:
    return float(node.to_numpy(values[node]).real.mean())


class _Diverging(NamedTuple):
    """The collectives of a copy, to compare with those that the run itself goes on to make."""

    start: int
    collectives: Sequence[Collective]
    is_whole: bool  # the copy got to the job's end
    condition: str


class Extremes:
    def __init__(self, session: Session, data_seed: Callable[[], int]) -> None:
        self._session, self._data_seed = session, data_seed
        self._places: set[object] = set()
        self._failures: list[Finding] = []
        self._diverging: list[_Diverging] = []
        self._first_seed = 0
        session.events.at(Conclude, self._report)

    def visit(
        self,
        question: Question,
        selection: Selection,
        usual: Fills,
        values: Values,
        targets: Mapping[Node, Target],
    ) -> Values | None:
        """In a copy of the run this returns its extreme values, and in the run itself None."""
        session, where = self._session, user_location()
        asker = next(outside_frames(), None)
        place = where, asker and (asker.f_code, asker.f_lineno)
        if place in self._places or len(self._places) >= _MAX_PLACES:
            return None
        if not self._places and session.mailbox is not None:
            self._first_seed = self._data_seed()
            session.mailbox.post("data-seed", self._first_seed)
        self._places.add(place)
        trials = session.extension(Trials)
        # The first rank and the last stand for all, and for both ends of a pipeline.
        if not trials.can_start or session.rank not in (0, session.world_size - 1):
            return None
        if selection.on_host and math.prod(question.node.shape) > _MAX_ON_HOST:
            return None
        tried = [values]
        for condition, extreme in _extreme_draws(question, selection, usual, targets).items():
            if condition in selection.conditions(values) or any(extreme is x for x in tried):
                continue
            tried.append(extreme)
            start, text = len(session.collectives), f"{condition} at {where}"
            outcome = trials.start(_HOST_SECONDS if selection.on_host else None)
            if outcome is None:
                return extreme
            # A check that stops a bad model does what it is there for.
            if not (outcome.chose_to_stop or (outcome.asserted and not selection.is_size)):
                self._failures += [_as_warning(e, text, where) for e in outcome.errors[:1]]
            differs = not all(node.source().is_replicated for node in question.sources)
            if not outcome.errors and differs and session.world_size > 1:
                self._diverging.append(_Diverging(start, outcome.collectives, outcome.ended, text))
        return None

    def _report(self) -> None:
        session = self._session
        for finding in (*self._failures, *filter(None, map(self._hang, self._diverging))):
            session.add_finding(finding)

    def _hang(self, copy: _Diverging) -> Finding | None:
        """Other ranks go on as this one did, so they make what the run itself made."""
        made = self._session.collectives[copy.start :]
        ended = copy.is_whole and not self._session.stopped and not self._session.raised
        for group in dict.fromkeys(each.group for each in (*copy.collectives, *made)):
            ours, theirs = (
                [c for c in side if c.group == group] for side in (copy.collectives, made)
            )
            for turn in range(
                max(len(ours), len(theirs)) if ended else min(len(ours), len(theirs))
            ):
                pair = [side[turn] if turn < len(side) else None for side in (ours, theirs)]
                sides = {c and (c.name, c.signature, c.step) for c in pair}
                if len(sides) > 1 and not self._shares_data(group.ranks):
                    mine, other = (f"makes {c}" if c else "has ended" for c in pair)
                    message = (
                        f"if on one rank only {copy.condition}, it {mine} where another {other}"
                    )
                    where = next(c.location for c in reversed(pair) if c)
                    return Finding("warning", "extreme", message, *where, help=_RANK_HELP)
                if len(sides) > 1:
                    break
        return None

    def _shares_data(self, ranks: Sequence[int]) -> bool:
        """Ranks that share a batch, as tensor-parallel ones do, meet an extreme together."""
        mailbox = self._session.mailbox
        other = next(rank for rank in ranks if rank != self._session.rank)
        return mailbox is not None and mailbox.collect(other, "data-seed") == [self._first_seed]


def _as_warning(error: Finding, condition: str, where: Location) -> Finding:
    return replace(
        error,
        severity="warning",
        code="extreme",
        message=f"if {condition}: {error.message}",
        file=error.file or where.file,
        line=error.line or where.line,
        help=error.help or _HELP,
    )
