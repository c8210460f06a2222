"""Workers or ranks that draw the same random numbers: to augment or to pick samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

from shapespec.report.findings import Finding
from shapespec.report.locations import Location
from shapespec.run.kernel.events import Batch, Conclude, Group
from shapespec.run.kernel.learning import Inputs, Update
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.uses import Uses

_MIN_STEPS = 2


@dataclass
class _Loader:
    location: Location
    epoch: int
    workers: int
    draws: dict[int, Mapping[str, int]] = field(default_factory=dict)  # by position


@dataclass
class _Notes:
    loaders: dict[str, _Loader] = field(default_factory=dict)  # at the end, those trained on
    groups: set[Group] = field(default_factory=set)  # over which gradients are reduced
    inputs: list[Inputs] = field(default_factory=list)  # at each step
    is_model_parallel: bool = False


def listen(session: Session) -> None:
    notes, uses = _Notes(), session.extension(Uses)
    if session.world_size > 1:
        session.notes[__name__] = notes

    def given(batch: Batch) -> None:
        if (source := batch.source) is None or (source.workers < 2 and session.world_size == 1):
            return
        name, position = batch.origin
        new = _Loader(source.location, source.epoch, source.workers)
        loader = notes.loaders.setdefault(name, new)
        if source.epoch == loader.epoch and position < 2 * max(source.workers, 1):
            loader.draws[position] = source.draws

    def updated(update: Update) -> None:
        replications = [w.replication for w in update.gradients if w.replication]
        notes.groups.update(each.reduced_over for each in replications if each.reduced_over)
        notes.is_model_parallel |= update.exchanges_activations
        if replications and update.inputs is not None:
            notes.inputs.append(update.inputs)

    def report() -> None:
        trained = {name for name, use in uses.loaders.items() if use.is_trained_on}
        notes.loaders = {name: each for name, each in notes.loaders.items() if name in trained}
        for name, loader in notes.loaders.items():
            if (read := uses.loaders[name].kept[0].read) and read.overlap_of_workers(name):
                continue  # which says more
            # Batch 0 is the first worker's first, and batch 1 the second's.
            first, second = (loader.draws.get(position, {}) for position in (0, 1))
            shared = [generator for generator in first if second.get(generator) == first[generator]]
            if shared and loader.workers > 1:
                message = f"the workers of {name} draw the same augmentations from {shared[0]}"
                help = "seed it in each worker, from torch.utils.data.get_worker_info().seed"
                where = loader.location
                session.add("warning", "same-augmentation", message, help=help, location=where)

    session.events.on(Batch, given)
    session.events.on(Update, updated)
    session.events.at(Conclude, report)


def compare(by_rank: Mapping[int, _Notes]) -> Iterator[Finding]:
    for group in sorted({group for notes in by_rank.values() for group in notes.groups}):
        members = [rank for rank in group.ranks if rank in by_rank][:8]
        for ranks in combinations(members, 2):
            if finding := _of_ranks(ranks, by_rank[ranks[0]], by_rank[ranks[1]]):
                yield finding
                return


def _of_ranks(ranks: tuple[int, int], first: _Notes, second: _Notes) -> Finding | None:
    """Ranks that split a model share their batch, and may also reduce some gradients."""
    if first.is_model_parallel:
        return None
    is_same = first.inputs == second.inputs and len({x.data for x in first.inputs}) >= _MIN_STEPS
    if is_same and not first.loaders:
        message = (
            f"{name_ranks(ranks)} train on the same samples and then average their gradients, so "
            "one only repeats the other's work"
        )
        help = "let the rank decide which samples are picked, or add it to the seed that does"
        return Finding(
            "warning", "same-samples", message, *first.inputs[0].location, (), help, ranks
        )
    for name, loader in first.loaders.items() if not is_same else ():
        other, draws = second.loaders.get(name), loader.draws
        if other and len(draws) > 1 and all(draws.values()) and draws == other.draws:
            message = (
                f"{name_ranks(ranks)} draw the same random numbers for the samples of {name}, so "
                "their augmentations are the same"
            )
            help = "add the rank to the seed, once the model is built"
            where = loader.location
            return Finding("warning", "same-augmentation", message, *where, (), help, ranks)
    return None
