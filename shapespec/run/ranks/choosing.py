"""The ranks that stand for a world that is too large to run whole.

A first attempt runs the first node and a few more. What those did shows which others matter: the
rest of their pipelines, a second member of each kind of group, and ranks that a test singles out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shapespec.run.kernel.events import Collective
from shapespec.run.kernel.mailbox import MAX_TOGETHER
from shapespec.run.kernel.session import GPUS_PER_NODE
from shapespec.run.ranks.outcomes import RankOutcome
from shapespec.run.ranks.singling import Coordinate, singled_out

KEY = "next ranks"  # in a report's details: a better `Choice` than the one that ran

_MAX_STAGES = MAX_TOGETHER // 2
_MAX_FOR_NODE = 16  # the ranks that there may be once those of the first node are added
_ENDS = "the first and the last"
_STAGES = "the other stages of their pipelines"
_ROOTS = "they broadcast to the others"
_PAIRS = "a second member of each kind of group"
_FINDERS = "they had a finding in an earlier attempt"
_NODES = "each GPU of a node, and a second node"

Wanted = tuple[int, str]  # a rank, and why


class Choice(NamedTuple):
    world_size: int
    ranks: tuple[Wanted, ...]
    singled: tuple[Wanted, ...] = ()  # by the job's tests, in this attempt or an earlier one
    left_out: tuple[Wanted, ...] = ()  # for lack of room

    @property
    def numbers(self) -> list[int]:
        return sorted(rank for rank, _ in self.ranks)

    def reasons(self) -> list[dict[str, Any]]:
        ranks = defaultdict(list)
        for rank, why in self.ranks:
            ranks[why].append(rank)
        return [{"ranks": sorted(members), "why": why} for why, members in ranks.items()]


def first_choice(nodes: Sequence[int]) -> Choice:
    """`nodes` has the number of ranks on each."""
    return _choose(nodes, _Layout(()), ())


def next_choice(choice: Choice, nodes: Sequence[int], outcomes: Sequence[RankOutcome]) -> Choice:
    layout, size = _Layout(outcomes), choice.world_size
    known = [Coordinate(1, size), Coordinate(1, nodes[0]), Coordinate(nodes[0], size)]
    found = singled_out(outcomes, size, [*known, *filter(None, map(_coordinate, layout.groups))])
    singled = [(rank, f"{line} treats it differently") for rank, line in found]
    finders = {
        (finding.code, finding.file, finding.line): (outcome.rank, _FINDERS)
        for outcome in reversed(outcomes)
        for finding in outcome.report.findings
        if not outcome.guessed
    }
    better = _choose(nodes, layout, (*choice.singled, *singled, *finders.values()))
    is_new = not set(better.numbers) <= set(choice.numbers)
    return better if is_new else choice._replace(left_out=better.left_out)


def _choose(nodes: Sequence[int], layout: _Layout, singled: Sequence[Wanted]) -> Choice:
    size, chosen, left_out = sum(nodes), dict[int, str](), list[Wanted]()

    def add(wanted: Wanted, room: int) -> bool:
        needed = {rank: why for rank, why in layout.with_sources(wanted).items() if rank < size}
        if fits := len(chosen.keys() | needed.keys()) <= room:
            chosen.update(needed | chosen)
        return fits

    chosen |= dict.fromkeys((0, size - 1), _ENDS)
    for wanted in (*chosen.items(), *singled):
        if not add(wanted, MAX_TOGETHER):
            left_out.append(wanted)
    for members in layout.groups:
        pairs = (set(_like(members, rank)) & chosen.keys() for rank in chosen)
        if not any(len(pair) > 1 for pair in pairs):
            for rank in (_like(members, 0) or members)[:2]:
                add((rank, _PAIRS), MAX_TOGETHER)
    for rank in (*range(min(nodes[0], GPUS_PER_NODE)), nodes[0] % size):
        add((rank, _NODES), _MAX_FOR_NODE)
    return Choice(size, tuple(chosen.items()), tuple(singled), tuple(left_out))


class _Layout:
    """How the ranks that ran have talked. Other ranks are taken to do so in groups like theirs."""

    def __init__(self, outcomes: Sequence[RankOutcome]) -> None:
        # By identity first: a group of many ranks is slow to hash, and has many events.
        events: dict[tuple[int, int | None, int | None], tuple[int, Collective]] = {
            (id(event.group.ranks), event.peer, event.root): (outcome.rank, event)
            for outcome in outcomes
            for event in outcome.collectives
        }
        self.groups = sorted({event.group.ranks for _, event in events.values()})
        self._roots = {
            (event.group.ranks, event.group.ranks.index(event.root))
            for _, event in events.values()
            if event.root is not None and event.root in event.group.ranks
        }
        self._hops = {
            (event.group.ranks, abs(event.peer - rank))
            for rank, event in events.values()
            if event.peer is not None and event.peer != rank
        }

    def with_sources(self, wanted: Wanted) -> dict[int, str]:
        """A rank, those that it receives from, and theirs."""
        found, pending = dict([wanted]), [wanted[0]]
        while pending and len(found) <= MAX_TOGETHER:
            new = {rank: why for rank, why in self._sources(pending.pop()) if rank not in found}
            found |= new
            pending += new
        return found

    def _sources(self, rank: int) -> Iterator[Wanted]:
        for members, hop in sorted(self._hops):
            stages = [other for other in _like(members, rank) if (other - rank) % hop == 0]
            if len(stages) <= _MAX_STAGES:
                yield from ((other, _STAGES) for other in stages)
        for members, position in sorted(self._roots):
            yield from ((root, _ROOTS) for root in _like(members, rank)[position : position + 1])


def _coordinate(members: Sequence[int]) -> Coordinate | None:
    """The one along which a group lies, if it is a row of a mesh."""
    found = Coordinate(members[1] - members[0], len(members))
    is_even = found.stride > 0 and tuple(members) == tuple(_row(members[0], found))
    return found if is_even else None


def _row(rank: int, coordinate: Coordinate) -> range:
    first = rank - coordinate.of(rank) * coordinate.stride
    return range(first, first + coordinate.stride * coordinate.size, coordinate.stride)


def _like(members: Sequence[int], rank: int) -> Sequence[int]:
    """The group of the same kind that has this rank, if one is known."""
    if rank in members:
        return members
    coordinate = _coordinate(members)
    return () if coordinate is None else _row(rank, coordinate)
