"""Accounting for every sample of an epoch: those that several read, and those that none does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapespec.report.findings import Finding, ReportPart
from shapespec.report.locations import Location
from shapespec.run.kernel.events import Conclude
from shapespec.run.kernel.learning import Update
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.account.epochs import figure_line
from shapespec.run.loaders.account.keys import Keys
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.account.tally import (
    Tally,
    figures,
    is_notable,
    portion,
    shared_keys,
    tally,
)
from shapespec.run.loaders.account.uses import LoaderUse, Uses

_MAX_EPOCHS = 3
_MAX_COMPARED = 2_000_000  # samples, where their keys have to be sorted
_SPLIT = "give each rank its own share, as DistributedSampler does; shuffle alike on all before"


@dataclass
class _Share:
    """What one rank reads through one loader."""

    location: Location
    is_trained_on: bool
    passes: int
    is_finished: bool
    identity: int | None  # of its dataset
    orders: list[Order]  # of its first epochs
    keys: Keys | None  # of the first epoch's samples, as far as they are known
    files: Keys | None
    figures: dict[str, Any]
    elsewhere: NDArray[np.bool_] | None  # for each index: whether another loader reads it

    @property
    def order(self) -> Order:
        return self.orders[0]


@dataclass
class _Notes:
    world_size: int
    shares: dict[str, _Share] = field(default_factory=dict)
    groups: set[tuple[int, ...]] = field(default_factory=set)  # over which gradients are reduced
    has_own_batch: bool | None = None  # unlike a rank that works on a part of a shared one


def listen(session: Session) -> None:
    uses, notes = session.extension(Uses), _Notes(session.world_size)

    def updated(update: Update) -> None:
        replications = [w.replication for w in update.gradients if w.replication]
        notes.groups.update(each.reduced_over.ranks for each in replications if each.reduced_over)
        if replications and notes.has_own_batch is not False:
            notes.has_own_batch = update.has_own_batch

    def conclude() -> None:
        for loader in uses.loaders.values():
            if loader.is_trained_on or loader.is_scored:
                notes.shares[loader.name] = _share_of(loader, uses, session.world_size > 1)
                read = loader.kept[0].read
                if overlap := read and read.overlap_of_workers(loader.name):
                    text, where = overlap.message or "", loader.location
                    session.add("warning", overlap.code, text, help=overlap.help, location=where)
        scatters = (each for each in session.collectives if "reduce_scatter" in each.name)
        notes.groups.update(each.group.ranks for each in scatters)
        if session.world_size > 1:
            session.notes[__name__] = notes
            return
        for found in compare({0: notes}):
            if isinstance(found, ReportPart):
                found.add_to(session.report)
            else:
                session.add_finding(found)

    if session.world_size > 1:
        session.events.on(Update, updated)
    session.events.at(Conclude, conclude)


def _share_of(loader: LoaderUse, uses: Uses, has_peers: bool) -> _Share:
    first = next((each for each in loader.kept if each.order), None) or max(
        loader.kept, key=lambda each: each.read.streamed if each.read else 0
    )
    assert first.read is not None
    same = [each for each in loader.kept if each.dataset == first.dataset]
    orders = [each.order for each in same if each.order][:_MAX_EPOCHS]
    samples, keys, elsewhere = first.samples, first.read.keys(), None
    if orders and samples and orders[0].size <= _MAX_COMPARED:
        keys = samples.contents(orders[0].indices) if has_peers else None
        others = [
            each.samples.places(each.order.indices)
            for other in uses.loaders.values()
            for each in other.kept[:1]
            if other is not loader and each.order and each.samples
            if each.samples.shares_a_root(samples) and each.order.size <= _MAX_COMPARED
        ]
        if others and len(orders[0].indices) < orders[0].size:
            elsewhere = np.isin(samples.places(np.arange(orders[0].size)), np.concatenate(others))
    return _Share(
        loader.location,
        loader.is_trained_on,
        loader.passes,
        any(each.is_finished for each in same),
        (samples and samples.signature) or loader.probe,
        orders,
        keys,
        first.files,
        figures(None) if orders else first.read.figures(),
        elsewhere,
    )


def compare(by_rank: Mapping[int, _Notes]) -> Iterator[Finding | ReportPart]:
    listed = []
    is_everyone = len(by_rank) == next(iter(by_rank.values())).world_size
    training = {r for r, n in by_rank.items() if any(x.is_trained_on for x in n.shares.values())}
    twins = _twins(by_rank)
    for name in dict.fromkeys(name for notes in by_rank.values() for name in notes.shares):
        shares = {rank: n.shares[name] for rank, n in by_rank.items() if name in n.shares}
        # Ranks that train may know their loader by another name.
        lacks_ranks = any(x.is_trained_on for x in shares.values()) and bool(training - {*shares})
        account = _Account(name, shares, is_everyone and not lacks_ranks)
        overlaps = (account.overlap(ranks) for ranks in _peers(by_rank, shares))
        if finding := next(filter(None, overlaps), None) or account.left_out():
            yield finding
        use = "trained" if account.first.is_trained_on else "scored"
        if twins & shares.keys() and (own := {r: x for r, x in shares.items() if r not in twins}):
            account = _Account(name, own, is_everyone and not lacks_ranks)
        listed.append({"name": name, "use": use, **account.figures()})
    if listed:
        lines = [figure_line(f"{each['name']}, {each['use']}", each) for each in listed]
        yield ReportPart("data", listed, lines)


def _twins(by_rank: Mapping[int, _Notes]) -> set[int]:
    """Ranks that train another part of the model on an earlier rank's batches, so repeat none."""
    trained = {
        rank: [x for x in n.shares.values() if x.is_trained_on] for rank, n in by_rank.items()
    }
    shares = {rank: each[0] for rank, each in trained.items() if each and each[0].orders}
    peers, alike = list(_peers(by_rank, shares)), dict[object, list[int]]()
    for rank, share in shares.items():
        if share.identity is not None:
            alike.setdefault((share.identity, hash(share.order.indices.tobytes())), []).append(rank)
    return {
        rank
        for first, *others in alike.values()
        for rank in others
        if not any(first in group and rank in group for group in peers)
    }


