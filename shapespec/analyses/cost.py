"""The FLOPs, the communication and the time of a typical step.

Everything from the end of one step to the end of the next counts towards it. The first step also
builds the model, and a few follow an evaluation or have a short batch, so the median is taken.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise

from shapespec.run.kernel import speeds
from shapespec.run.kernel.events import (
    Backward,
    Batch,
    Conclude,
    Replay,
    Step,
    StepEnd,
    Traffic,
    Turn,
    Work,
)
from shapespec.run.kernel.session import Session

_MAX_STEPS = 24
_MAX_LOG = 1 << 16
_MAX_MODULES = 5000


def listen(session: Session) -> None:
    meter = _Meter(session)
    session.events.on(Work, meter.note)
    session.events.on(Traffic, meter.note)
    session.events.on(Turn, meter.end_turn)
    session.events.on(Backward, meter.begin_backward)
    session.events.on(Batch, meter.end_batch)
    session.events.on(StepEnd, meter.end_step)
    session.events.on(Step, meter.begin_step)
    session.events.on(Replay, meter.note_replay)
    session.events.at(Conclude, meter.report)


Tally = Counter[Work | Traffic]


@dataclass
class _Step:
    tally: Tally = field(default_factory=Counter)
    backward_flops: int = 0  # which no evaluation adds to


class _Meter:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._log: list[Work | Traffic] = []
        self._open: Tally = Counter()  # since the last step
        self._before_backward: int | None = None
        self._turns: dict[Hashable, list[Tally]] = {}
        self._steps: dict[int, _Step] = {}
        self._at_batches: list[Tally] = []
        self._is_over = False

    def note(self, item: Work | Traffic) -> None:
        self._log.append(item)
        if len(self._log) > _MAX_LOG:
            self._so_far()

    def note_replay(self, replay: Replay) -> None:
        self._is_over |= replay.hides_work

    def _so_far(self) -> Tally:
        self._open.update(self._log)
        self._log.clear()
        return self._open

    def end_turn(self, turn: Turn) -> None:
        marks = self._turns.setdefault(turn.loop, [])
        if not turn.skipped:
            marks[:] = *marks[-1:], self._so_far().copy()
        elif len(marks) == 2:
            for item, count in (marks[1] - marks[0]).items():
                self._open[item] += count * turn.skipped

    def begin_backward(self, _: Backward) -> None:
        self._before_backward = _flops(self._so_far())

    def end_batch(self, _: Batch) -> None:
        if not self._steps and len(self._at_batches) <= _MAX_STEPS:
            self._at_batches.append(self._so_far().copy())

    def begin_step(self, step: Step) -> None:
        """A step without an optimizer's object lasts until the next."""
        if step.optimizer is None and self._session.budget.position:
            self.end_step(StepEnd())

    def end_step(self, _: StepEnd) -> None:
        budget = self._session.budget
        if budget.position not in self._steps and (
            len(self._steps) >= _MAX_STEPS or (self._steps and (budget.gaps or self._is_over))
        ):
            self._session.events.off(self.note)
            return
        step = self._steps.setdefault(budget.position, _Step())  # optimizers may step in turn
        step.tally.update(self._so_far())
        if self._before_backward is not None:
            step.backward_flops += _flops(self._open) - self._before_backward
        self._open, self._before_backward = Counter(), None
        self._turns.clear()

    def report(self) -> None:
        unit, steps = "step", list(self._steps.values())
        if not steps:
            marks = self._at_batches
            unit, steps = "batch", [_Step(b - a) for a, b in pairwise(marks)]
            if not (steps := [step for step in steps if _flops(step.tally)]):
                unit, steps = "run", [_Step(self._so_far())]
        usual = sorted(step.backward_flops for step in steps)[len(steps) // 2]
        tallies = [step.tally for step in steps if step.backward_flops == usual]
        tallies.sort(key=lambda tally: (_flops(tally), tally.total()))
        if tally := tallies[(len(tallies) - 1) // 2]:
            self._session.report.details["cost"] = {"unit": unit, **self._figures(tally)}

    def _figures(self, tally: Tally) -> dict[str, object]:
        session = self._session
        traffic = {item: n for item, n in tally.items() if isinstance(item, Traffic)}
        works = {item: n for item, n in tally.items() if isinstance(item, Work)}
        on_cards = {work: n for work, n in works.items() if work.device != "cpu"}
        works = on_cards or works
        modules: Counter[str] = Counter()
        for work, count in works.items():
            modules[work.module] += work.flops * count
        figures: dict[str, object] = {
            "flops_per_step": modules.total(),
            "communication_bytes": sum(each.nbytes * n for each, n in traffic.items()),
            "gpus": session.world_size,
            "modules": [
                {"name": name, "flops": flops}
                for name, flops in modules.most_common(_MAX_MODULES)
                if flops
            ],
        }
        if (card := session.gpu) is not None and card.flops:
            figures["gpu"] = card.name
            figures["step_seconds"] = speeds.step_seconds(works, traffic, card, speeds.CALIBRATED)
            figures["is_eager"] = not any(work.device.startswith("jax") for work in works)
            figures["uses_gpu"] = bool(on_cards)
        return figures


def _flops(tally: Tally) -> int:
    return sum(item.flops * count for item, count in tally.items() if isinstance(item, Work))
