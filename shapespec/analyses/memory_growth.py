"""What piles up with each turn of a loop, in a job that is long enough to run out of room for it.

The job's variables are measured early in the training loop and in each other loop over a loader,
and again when memory begins to rise. One that has grown is a *pile*, and is measured at each later
turn. The turns that the run leaves out count for a pile if it grows up to them and across them.
Once it is emptied or stands still, it is forgotten.
"""

from __future__ import annotations

import math
import os
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

from shapespec.core.objects import has_array_class
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.report.text import format_bytes
from shapespec.run.isolation.trials import Trials
from shapespec.run.keeping import bounds, holders, weights
from shapespec.run.keeping.holders import GrowthTrace, Holder
from shapespec.run.keeping.weights import COPIES, FILES, GPU, GRAPHS, HOST, size_of
from shapespec.run.kernel.events import Allocation, Batch, Conclude, Release, Step
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.records import Records
from shapespec.run.skipping.jumps import Jumps

_HOST_MEMORY = 128 << 30  # about what a machine with large GPUs has for each of them
_SPAN = 2  # the turns between the two measurements of a search
_MAX_SEARCHES, _PROOF = 4, 5  # so many rises in a row are no chance lengths of batches
_MAX_TURNS = 10**7  # slower growth is not looked into
_HEAVY = 1 << 30
_HELP = {
    GPU: "keep numbers (.item()) or copies on the host (.detach().cpu()), or keep only a few",
    HOST: "reduce each result to what you need before you keep it, or write it to a file",
    FILES: "a tensor from a loader's worker keeps a file open, so keep a copy (.clone()) instead",
}


def listen(session: Session) -> None:
    growth = _Growth(session)
    session.events.on(Allocation, growth.count)
    session.events.on(Release, lambda release: growth.count(release.allocation, -1))
    session.events.on(Batch, growth.batch)
    session.events.on(Step, growth.step)
    for event in (Batch, Step):
        session.events.on(event, growth.try_piles)
    session.events.at(Conclude, growth.report)
    session.patches.callback(growth.tracing.close)


@dataclass
class _Pile:
    rates: dict[str, float]  # what each turn adds to it
    gain: float  # the same for its size
    size: int
    turns: float  # that have added to it in a real run
    doubts: int  # the turns that must still add to it before it counts


@dataclass
class _Loop:
    name: str | None = None  # of its loader; the training loop has none, and its turns are steps
    turn: float = 0  # as a real run would count
    piles: dict[Holder, _Pile] = field(default_factory=dict)
    live: list[dict[str, int]] = field(default_factory=list)  # at each turn since the last skip
    sizes: dict[Holder, int] | None = None  # at the start of a search
    searches: int = 0
    rest: int = 0  # the GPU memory that a turn needs beside the piles
    # Of a loader: the step at which each pass began, and the batches of the latest.
    starts: list[float] = field(default_factory=list)
    position: float = math.inf
    given: int = 0
    most: float = math.inf


