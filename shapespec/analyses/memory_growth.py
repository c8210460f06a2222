"""What piles up with each turn of a loop, in a job that is long enough to run out of room for it.

The job's variables are measured early in the training loop and in each other loop over a loader,
and again when memory begins to rise. One that has grown is a *pile*, and is measured at each later
turn. The turns that the run leaves out count for a pile if it grows up to them and across them.
Once it is emptied or stands still, it is forgotten.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

from shapespec.report.findings import Finding
from shapespec.report.locations import Location, user_location
from shapespec.report.text import format_bytes
from shapespec.run.events import Allocation, Batch, Release, Step
from shapespec.run.keeping import bounds, holders
from shapespec.run.keeping.holders import GrowthTrace, Holder
from shapespec.run.keeping.weights import (
    FILES,
    GPU,
    GRAPHS,
    HOST,
    is_array,
    size_of,
    weight_of_newest,
)
from shapespec.run.late.jumps import Jumps
from shapespec.run.session import Session
from shapespec.run.trials import Trials

_HOST_MEMORY = 128 << 30  # about what a machine with large GPUs has for each of them
_SPAN, _MAX_SEARCHES = 3, 4  # the turns between the two measurements of a search
_MAX_TURNS = 10**7  # slower growth is not looked into
_HEAVY = 1 << 30
_HELP = {
    GPU: "keep numbers (.item()) or copies on the host (.detach().cpu()), or keep only a few",
    HOST: "reduce each result to what you need before you keep it, or write it to a file",
    FILES: "a tensor from a loader's worker keeps a file open, so keep a copy (.clone()) instead",
}


def listen(session: Session) -> None:
    growth = _Growth(session)
    session.events.on(Allocation, lambda new: growth.count(new.device, new.nbytes))
    session.events.on(
        Release, lambda old: growth.count(old.allocation.device, -old.allocation.nbytes)
    )
    session.events.on(Batch, growth.batch)
    session.events.on(Step, growth.step)
    session.on_finish.append(growth.report)
    session.patches.callback(growth.tracing.close)


@dataclass
class _Pile:
    rates: dict[str, float]  # what each turn adds to it
    gain: float  # the same for its size
    size: int
    turns: float  # that have added to it in a real run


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
        self._peak = self._turn_peak = 0
        self._untried: list[tuple[_Loop, Holder]] = []
        self._lines: dict[Holder, Location] = {}
        self._findings: dict[str, Finding] = {}

    def count(self, device: str, nbytes: int) -> None:
        self._live[device] += nbytes
        if self._live[device] > self._turn_peak and device not in ("cpu", "meta"):
            self._turn_peak = self._live[device]

    def step(self, step: Step) -> None:
        if self._is_on(step) and (turns := self._now + 1 - self._steps.turn) > 0:
            self._turn(self._steps, turns)

    def batch(self, batch: Batch) -> None:
        if not self._is_on(batch):
            return
        name, position = batch.origin
        loop = self._passes.setdefault(name, _Loop(name))
        running = self._session.loaders.records.running if self._session.loaders else ()
        passes = [own for own in running if own.name == name]
        if any(own.is_trained_on for own in passes):  # so its steps are the turns
            return
        if position <= loop.position:
            loop.starts, loop.given = [*loop.starts[-3:], self._now], 0
            *usual, latest = [0, 0, 0, *(b - a for a, b in pairwise(loop.starts))]
            left_out = latest // usual[-1] - 1 if usual[-1] == usual[-2] > 0 else 0
            turns = 1 + (left_out * (min(loop.position, loop.most) + 1) if left_out > 0 else 0)
        else:
            if loop.piles and position > loop.position + 1:
                jumps = self._session.extension(Jumps)
                news = loop.given + bounds.turns_until_news(jumps.conditions, between_steps=True)
                loop.most = min(loop.most, news, jumps.lengths().get(user_location(), math.inf))
            turns = max(min(position, loop.most) - loop.position, 1)
        loop.position, loop.given = position, loop.given + 1
        self._turn(loop, turns)
        if any(max(p.rates[GPU], p.rates[HOST]) * p.turns > _HEAVY for p in loop.piles.values()):
            for own in passes:
                own.hurry()  # what the job does with the pile may take real memory

    @property
    def _now(self) -> int:
        return self._session.budget.position + self._session.extension(Jumps).left_out

    def _is_on(self, event: object) -> bool:
        """Also tries the piles that were just found, since a whole turn follows this event."""
        trials = self._session.extension(Trials)
        while self._untried and not trials.is_copy:
            loop, holder = self._untried.pop()
            if pile := loop.piles.get(holder):
                turns = min(
                    n / pile.rates[kind] for kind, n in self._limits.items() if pile.rates[kind]
                )
                fill = pile.rates[GPU] > pile.rates[HOST]
                if bounds.is_cut_back(self._session, holder, int(turns * pile.gain), event, fill):
                    del loop.piles[holder]
        return not (trials.is_copy or self._session.budget.is_whole)

    def _turn(self, loop: _Loop, turns: float) -> None:
        """A turn begins, and a real run would have made `turns` since the last one that we saw."""
        self.tracing.close()
        loop.turn += turns
        for holder, pile in list(loop.piles.items()):
            gain = size_of(value := holder.reader()()) - pile.size
            follows_the_step = is_array(value) and gain > 4 * pile.gain  # as a batch's length may
            if gain <= 0 or follows_the_step or bounds.may_be_bounded(value):
                del loop.piles[holder]
            pile.size += gain
        self._add_turns(loop, turns)
        on_gpus = (n for device, n in self._live.items() if device not in ("cpu", "meta"))
        live = {GPU: max(on_gpus, default=0), HOST: self._live["cpu"]}
        if turns > 1:
            loop.live, loop.sizes = [], None
        loop.live.append(live)
        if loop.sizes is not None and len(loop.live) > _SPAN:
            self._search(loop, loop.sizes)
        elif loop.sizes is None and len(loop.live) > 1 and not loop.piles:
            has_risen = any(live[kind] > loop.live[-2][kind] for kind in live)
            if not loop.searches or (has_risen and loop.searches < _MAX_SEARCHES):
                loop.live, loop.sizes = [live], holders.sizes()
        self._peak, self._turn_peak = max(self._peak, self._turn_peak), 0

    def _search(self, loop: _Loop, before: dict[Holder, int]) -> None:
        loop.sizes, loop.searches = None, loop.searches + 1
        unseen = {k: min(b[k] - a[k] for a, b in pairwise(loop.live)) * 1.0 for k in (GPU, HOST)}
        piles = {}
        for holder, size in holders.sizes().items():
            if (gain := size - before.get(holder, size)) >= _SPAN:
                weight = weight_of_newest(holder.reader()(), gain)
                rates = defaultdict(float, {kind: n / _SPAN for kind, n in weight.items()})
                rates[GPU] *= loop.live[-1][GPU] > loop.live[0][GPU]  # or they existed before
                piles[holder] = _Pile(
                    rates, gain / _SPAN, size, min(size / gain * _SPAN, loop.turn)
                )
                unseen = {kind: n - rates[kind] for kind, n in unseen.items()}
        for holder, pile in piles.items():
            while pile.rates[GRAPHS] and unseen:  # what no variable holds is saved in the graphs
                kind, nbytes = unseen.popitem()
                pile.rates[kind] += max(nbytes, 0)
            if any(pile.rates[kind] * _MAX_TURNS > n for kind, n in self._limits.items()):
                loop.piles[holder], self._lines[holder] = pile, user_location()
                self._untried.append((loop, holder))
        if loop.piles:
            held = sum(pile.rates[GPU] * pile.turns for pile in loop.piles.values())
            loop.rest = max(int(self._turn_peak - held), 0)
            self.tracing.callback(GrowthTrace(list(loop.piles), self._lines).close)
            for probes in self._session.extension(Jumps).following.probes:
                probes.watched[:] = b"\1" * len(probes.watched)

    @property
    def _limits(self) -> dict[str, float]:
        files = math.inf
        if sys.platform == "linux":
            import resource

            files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        gpu = self._session.max_memory or self._session.card.memory
        return {GPU: gpu, HOST: _HOST_MEMORY, FILES: files}

    def _add_turns(self, loop: _Loop, turns: float) -> None:
        news = math.inf
        if loop.piles and turns > 1 and loop.name is None:
            jumps = self._session.extension(Jumps)
            news = bounds.turns_until_news(jumps.conditions, between_steps=not jumps.has_begun)
        for pile in loop.piles.values():
            pile.turns = min(pile.turns + turns, pile.size / pile.gain + news)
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
        grows = "open files grow" if kind == FILES else f"{kind} grows"
        room = f"{text(limit)} {kind}" if kind == FILES else text(limit)
        message = (
            f"{grows} by {text(rate)} with each {unit}{of}, so {room} run out at about "
            f"{unit} {full_at:,}"
        )
        name = ".".join([key for key in holder.keys if isinstance(key, str)][-2:])
        kept = "tensors and the graph behind them" if pile.rates[GRAPHS] else "data"
        notes = (
            f"`{name}` keeps {kept} from every {unit}",
            f"by {unit} {loop.turn:,.0f} the job would need {text(needed)}",
        )
        self._findings[kind] = Finding(
            "warning", "memory-growth", message, *self._lines[holder], notes, _HELP[kind]
        )

    def report(self) -> None:
        self.tracing.close()
        jumps, loop = self._session.extension(Jumps), self._steps
        if self._session.stopped and jumps.planned:  # before the job's end
            end = min(jumps.planned, jumps.conditions.next_visit(), _MAX_TURNS)
            loop.turn += (turns := max(end - loop.turn, 0))
            self._add_turns(loop, turns)
        if max(self._peak, self._turn_peak) > self._limits[GPU]:  # which is `out-of-memory`
            self._findings.pop(GPU, None)
        for finding in self._findings.values():
            self._session.add_finding(finding)
