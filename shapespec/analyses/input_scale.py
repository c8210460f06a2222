"""Inputs that are scaled or normalised in one way for training, and in another for scoring."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.run.kernel.events import Batch, Conclude
from shapespec.run.kernel.learning import ModelCall
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.keys import largest_array
from shapespec.run.loaders.account.uses import Uses

_BATCHES, _VALUES = 4, 1 << 14  # that are looked at, of a loader and of a batch
_MIN_VALUES, _MAX_BATCHES = 256, 32
_MIN_LEVELS, _MAX_LEVELS = 24, 260
# Ratios. Augmentation, and a drift of the data itself, stay below them.
_FAR, _FAR_FROM_STANDARD, _FAR_FROM_PIXELS, _OTHER_STEP = 8.0, 4.0, 1.8, 1.1
_HELP = "prepare both in the same way, apart from augmentation"


@dataclass
class _Values:
    """A sample of the numbers in some batches."""

    ndim: int = 0
    parts: list[NDArray[Any]] = field(default_factory=list)
    step: float | None = None  # between two of an image's 256 levels

    def add(self, array: NDArray[Any] | None) -> None:
        if array is None or array.dtype.kind != "f" or array.ndim < 2:
            self.parts.append(np.empty(0))
            return
        sample = array.flat[:: array.size // _VALUES | 1].astype(float)
        self.ndim, self.step = array.ndim, self.step or _step_of(array)
        self.parts.append(sample[np.isfinite(sample)])

    @property
    def count(self) -> int:
        return sum(map(len, self.parts))

    @property
    def is_full(self) -> bool:
        has_enough = not 0 < self.count < _MIN_VALUES
        return len(self.parts) >= (_BATCHES if has_enough else _MAX_BATCHES)


def listen(session: Session) -> None:
    uses = session.extension(Uses)
    loaded, fed = defaultdict[str, _Values](_Values), defaultdict[str, _Values](_Values)
    latest: dict[str, int] = {}  # only the first model that gets a batch counts

    def given(batch: Batch) -> None:
        if not (values := loaded[batch.origin.loader]).is_full:
            values.add(largest_array(batch.batch))

    def called(call: ModelCall) -> None:
        """The loop may scale a batch itself, before the model gets it."""
        if len(uses.in_use) != 1 or not call.model.has_weights:
            return
        loader = next(iter(uses.in_use)).loader
        if not fed[loader.name].is_full and latest.get(loader.name) != loader.given:
            latest[loader.name], first = loader.given, call.first_input()
            fed[loader.name].add(first.values() if first and first.is_float else None)

    def report() -> None:
        for loader in (each for each in uses.loaders.values() if each.is_scored):
            names = sorted({each.loader.name for own in loader.kept for each in own.follows})
            found = [_judge(name, loader.name, loaded, fed) for name in names]
            if found and all(found):
                message = f"{names[0]} and {loader.name} are scaled differently: {found[0]}"
                where = loader.location
                session.add("warning", "loader-mismatch", message, help=_HELP, location=where)

    session.events.on(Batch, given)
    session.events.on(ModelCall, called)
    session.events.at(Conclude, report)


def _judge(
    trained: str, scored: str, loaded: dict[str, _Values], fed: dict[str, _Values]
) -> str | None:
    in_loaders = _difference(loaded[trained], loaded[scored], is_loose=True)
    if min(fed[trained].count, fed[scored].count) < _MIN_VALUES:
        return in_loaders
    # A loop may add noise, so a small difference has to be the loaders' too.
    return _difference(fed[trained], fed[scored], is_loose=in_loaders is not None)


def _difference(trained: _Values, scored: _Values, *, is_loose: bool) -> str | None:
    if not trained.ndim or trained.ndim != scored.ndim:
        return None
    pair = [np.concatenate(each.parts) for each in (trained, scored)]
    if min(map(len, pair)) < _MIN_VALUES:
        return None
    size, spread = _ratio(*(np.sqrt(np.mean(x**2)) for x in pair)), _ratio(*(x.std() for x in pair))
    differs = size >= _FAR
    if trained.step and scored.step:
        shifts = [end(pair[0]) - end(pair[1]) for end in (np.min, np.mean, np.max)]
        is_shifted = max(shifts) < 0 or min(shifts) > 0
        is_shifted &= min(map(abs, shifts)) > 0.3 * np.ptp(pair[0])
        differs = _ratio(trained.step, scored.step) >= _OTHER_STEP or is_shifted
    elif is_loose and trained.ndim >= 4:
        is_raw = [x.min() >= 0 for x in pair]
        differs |= is_raw[0] != is_raw[1] and spread >= _FAR_FROM_PIXELS
    elif any(abs(x.mean()) < 0.3 and 0.7 < x.std() < 1.4 for x in pair):
        differs |= size >= _FAR_FROM_STANDARD and spread >= 2
    if not differs:
        return None
    texts = (f"{x.min():.3g}..{x.max():.3g} with a mean of {x.mean():.3g}" for x in pair)
    return "the inputs are {} in training, and {} in evaluation".format(*texts)


def _ratio(first: float, second: float) -> float:
    low, high = sorted((float(first), float(second)))
    return high / low if low else 1.0


def _step_of(images: NDArray[Any]) -> float | None:
    """Pixels that were bytes keep 256 levels, whose distance tells the scale whatever they show."""
    if images.ndim != 4:
        return None
    channel = images[:, 0] if images.shape[1] <= images.shape[3] else images[..., 0]
    levels = np.unique(channel.flat[:: channel.size // (4 * _VALUES) | 1]).astype(float)
    if not _MIN_LEVELS <= len(levels) <= min(_MAX_LEVELS, channel.size // 2):
        return None
    gaps = np.diff(levels)
    step = float(np.quantile(gaps, 0.2, method="lower"))
    return step if np.mean(np.abs(gaps / step - np.round(gaps / step)) < 0.02) > 0.9 else None
