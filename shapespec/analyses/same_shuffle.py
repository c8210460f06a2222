"""A job that shuffles its data by itself, and gets the same order in every epoch."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from shapespec.report.locations import Location
from shapespec.run.kernel.events import Batch, Conclude, Step
from shapespec.run.kernel.identities import token_of
from shapespec.run.kernel.learning import Inference, ModelCall, Shuffle
from shapespec.run.kernel.session import Session

_MIN_SIZE = 10  # from which two orders are alike less than once in a million times
_MIN_STEPS = 2  # of an epoch
_MESSAGE = "this shuffle gives the same order in every epoch"
_HELP = "seed once, before the loop, or put the epoch into the seed, as set_epoch does"


@dataclass
class _Site:
    outcome: Hashable
    served: int = 0  # steps since it last shuffled
    repeats: int = 0
    has_varied: bool = False


def listen(session: Session) -> None:
    sites: dict[Location, _Site] = {}
    unused: dict[Location, Hashable] = {}  # those that no step has followed yet
    experiment: list[object] = []

    def shuffled(shuffle: Shuffle) -> None:
        if shuffle.size >= _MIN_SIZE:
            unused.setdefault(shuffle.location, shuffle.outcome)

    def called(call: ModelCall) -> None:
        if not call.records_gradients:  # an evaluation may well have a fixed order
            unused.clear()

    def given(batch: Batch) -> None:
        if batch.source is not None and batch.source.shuffles:  # which `same_order` judges
            unused.clear()

    def stepped(step: Step) -> None:
        """Another optimizer makes it another experiment, which may be seeded alike on purpose."""
        if (own := (token_of(step.optimizer), session.budget.optimizers)) not in experiment:
            experiment.append(own)
            del experiment[:-8]
            if any(site.served > 1 for site in sites.values()):
                sites.clear()
        for where, outcome in unused.items():
            site = sites.setdefault(where, _Site(outcome))
            site.has_varied |= site.outcome != outcome
            site.repeats, site.served = site.repeats + (site.served >= _MIN_STEPS), 0
        unused.clear()
        for site in sites.values():
            site.served += 1

    def report() -> None:
        if not any(site.has_varied for site in sites.values()):
            for where in [where for where, site in sites.items() if site.repeats][:1]:
                session.add("warning", "same-order", _MESSAGE, help=_HELP, location=where)

    session.events.on(Shuffle, shuffled)
    session.events.on(ModelCall, called)
    session.events.on(Inference, lambda _: unused.clear())
    session.events.on(Batch, given)
    session.events.on(Step, stepped)
    session.events.at(Conclude, report)
