"""A loader that shuffles, and gives the same batches in every epoch."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from shapespec.report.locations import Location
from shapespec.run.kernel.events import Batch, Conclude, Step
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.session import Session

_MAX_EPOCHS, _MAX_BATCHES = 4, 32
_BEYOND_CHANCE = math.log(1e6)
_HELP = "call sampler.set_epoch(epoch) before each epoch, and seed a generator once, not each time"


@dataclass
class _Epoch:
    dataset: int
    location: Location
    length: int
    batches: dict[int, tuple[Hashable, ...]] = field(default_factory=dict)
    optimizers: set[object] = field(default_factory=set)


def listen(session: Session) -> None:
    loaders: dict[str, dict[int, _Epoch]] = {}
    latest: list[_Epoch] = []

    def given(batch: Batch) -> None:
        latest.clear()
        if (source := batch.source) is None or not source.shuffles or not source.indices:
            return
        epochs = loaders.setdefault(batch.origin.loader, {})
        if source.epoch in epochs or len(epochs) < _MAX_EPOCHS:
            new = _Epoch(source.dataset, source.location, batch.length or 1)
            latest.append(epoch := epochs.setdefault(source.epoch, new))
            if len(epoch.batches) < _MAX_BATCHES:
                epoch.batches.setdefault(batch.origin.position, source.indices)

    def stepped(step: Step) -> None:
        for epoch in latest:
            epoch.optimizers.add(token_of(step.optimizer))

    def report() -> None:
        for name, epochs in loaders.items():
            trained = [epoch for epoch in epochs.values() if epoch.optimizers]
            if trained[1:] and all(_repeats(trained[0], later) for later in trained[1:]):
                first = next(iter(trained[0].batches.values()))
                session.add(
                    "warning",
                    "same-order",
                    f"{name} shuffles, but every epoch has the same batches in the same order",
                    notes=(f"each starts with the samples {', '.join(map(str, first[:6]))}",),
                    help=_HELP,
                    location=trained[0].location,
                )

    session.events.on(Batch, given)
    session.events.on(Step, stepped)
    session.events.at(Conclude, report)


def _repeats(first: _Epoch, later: _Epoch) -> bool:
    """Another optimizer makes it another experiment, which may be seeded alike on purpose."""
    if first.dataset != later.dataset or first.optimizers.isdisjoint(later.optimizers):
        return False
    shared = first.batches.keys() & later.batches.keys()
    if any(first.batches[position] != later.batches[position] for position in shared):
        return False
    matched = sum(len(first.batches[position]) for position in shared)
    samples = max((first.length - 1) * max(map(len, first.batches.values())) + 1, matched)
    return math.lgamma(samples + 1) - math.lgamma(samples - matched + 1) > _BEYOND_CHANCE