class _Growth:
    def __init__(self, session: Session) -> None:
        self.tracing = ExitStack()
        self._session, self._live, self._steps = session, Counter[str](), _Loop()
        self._passes: dict[str, _Loop] = {}
        self._peak = self._turn_peak = self._left_out = 0
        self._has_stream = False  # a loader that may end at any step
        self._untried: dict[type, list[tuple[_Loop, Holder]]] = {Batch: [], Step: []}
        self._lines: dict[Holder, Location] = {}
        self._findings: dict[str, Finding] = {}

    def count(self, allocation: Allocation, sign: int = 1) -> None:
        self._live[device := allocation.device] += sign * allocation.nbytes
        if self._live[device] > self._turn_peak and device not in ("cpu", "meta"):
            self._turn_peak = self._live[device]

    def step(self, _: Step) -> None:
        if self._is_on and (turns := self._now + 1 - self._steps.turn) > 0:
            self._left_out = self._jumps.left_out
            self._turn(self._steps, turns)

    def batch(self, batch: Batch) -> None:
        if not self._is_on:
            return
        name, position = batch.origin
        self._has_stream |= batch.length is None
        loop = self._passes.setdefault(name, _Loop(name))
        running = self._session.extension(Records).running
        passes = [own for own in running if own.name == name]
        if any(own.is_trained_on for own in passes):  # so its steps are the turns
            # No step may follow the cut of an epoch before the epoch's end empties the pile.
            self._add_turns(self._steps, max(self._jumps.left_out - self._left_out, 0))
            self._left_out = self._jumps.left_out
            return
        if position <= loop.position:
            loop.starts, loop.given = [*loop.starts[-3:], self._now], 0
            gaps, turns = [b - a for a, b in pairwise(loop.starts)], 1.0
            if len(gaps) == 3 and 0 < gaps[0] == gaps[1] < gaps[2]:  # a jump has left passes out
                turns += (gaps[2] // gaps[1] - 1) * (min(loop.position, loop.most) + 1)
        else:
            if loop.piles and position > loop.position + 1:
                news = bounds.turns_until_news(self._jumps.conditions, between_steps=True)
                own = [n for at, n in self._jumps.lengths().items() if at == user_location()]
                loop.most = min(loop.most, loop.given + news, *own)
            turns = max(min(position, loop.most) - loop.position, 1)
        loop.position, loop.given = position, loop.given + 1
        self._turn(loop, turns)
        piles = (pile for pile in loop.piles.values() if not pile.doubts)
        if any(max(pile.rates[GPU], pile.rates[HOST]) * pile.turns > _HEAVY for pile in piles):
            for own in passes:
                own.hurry()  # what the job does with the pile may take real memory

    @property
    def _jumps(self) -> Jumps:
        return self._session.extension(Jumps)

    @property
    def _now(self) -> int:
        return self._session.budget.position + self._jumps.left_out

    @property
    def _is_on(self) -> bool:
        return not (self._session.extension(Trials).is_copy or self._session.budget.is_whole)

    def try_piles(self, event: object) -> None:
        """Forget the new piles that the code after this event would cut back."""
        while (untried := self._untried[type(event)]) and self._is_on:
            loop, holder = untried.pop()
            if pile := loop.piles.get(holder):
                length, fill = pile.gain / self._share(pile), pile.rates[GPU] > pile.rates[HOST]
                if bounds.is_cut_back(self._session, holder, int(length), event, fill):
                    del loop.piles[holder]

    def _turn(self, loop: _Loop, turns: float) -> None:
        """A turn begins, and a real run would have made `turns` since the last one that we saw."""
        self.tracing.close()
        for holder, pile in list(loop.piles.items()):
            gain = size_of(value := holder.reader()()) - pile.size
            # An array may follow the step, as a batch's length does.
            follows_the_step = has_array_class(value) and gain > 4 * pile.gain
            if gain <= 0 or follows_the_step or bounds.may_be_bounded(value):
                del loop.piles[holder]
            pile.size, pile.doubts = pile.size + gain, max(pile.doubts - 1, 0)
        self._add_turns(loop, turns)
        on_gpus = (n for device, n in self._live.items() if device not in ("cpu", "meta"))
        live = {GPU: max(on_gpus, default=0), HOST: self._live["cpu"]}
        if turns > 1:
            loop.live, loop.sizes = [], None
        loop.live.append(live)
        if loop.sizes is not None and len(loop.live) > _SPAN:
            self._search(loop, loop.sizes)
        elif loop.sizes is None and not loop.piles:
            has_risen = any(live[kind] > loop.live[-2:][0][kind] for kind in live)
            if not loop.searches or (has_risen and loop.searches < _MAX_SEARCHES):
                loop.live, loop.sizes = [live], holders.sizes()
        self._peak, self._turn_peak = max(self._peak, self._turn_peak), 0

    def _search(self, loop: _Loop, before: dict[Holder, int]) -> None:
        loop.sizes, loop.searches = None, loop.searches + 1
        unseen = {k: min(b[k] - a[k] for a, b in pairwise(loop.live)) * 1.0 for k in (GPU, HOST)}
        piles, sizes = {}, holders.sizes()
        for holder, size in sizes.items():
            if (gain := size - before.get(holder, size)) >= _SPAN:
                weight = weights.of_newest(value := holder.reader()(), gain)
                rates = defaultdict(float, {kind: n / _SPAN for kind, n in weight.items()})
                rates[GPU] *= loop.live[-1][GPU] > loop.live[0][GPU]  # or they existed before
                turns = min(size / gain * _SPAN, loop.turn)
                doubts = _PROOF * has_array_class(value)
                piles[holder] = _Pile(rates, gain / _SPAN, size, turns, doubts)
                unseen = {kind: n - rates[kind] for kind, n in unseen.items()}
        for holder, pile in piles.items():
            while pile.rates[GRAPHS] and unseen:  # what no variable holds is saved in the graphs
                kind, nbytes = unseen.popitem()
                pile.rates[kind] += max(nbytes, 0)
            if self._share(pile) * _MAX_TURNS > 1:
                loop.piles[holder], self._lines[holder] = pile, user_location()
                for untried in self._untried.values():
                    untried.append((loop, holder))
        if loop.piles:
            held = sum(pile.rates[GPU] * pile.turns for pile in loop.piles.values())
            loop.rest = max(int(self._turn_peak - held), 0)
            self.tracing.callback(GrowthTrace(list(loop.piles), self._lines).close)
            for probes in self._jumps.following.probes:
                probes.watched[:] = b"\1" * len(probes.watched)
        elif loop.searches == 1:  # the first turn may have made the variable
            loop.live, loop.sizes = loop.live[-1:], sizes

    @property
    def _limits(self) -> dict[str, float]:
        files = os.sysconf("SC_OPEN_MAX") if sys.platform == "linux" else math.inf
        gpu = self._session.max_memory or self._session.card.memory
        return {GPU: gpu, HOST: _HOST_MEMORY, FILES: files}

    def _share(self, pile: _Pile) -> float:
        """Of the limit that it will reach first, what each turn takes."""
        return max(pile.rates[kind] / limit for kind, limit in self._limits.items())

    def _add_turns(self, loop: _Loop, turns: float) -> None:
        loop.turn, news = loop.turn + turns, math.inf
        if loop.piles and turns > 1 and loop.name is None:
            has_jumps = self._jumps.has_begun
            news = bounds.turns_until_news(self._jumps.conditions, between_steps=not has_jumps)
        for pile in loop.piles.values():
            added = min(turns, 1) if pile.doubts else turns
            pile.turns = min(pile.turns + added, pile.size / pile.gain + news)
        for kind, limit in self._limits.items() if loop.piles else ():
            shares = {holder: pile.rates[kind] * pile.turns for holder, pile in loop.piles.items()}
            needed = sum(shares.values()) + loop.rest * (kind == GPU)
            if needed > limit and any(shares.values()) and kind not in self._findings:
                self._warn(loop, kind, max(shares, key=shares.__getitem__), needed)

    def _warn(self, loop: _Loop, kind: str, holder: Holder, needed: float) -> None:
        pile, limit = loop.piles[holder], self._limits[kind]
        rate = sum(each.rates[kind] for each in loop.piles.values())
        text = "{:,.0f}".format if kind == FILES else format_bytes
        unit, of = ("batch", f" of {loop.name}") if loop.name else ("step", "")
        full_at = max(math.ceil(loop.turn - (needed - limit) / rate), 1)
        message = f"{kind} grows by {text(rate)} with each {unit}{of}, "
        message += f"so {text(limit)} run out at about {unit} {full_at:,}"
        name = ".".join([key for key in holder.keys if isinstance(key, str)][-2:])
        kept = "tensors and the graph behind them" if pile.rates[GRAPHS] else "data"
        twice = ", and exists twice while more is joined to it" * bool(pile.rates[COPIES])
        notes = (f"`{name}` keeps {kept} from every {unit}{twice}",)
        where, help = self._lines[holder], _HELP[kind]
        self._findings[kind] = Finding("warning", "memory-growth", message, *where, notes, help)

    def report(self) -> None:
        self.tracing.close()
        jumps, loop = self._jumps, self._steps
        end = math.inf if jumps.is_endless else jumps.planned
        if self._session.stopped and end and not (self._has_stream and end == math.inf):
            end = min(end, jumps.conditions.next_visit(), _MAX_TURNS)
            self._add_turns(loop, max(end - loop.turn, 0))
        if max(self._peak, self._turn_peak) > self._limits[GPU]:  # which is `out-of-memory`
            self._findings.pop(GPU, None)
        for finding in self._findings.values():
            self._session.add_finding(finding)
