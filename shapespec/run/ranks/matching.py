"""Replaying the ranks' communication against each other, to find mismatches and hangs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from shapespec.report.findings import Finding
from shapespec.report.text import format_spans, plural
from shapespec.run.kernel.events import Collective, Group
from shapespec.run.kernel.rank_lists import name_ranks
from shapespec.run.ranks.outcomes import RankOutcome

# Ranks may be cut off on either side of the same optimizer step, so one step apart proves nothing.
_STEPS_APART = 2
_BUFFER_BYTES = 32 << 20  # more than NCCL holds for a pair of ranks
_SAME_HELP = "every rank of a group must make the same collectives in the same order"
_UNEVEN_HELP = "give every rank the same number of batches (DistributedSampler, drop_last, or Join)"


class _Slot(NamedTuple):
    """The nth message on a channel, which all its members must post."""

    channel: tuple[Any, ...]
    turn: int
    members: tuple[int, ...]


def compare_communication(outcomes: Sequence[RankOutcome]) -> list[Finding]:
    findings = list(dict.fromkeys(_Replay(outcomes).findings()))
    if not any(outcome.guessed for outcome in outcomes):
        return findings
    # A mismatch leaves a rank without its message, so the guess may be only its result.
    before = [
        replace(each, collectives=each.collectives[: each.first_guess], ended_early=True)
        if each.guessed
        else each
        for each in outcomes
    ]
    if certain := list(dict.fromkeys(_Replay(before).findings())):
        return certain
    doubt = ", which may come from a guess at what another rank sent"
    return [
        replace(found, severity="warning", code="unknown-value", message=found.message + doubt)
        for found in findings
    ]


def parting_calls(outcomes: Sequence[RankOutcome]) -> dict[int, Collective | None]:
    """The call of each rank in the first mismatch or hang. None is for one that makes no more."""
    return _Replay(outcomes).parting_calls()


class _Replay:
    def __init__(self, outcomes: Sequence[RankOutcome]) -> None:
        self._ranks = {outcome.rank: outcome for outcome in outcomes}
        self._open_inboxes = {
            (event.group, outcome.rank, event.tag)
            for outcome in outcomes
            for event in outcome.collectives
            if event.name == "recv" and event.peer is None
        }
        self._scripts = {outcome.rank: list(self._slots(outcome)) for outcome in outcomes}
        self._posted: dict[_Slot, dict[int, Collective]] = defaultdict(dict)
        self._position = dict.fromkeys(self._ranks, 0)
        while sum(map(self._advance, self._ranks)):
            pass

    def findings(self) -> Iterator[Finding]:
        disagreements = (self._disagreement(slot) for slot in self._posted)
        # After the first, ranks are out of step, and all that follows is noise.
        if first := next(filter(None, disagreements), None):
            yield first
            return
        unfinished = [slot for slot in self._posted if not self._is_complete(slot)]
        abandoned: dict[Any, Finding] = {}
        for slot in unfinished:
            if finding := self._abandoned(slot):
                abandoned.setdefault((finding.file, finding.line), finding)
        ends = abandoned.values() or list(self._deadlock())
        yield from ends or islice(chain(self._mixed_up_groups(), self._blocked_pairs()), 1)

    def parting_calls(self) -> dict[int, Collective | None]:
        waiting = {rank: at[1] for rank in self._ranks if (at := self._waiting_at(rank))}
        unfinished = (slot for slot in self._posted if not self._is_complete(slot))
        slots = chain(filter(self._disagreement, self._posted), filter(self._abandoned, unfinished))
        if slot := next(slots, None):
            return {rank: self._posted[slot].get(rank, waiting.get(rank)) for rank in slot.members}
        return dict(waiting)

    def _mixed_up_groups(self) -> Iterator[Finding]:
        """torch numbers groups by the calls of `new_group`, and members meet under that number."""
        by_key: dict[str, dict[int, Collective]] = defaultdict(dict)
        by_group: dict[Group, dict[int, Collective]] = defaultdict(dict)
        for rank, outcome in self._ranks.items():
            for event in outcome.collectives:
                if event.store_key is not None:
                    by_key[event.store_key].setdefault(rank, event)
                    by_group[event.group].setdefault(rank, event)
        for events in (*by_key.values(), *by_group.values()):
            if len({(event.group.ranks, event.store_key) for event in events.values()}) > 1:
                help = "every rank must call new_group for every group, in the same order"
                yield _finding("ranks have made different groups at the same turn", events, help)

    def _blocked_pairs(self) -> Iterator[Finding]:
        """NCCL runs a pair's single transfers one after another, even `isend` and `irecv`."""
        lines: dict[tuple[Group, int, int], deque[Collective]] = defaultdict(deque)
        for rank, outcome in self._ranks.items():
            for event in outcome.collectives:
                if event.waits_in_line and event.peer is not None:
                    lines[event.group, rank, event.peer].append(event)
        for (group, rank, peer), mine in list(lines.items()):
            if rank < peer and (heads := _stuck_heads(mine, lines[group, peer, rank])):
                yield _finding(
                    f"{name_ranks([rank, peer])} would wait for each other forever",
                    dict(zip((rank, peer), heads, strict=True)),
                    "let one side send first and the other receive, or use batch_isend_irecv",
                    "unmatched-send",
                )

    def _slots(self, outcome: RankOutcome) -> Iterator[tuple[_Slot, Collective]]:
        turns: dict[tuple[Any, ...], int] = defaultdict(int)
        for event in outcome.collectives:
            channel: tuple[Any, ...] = (event.group,)
            members = event.group.ranks
            if event.name in ("send", "recv"):
                ends = (outcome.rank, event.peer)[:: 1 if event.name == "send" else -1]
                if event.peer is None or (event.group, ends[1], event.tag) in self._open_inboxes:
                    continue  # which send meets a receive from any rank depends on timing
                channel, members = (event.group, ends, event.tag), (outcome.rank, event.peer)
            run = tuple(sorted(rank for rank in set(members) if rank in self._ranks))
            yield _Slot(channel, turns[channel], run), event
            turns[channel] += 1

    def _advance(self, rank: int) -> bool:
        """Run a rank until it has to wait, and say whether it posted or passed anything."""
        moved = False
        while waiting := self._waiting_at(rank):
            slot, event = waiting
            moved |= rank not in self._posted[slot]
            self._posted[slot][rank] = event
            if event.blocks and not self._is_complete(slot):
                break
            self._position[rank] += 1
            moved = True
        return moved

    def _waiting_at(self, rank: int) -> tuple[_Slot, Collective] | None:
        script, position = self._scripts[rank], self._position[rank]
        return script[position] if position < len(script) else None

    def _is_complete(self, slot: _Slot) -> bool:
        return len(self._posted[slot]) == len(slot.members)

    def _disagreement(self, slot: _Slot) -> Finding | None:
        events = self._posted[slot]
        is_transfer = len(slot.channel) > 1
        if not is_transfer and len({event.name for event in events.values()}) > 1:
            return _finding("ranks make different collectives at the same turn", events, _SAME_HELP)
        name = "a send and its receive" if is_transfer else next(iter(events.values())).name
        if len({event.signature for event in events.values()}) > 1:
            help = "pad or drop the uneven part, or exchange the sizes first"
            return _finding(f"ranks disagree on the arguments of {name}", events, help)
        places = [
            (self._ranks[rank].node, e.gpu) for rank, e in events.items() if e.gpu is not None
        ]
        if len(set(places)) < len(places):
            help = "call torch.cuda.set_device(local_rank) before anything goes to the GPU"
            return _finding(
                "ranks share a GPU, which NCCL refuses", events, help, "device-mismatch"
            )
        if problem := _uneven_splits(events):
            return _finding(
                problem, events, "each output split must equal the sender's input split"
            )
        steps = [event.step for event in events.values()]
        lines = {event.location for event in events.values()}
        drifted = not is_transfer and max(steps) - min(steps) >= _STEPS_APART
        endless = all(self._ranks[rank].stopped for rank in events)
        if drifted and self._kept_pace(events) and (len(lines) > 1 or endless):
            message = f"some ranks make more collectives, so {name} pairs different steps"
            return _finding(message, events, _SAME_HELP)
        return None

    def _kept_pace(self, ranks: Any) -> bool:
        return len({self._ranks[rank].position for rank in ranks}) == 1

    def _abandoned(self, slot: _Slot) -> Finding | None:
        """A message for which some rank has nothing left to post."""
        events = self._posted[slot]
        rank, event = next(iter(events.items()))

        def will_never_post(other: int) -> bool:
            outcome = self._ranks[other]
            if other in events or self._waiting_at(other) or outcome.ended_early:
                return False
            far_ahead = outcome.position - event.step >= _STEPS_APART and self._kept_pace(
                (rank, other)
            )
            return not outcome.stopped or far_ahead

        absent = list(filter(will_never_post, slot.members))
        if not absent:
            return None
        notes = (*_sides(events), *self._last_seen(absent, slot))
        if event.name in ("send", "recv"):
            missing = "receive" if event.name == "send" else "send"
            message = f"rank {rank}'s {event} has no {missing} on rank {event.peer}"
            return Finding("error", "unmatched-send", message, *event.location, notes)
        uneven = not self._kept_pace(slot.members) or event.name.startswith("DDP's gradient")
        message = (
            f"{name_ranks(events)} would hang in {event.name}: {name_ranks(absent)} never joins it"
        )
        help = _UNEVEN_HELP if uneven else _SAME_HELP
        return Finding("error", "collective-mismatch", message, *event.location, notes, help)

    def _last_seen(self, ranks: list[int], slot: _Slot) -> Iterator[str]:
        endings: dict[str, list[int]] = defaultdict(list)
        for rank in ranks:
            earlier = [e for s, e in self._scripts[rank] if s.channel[0] == slot.channel[0]]
            last = (
                f"its last was {earlier[-1]} at {earlier[-1].location}" if earlier else "none made"
            )
            endings[f"ended after {plural(self._ranks[rank].position, 'step')}; {last}"].append(
                rank
            )
        return (f"{name_ranks(members)}: {text}" for text, members in endings.items())

    def _deadlock(self) -> Iterator[Finding]:
        """Ranks that wait only for each other."""
        stuck = {rank: at for rank in self._ranks if (at := self._waiting_at(rank))}
        while excused := [
            rank
            for rank, (slot, _) in stuck.items()
            if not any(other in stuck and other not in self._posted[slot] for other in slot.members)
        ]:
            stuck = {rank: at for rank, at in stuck.items() if rank not in excused}
        if stuck:
            events = {rank: event for rank, (_, event) in stuck.items()}
            transfers = all(event.name in ("send", "recv") for event in events.values())
            help = (
                "let one side receive first, or use batch_isend_irecv" if transfers else _SAME_HELP
            )
            code = "unmatched-send" if transfers else "collective-mismatch"
            yield _finding(
                f"{name_ranks(events)} would wait for each other forever", events, help, code
            )


