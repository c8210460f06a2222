"""Workers or data-parallel ranks that read the same samples, or draw the same augmentations."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from shapespec.report.findings import Finding
from shapespec.report.locations import Location
from shapespec.run.kernel.events import Backward, Batch, BatchSource, Conclude, Group
from shapespec.run.kernel.learning import Inputs, Update
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.summary import batch_leaves
from shapespec.run.values.draws import Draws

_MIN_STEPS = 2
_MAX_HASHED = 1 << 16
_MIN_DISTINCT = 2  # values in a batch, without which two may well be equal


@dataclass
class _Loader:
    location: Location
    epoch: int
    contents: dict[int, int | None] = field(default_factory=dict)  # by position
    draws: dict[int, Mapping[str, int]] = field(default_factory=dict)
    is_trained_on: bool = False


@dataclass
class _Notes:
    loaders: dict[str, _Loader] = field(default_factory=dict)
    groups: set[Group] = field(default_factory=set)  # over which gradients are reduced
    inputs: list[int | None] = field(default_factory=list)  # at each step
    exact_inputs: list[Inputs] = field(default_factory=list)
    is_model_parallel: bool = False


def listen(session: Session) -> None:
    notes, workers = _Notes(), dict[str, BatchSource]()
    latest: list[_Loader] = []
    if session.world_size > 1:
        session.notes[__name__] = notes

    def given(batch: Batch) -> None:
        latest.clear()
        if (source := batch.source) is None or (source.workers < 2 and session.world_size == 1):
            return
        name, position = batch.origin
        loader = notes.loaders.setdefault(name, _Loader(source.location, source.epoch))
        latest.append(loader)
        if source.epoch == loader.epoch and position < 2 * max(source.workers, 1):
            workers[name], loader.draws[position] = source, source.draws
            if source.indices is None:
                loader.contents[position] = _hash_of(batch.batch, session)

    def trained(_: Backward) -> None:
        for loader in latest:
            loader.is_trained_on = True

    def updated(update: Update) -> None:
        replications = [w.replication for w in update.gradients if w.replication]
        notes.groups.update(each.reduced_over for each in replications if each.reduced_over)
        notes.is_model_parallel |= update.exchanges_activations
        if replications and update.first_input is not None:
            notes.inputs.append(update.first_input)
        if replications and update.inputs is not None:
            notes.exact_inputs.append(update.inputs)

    def report() -> None:
        for name, source in workers.items():
            if source.workers > 1 and notes.loaders[name].is_trained_on:
                for finding in _of_workers(name, notes.loaders[name], source.workers):
                    session.add_finding(finding)

    session.events.on(Batch, given)
    session.events.on(Backward, trained)
    session.events.on(Update, updated)
    session.events.at(Conclude, report)


def _of_workers(name: str, loader: _Loader, workers: int) -> Iterator[Finding]:
    """Batch 0 is the first worker's first, and batch 1 the second's."""
    first, second, later = (loader.contents.get(position) for position in (0, 1, workers))
    shared = [
        g for g, state in loader.draws.get(0, {}).items() if loader.draws.get(1, {}).get(g) == state
    ]
    if first is not None and first == second and later not in (None, first):
        message = f"the workers of {name} yield the same samples, so each comes {workers} times"
        help = "split the stream by torch.utils.data.get_worker_info()"
        yield Finding("warning", "same-samples", message, *loader.location, (), help)
    elif shared:
        message = f"the workers of {name} draw the same augmentations from {shared[0]}"
        help = "seed it in each worker, from torch.utils.data.get_worker_info().seed"
        yield Finding("warning", "same-augmentation", message, *loader.location, (), help)


def compare(by_rank: Mapping[int, _Notes]) -> Iterator[Finding]:
    for group in sorted({group for notes in by_rank.values() for group in notes.groups}):
        members = [rank for rank in group.ranks if rank in by_rank][:8]
        for ranks in combinations(members, 2):
            if finding := _of_ranks(ranks, by_rank[ranks[0]], by_rank[ranks[1]]):
                yield finding
                return


def _of_ranks(ranks: tuple[int, int], first: _Notes, second: _Notes) -> Finding | None:
    """Ranks that split a model share their batch, and may also reduce some gradients."""
    trained = {name: loader for name, loader in first.loaders.items() if loader.is_trained_on}
    if first.is_model_parallel:
        return None
    if not trained:
        exact = first.exact_inputs
        if exact != second.exact_inputs or len({each.data for each in exact}) < _MIN_STEPS:
            return None
        help = "let the rank decide which samples are picked, or add it to the seed that does"
        return _same_samples(ranks, "", exact[0].location, help)
    if first.inputs == second.inputs and len(set(first.inputs)) >= _MIN_STEPS:
        name, loader = next(iter(trained.items()))
        help = "give each rank its own share, as DistributedSampler does"
        return _same_samples(ranks, f" of {name}", loader.location, help)
    for name, loader in trained.items():
        other = second.loaders.get(name)
        if (
            other
            and len(loader.draws) > 1
            and all(loader.draws.values())
            and loader.draws == other.draws
        ):
            message = (
                f"{name_ranks(ranks)} draw the same random numbers for the samples of {name}, so "
                "their augmentations are the same"
            )
            help = "add the rank to the seed, once the model is built"
            return Finding(
                "warning", "same-augmentation", message, *loader.location, (), help, ranks
            )
    return None


def _same_samples(ranks: tuple[int, int], source: str, where: Location, help: str) -> Finding:
    message = (
        f"{name_ranks(ranks)} train on the same samples{source} and then average their "
        "gradients, so one only repeats the other's work"
    )
    return Finding("warning", "same-samples", message, *where, (), help, ranks)


def _hash_of(batch: object, session: Session) -> int | None:
    value, distinct = 0, 0
    for _, leaf in batch_leaves(batch):
        read = (reader(leaf) for reader in session.extension(Draws).readers)
        array = (
            leaf if isinstance(leaf, np.ndarray) else next((x for x in read if x is not None), None)
        )
        if array is not None and array.dtype.kind in "biuf":
            sample = array.ravel()[:: array.size // _MAX_HASHED | 1]
            value, distinct = zlib.crc32(sample.tobytes(), value), distinct + len(np.unique(sample))
        elif isinstance(leaf, (list, tuple)) and all(isinstance(x, (str, int)) for x in leaf):
            value, distinct = zlib.crc32(repr(leaf).encode(), value), distinct + len(set(leaf))
    return value if distinct >= _MIN_DISTINCT else None
