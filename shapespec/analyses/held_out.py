"""Samples that are trained on, and then scored as if they were held out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.keys import Keys, shared_beyond_chance
from shapespec.run.loaders.account.orders import Indices
from shapespec.run.loaders.account.samples import SampleSet
from shapespec.run.loaders.account.tally import is_notable, portion
from shapespec.run.loaders.account.uses import PassUse, Uses

_MAX_SAMPLES = 20_000_000
_ALL = 0.97  # of a set, which drop_last may have trimmed
_HELP = "split the data once, and build both loaders from the two parts of that split"


class _Overlap(NamedTuple):
    shared: int
    scored: int
    trained: int
    is_start: bool  # the scored samples are the first of the training data
    noun: str = "samples"

    @property
    def is_partial(self) -> bool:
        return self.shared < _ALL * min(self.scored, self.trained)

    @property
    def is_all(self) -> bool:
        return self.shared >= _ALL * max(self.scored, self.trained)


def listen(session: Session) -> None:
    uses = session.extension(Uses)
    session.events.at(Conclude, lambda: _report(session, uses))


def _report(session: Session, uses: Uses) -> None:
    """Scoring the training data, or a part of it beside data that is held out, is on purpose."""
    found: list[tuple[PassUse, PassUse, _Overlap]] = []
    has_held_out = False
    for loader in (each for each in uses.loaders.values() if each.is_scored):
        for scored in [each for each in loader.kept if each.follows][:1]:
            trainings = sorted(scored.follows, key=lambda each: each.loader.name)
            compared = ((scored, each, _overlap(each, scored, session)) for each in trainings)
            shared = [(a, b, x) for a, b, x in compared if x and is_notable(x.shared, x.scored)]
            found += shared
            has_held_out |= not shared
    for scored, trained, overlap in found:
        holds_a_share = session.world_size > 1 and overlap.scored > overlap.trained
        is_meant = has_held_out or overlap.is_all or overlap.is_start or holds_a_share
        if overlap.is_partial or not is_meant:
            amount = portion(overlap.shared, overlap.scored, overlap.noun)
            message = (
                f"{amount} that {scored.loader.name} scores are also trained on, through "
                f"{trained.loader.name}, so its score is too good"
            )
            session.add(
                "warning", "held-out-overlap", message, help=_HELP, location=scored.loader.location
            )


def _overlap(trained: PassUse, scored: PassUse, session: Session) -> _Overlap | None:
    kept = next((each for each in trained.loader.kept if each.dataset == trained.dataset), None)
    if kept is None or kept.read is None or scored.read is None:
        return None
    if kept.samples is not None and scored.samples is not None:
        ours, theirs = _picked(trained, kept, session), _picked(scored, scored, session)
        if ours is None or theirs is None:
            return None
        return _of_indexed(kept.samples, ours, scored.samples, theirs)
    if kept.files is not None and scored.files is not None:
        return _count(kept.files, scored.files, is_exact=True)._replace(
            noun="files", is_start=False
        )
    first, second = kept.read.keys(), scored.read.keys()
    if first is None or second is None or not (kept.read.is_whole and scored.read.is_whole):
        return None
    return _count(first, second, is_exact=False)


def _picked(own: PassUse, kept: PassUse, session: Session) -> Indices | None:
    """The indices that a loader takes over all epochs and ranks."""
    order = own.planned
    if order is None or order.size > _MAX_SAMPLES or len(order.pools) > 1:
        return None
    if order.pools:
        return order.pools[0]
    if order.reach is not None or session.world_size > 1:
        return np.arange(min(order.reach or order.size, order.size))
    if (known := own.order or kept.order) is None:
        return None
    return (
        np.arange(order.size)
        if order.size - len(known.indices) < order.batch_size
        else known.indices
    )


def _of_indexed(
    first: SampleSet, ours: Indices, second: SampleSet, theirs: Indices
) -> _Overlap | None:
    if first.shares_a_root(second):
        return _count(first.places(ours), second.places(theirs), is_exact=True)
    trained, scored = first.contents(ours), second.contents(theirs)
    if trained is None or scored is None:
        return None
    return _count(trained, scored, is_exact=first.is_telling and second.is_telling)


def _count(trained: Keys, scored: Keys, *, is_exact: bool) -> _Overlap:
    """Keys that are not exact come from contents, which different samples may share."""
    shared = np.isin(scored, trained) if is_exact else shared_beyond_chance(trained, scored)
    length = min(len(trained), len(scored))
    is_start = np.array_equal(trained[:length], scored[:length]) and length == len(scored)
    count = 0 if shared is None else int(shared.sum())
    return _Overlap(count, len(scored), len(np.unique(trained)), is_start)