def _stuck_heads(*lines: deque[Collective]) -> list[Collective]:
    """The two transfers that block each other, if any. A small send only fills a buffer."""
    buffered = [0, 0]
    while all(lines):
        heads = [line[0] for line in lines]
        for side, head in enumerate(heads):
            if head.name == "recv" and buffered[1 - side]:
                buffered[1 - side] -= 1
            elif head.name == "send" and (
                head.waits_in_line <= _BUFFER_BYTES or heads[1 - side].name == "recv"
            ):
                buffered[side] += 1
            else:
                continue
            lines[side].popleft()
            break
        else:
            return heads
    return []


def _uneven_splits(events: dict[int, Collective]) -> str | None:
    for sender, sent in events.items():
        for receiver, due in events.items():
            if sent.splits and due.splits:
                given = sent.splits[0][sent.group.ranks.index(receiver)]
                expected = due.splits[1][sent.group.ranks.index(sender)]
                if given != expected:
                    return f"rank {sender} sends {given} values; rank {receiver} expects {expected}"
    return None


def _alike(events: dict[int, Collective]) -> dict[str, list[int]]:
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, event in sorted(events.items()):
        peer = "" if event.peer is None else f" with rank {event.peer}"
        group = f" in group {format_spans(event.group.ranks)}" * (event.peer is None)
        sides[
            f"{event}{peer}{group} at {event.location}, after {plural(event.step, 'step')}"
        ].append(rank)
    return sides


def _sides(events: dict[int, Collective]) -> tuple[str, ...]:
    return tuple(f"{name_ranks(ranks)}: {text}" for text, ranks in list(_alike(events).items())[:6])


def _finding(
    message: str, events: dict[int, Collective], help: str, code: str = "collective-mismatch"
) -> Finding:
    """On the line of the odd one out: the smallest side, or the one that is furthest behind."""
    odd = min(_alike(events).values(), key=lambda ranks: (len(ranks), events[ranks[0]].step))
    return Finding("error", code, message, *events[odd[0]].location, _sides(events), help)