def _peers(by_rank: Mapping[int, _Notes], shares: Mapping[int, _Share]) -> Iterator[list[int]]:
    """Ranks that average the gradients of their own batches. Those that split a model share one."""
    for group in sorted({group for notes in by_rank.values() for group in notes.groups}):
        ranks = [rank for rank in group if rank in shares and shares[rank].is_trained_on]
        if len(ranks) > 1 and all(by_rank[rank].has_own_batch for rank in ranks):
            yield ranks


class _Account:
    """Of one loader, over the ranks that have it."""

    def __init__(self, name: str, shares: Mapping[int, _Share], is_everyone: bool) -> None:
        self._name, self._shares, self._is_everyone = name, shares, is_everyone
        self.first = next(iter(shares.values()))
        sizes = {share.order.size if share.orders else None for share in shares.values()}
        self._joint = self._tally(0) if len(sizes) == 1 and None not in sizes else None

    def _tally(self, epoch: int) -> Tally:
        return tally([share.orders[epoch] for share in self._shares.values()])

    def _has_one_dataset(self, ranks: Sequence[int]) -> bool:
        return {self._shares[rank].identity for rank in ranks} == {self.first.identity or 0}

    @property
    def _padding(self) -> int:
        """Samplers repeat or drop fewer than so many, to give each rank whole batches."""
        return len(self._shares) * self.first.order.batch_size

    def figures(self) -> dict[str, Any]:
        shares, joint = list(self._shares.values()), self._joint
        if joint and (joint.shared < self._padding or self._has_one_dataset([*self._shares])):
            return figures(
                joint.samples, joint.repeated, joint.skipped if self._is_everyone else None
            )
        if not self._is_everyone:
            return figures(None)
        own = [tally([each.order]).figures() if each.orders else each.figures for each in shares]
        counts = {key: [each[key] for each in own] for key in own[0]}
        total = {key: None if None in each else sum(each) for key, each in counts.items()}
        keys = [share.keys for share in shares if share.keys is not None]
        if len(keys) == len(shares) > 1 and total["repeated"] is not None:
            shared = shared_keys(keys)
            total |= {"samples": total["samples"] - shared, "repeated": total["repeated"] + shared}  # type: ignore[operator]
        return total

    def overlap(self, ranks: list[int]) -> Finding | None:
        shares = [self._shares[rank] for rank in ranks]
        files = [share.files for share in shares if share.files is not None]
        keys = [share.keys for share in shares if share.keys is not None]
        notes: tuple[str, ...] = ()
        shared, reads, noun = 0, 0, "samples"
        if self._joint is not None and self._has_one_dataset(ranks):
            orders = [share.order for share in shares]
            counts = self._joint if len(ranks) == len(self._shares) else tally(orders)
            shared, reads = self._unintended(orders, counts), sum(len(x.indices) for x in orders)
            if self._is_everyone and is_notable(self._joint.skipped, counts.samples):
                notes = (f"no rank reads {portion(self._joint.skipped, counts.samples)}",)
        # Equal lists of files may be split later.
        elif len(files) == len(shares) and len({frozenset(x.tolist()) for x in files}) > 1:
            reads, noun = sum(len(np.unique(each)) for each in files), "files"
            shared = reads - len(np.unique(np.concatenate(files)))
            shared *= shared >= len(ranks)  # fewer may be padding, or hold the end of two shares
        if not reads or (noun == "files" and not shared):
            reads, noun = sum(map(len, keys)), "samples"
            shared = shared_keys(keys) if len(keys) == len(shares) else 0
            shared *= not self.first.orders or shared >= self._padding
        if not is_notable(shared, reads):
            return None
        message = (
            f"{name_ranks(ranks)} train on the same {noun} of {self._name} and then average their "
            f"gradients: {portion(shared, reads, noun)} that they read repeat another rank's"
        )
        where = self.first.location
        return Finding("warning", "same-samples", message, *where, notes, _SPLIT, tuple(ranks))

    def _unintended(self, orders: list[Order], counts: Tally) -> int:
        first = orders[0].indices
        if all(np.array_equal(first, other.indices) for other in orders[1:]):
            return len(first) * (len(orders) - 1)
        draws = orders[0].reach is not None or counts.repeated - counts.shared >= self._padding
        if draws or counts.shared < self._padding or _repeats_each(orders):
            return 0
        return counts.shared

    def left_out(self) -> Finding | None:
        first, counts = self.first, self._joint
        if (
            counts is None
            or not self._is_everyone
            or not is_notable(counts.skipped, counts.samples)
        ):
            return None
        unread = counts.unread.copy()
        for share in self._shares.values():
            if share.elsewhere is not None:
                unread &= ~share.elsewhere
        if first.order.reach is not None:
            unread[: first.order.reach] = False
        elif counts.repeated >= self._padding or not self._lasts(counts):
            return None
        if not is_notable(count := int(unread.sum()), counts.samples):
            return None
        is_tail, amount = counts.skipped < self._padding, portion(count, counts.samples)
        notes = (f"the first is sample {int(unread.argmax()):,}",)
        help = "check the sampler's length, its weights and its number of ranks"
        if first.is_trained_on:
            message = f"{self._name} never reads {amount}, in any epoch"
            help = "shuffle, so that drop_last drops others in each epoch" if is_tail else help
            return Finding("warning", "unread-samples", message, *first.location, notes, help)
        message = f"the evaluation on {self._name} leaves out {amount}"
        help = "turn drop_last off for evaluation" if is_tail else help
        return Finding("warning", "unscored-samples", message, *first.location, notes, help)

    def _lasts(self, counts: Tally) -> bool:
        """Whether what the first epoch skips is lost, and does not just wait for its turn."""
        first, is_tail = self.first, counts.skipped < self._padding
        is_sorted = not first.order.shuffles and bool((np.diff(first.order.indices[:-1]) > 0).all())
        if not first.is_trained_on:
            return first.is_finished and (is_tail or is_sorted)
        if is_tail and (first.order.shuffles or first.passes < 2):
            return False  # the same shuffle in each epoch has a warning of its own
        epochs = range(1, min(len(share.orders) for share in self._shares.values()))
        if not epochs:
            return is_sorted or (first.passes == 1 and first.is_finished and len(self._shares) > 1)
        return all(np.array_equal(self._tally(epoch).unread, counts.unread) for epoch in epochs)


def _repeats_each(orders: list[Order]) -> bool:
    """Repeated augmentation deals each sample out some times in a row, whatever the ranks are."""
    length = min(len(order.indices) for order in orders)
    dealt = np.stack([order.indices[:length] for order in orders], axis=1).ravel()
    runs = np.diff(np.flatnonzero(np.diff(dealt, prepend=-1)))[: length // 2]
    return bool(len(runs) and runs.min() == runs.max() > 1)
