"""Copies of a weight on several ranks that drift apart.

Each rank notes fingerprints of its weights at the first steps, and `compare` sets them side by
side. A weight counts as a copy if a wrapper says so, or its gradient is reduced over the ranks, or
it starts the same on ranks that exchange no activations and so don't split a model.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.run.job import loops, reachable
from shapespec.run.kernel.events import Batch, Shape
from shapespec.run.kernel.learning import Gradient, Replication, Update
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.kernel.session import Session

_MIN_STEPS = 3
_MAX_NAMED = 4
_SYNCING = {"all_reduce", "broadcast", "average_parameters", "all_gather", "broadcast_object_list"}
_OF_WEIGHTS = {"parameters", "named_parameters", "state_dict", "param_groups", "load_state_dict"}
_CAUSES = {
    "start": (
        "start from different values",
        "broadcast them from one rank, or build the model from one seed",
    ),
    "reduce": (
        "get gradients that are never reduced",
        "call the model through its DDP wrapper, outside no_sync() for the last micro-batch, or "
        "all_reduce every gradient before the step",
    ),
    "update": (
        "are updated differently, although their gradients are reduced",
        "give every rank the same learning rate, clipping and changes to the weights",
    ),
}

_Key = tuple[int, str, Shape]


@dataclass
class _Notes:
    # At each step that had a gradient for it.
    weights: dict[_Key, list[Replication]] = field(default_factory=dict)
    rates: dict[int, list[object]] = field(default_factory=dict)
    steps_at: dict[int, Location] = field(default_factory=dict)
    is_model_parallel: bool = False
    splits_data: bool = False
    may_sync_later: bool = False


def listen(session: Session) -> None:
    if session.world_size == 1:
        return
    notes = session.notes[__name__] = _Notes()
    numbers: dict[Hashable, int] = {}

    def given(batch: Batch) -> None:
        notes.splits_data |= batch.source is not None and batch.source.is_split

    def updated(update: Update) -> None:
        number = numbers.setdefault(update.optimizer, len(numbers))
        known = [(w, w.replication) for w, g in update.gradients.items() if g is not Gradient.NONE]
        if not any(replication for _, replication in known):
            return
        notes.steps_at.setdefault(number, user_location())
        notes.rates.setdefault(number, []).append(tuple(update.rates))
        notes.is_model_parallel |= update.exchanges_activations
        for weight, replication in known:
            if replication is not None and weight.is_in_a_module:
                notes.weights.setdefault((number, weight.name, weight.shape), []).append(
                    replication
                )
        if len(notes.rates[number]) == _MIN_STEPS:
            ran = {collective.location for collective in session.collectives}
            notes.may_sync_later |= any(
                map(_is_about_weights, reachable.calls_ahead(_SYNCING, ran))
            )

    session.events.on(Batch, given)
    session.events.on(Update, updated)


def _is_about_weights(call: reachable.Part) -> bool:
    """As local SGD averages them every so many steps."""
    around = loops.loops_around(call.file, getattr(call.node, "lineno", 0))
    is_averager = loops.called(call.node) == "average_parameters"
    return is_averager or any(
        getattr(n, "attr", None) in _OF_WEIGHTS
        for n in ast.walk(around[0] if around else call.scope)
    )


def compare(by_rank: Mapping[int, _Notes]) -> Iterator[Finding]:
    for rank, notes in by_rank.items():
        causes: dict[tuple[str, int, int], list[str]] = {}
        for key, steps in notes.weights.items():
            group = steps[-1].declared or steps[-1].reduced_over
            others = [r for r in (group.ranks if group else by_rank) if r in by_rank and r < rank]
            if others and (cause := _cause(key, notes, by_rank[others[0]])):
                causes.setdefault((cause, key[0], others[0]), []).append(key[1])
        for (cause, optimizer, other), names in causes.items():
            what, help = _CAUSES[cause]
            rest = f" and {len(names) - _MAX_NAMED:,} more" * (len(names) > _MAX_NAMED)
            message = (
                f"the copies of {', '.join(names[:_MAX_NAMED])}{rest} on "
                f"{name_ranks((other, rank))} {what}, so each rank trains a model of its own"
            )
            where = notes.steps_at[optimizer]
            yield Finding("warning", "replica-drift", message, *where, (), help, (other, rank))
            return


def _cause(key: _Key, mine: _Notes, theirs: _Notes) -> str | None:
    pairs = list(zip(mine.weights[key], theirs.weights.get(key, ()), strict=False))
    if len(pairs) < _MIN_STEPS or mine.may_sync_later or pairs[0][0].is_exempt:
        return None
    if any(each.fingerprint is None for pair in pairs for each in pair):
        return None
    same = [first.fingerprint == second.fingerprint for first, second in pairs]
    same_rates = mine.rates[key[0]][:2] == theirs.rates[key[0]][:2]
    reduced = [first.reduced_over is not None for first, _ in pairs]
    if all(reduced):
        if not any(same):
            return "start"
        return "update" if not any(same[1:]) or not same_rates else None
    if any(reduced) or any(same[1:]):
        return None
    if pairs[0][0].declared is not None:
        return "reduce"
    if mine.is_model_parallel or not same_rates:
        return None
    # The members of an ensemble start differently, though not in their biases and norms.
    alone = [k for k, steps in mine.weights.items() if not any(s.reduced_over for s in steps)]
    starts_alike = all(
        k in theirs.weights and mine.weights[k][0].fingerprint == theirs.weights[k][0].fingerprint
        for k in alone
    )
    is_forgotten = mine.splits_data and len(alone) == len(mine.weights)
    return "reduce" if starts_alike or is_forgotten else None
