"""torch's learning-rate schedules: their counters move with a jump, and their ends are visited."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from shapespec.run.job.formulas import Formula
from shapespec.run.kernel.events import Jump
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.jumps import Jumps

_AT_A_MARK = Formula.of(ast.parse("last_epoch in marks", mode="eval").body)
_ENDS = ("total_steps", "total_iters", "T_max")
_MILESTONES = ("milestones", "_milestones")


def install(session: Session, torch: Any) -> None:
    jumps, module = session.extension(Jumps), torch.optim.lr_scheduler

    def step(original: Callable[..., None], schedule: Any, *args: Any, **kwargs: Any) -> None:
        settings = vars(schedule)
        marks = [settings[name] for name in _ENDS if name in settings]
        marks += [mark - 1 for name in _MILESTONES for mark in settings.get(name, ())]
        count = settings.get("last_epoch")
        if isinstance(count, int) and session.budget.position and _AT_A_MARK:
            jumps.roots.add(schedule)
            if marks:
                jumps.conditions.note(_AT_A_MARK, [count, sorted(marks)], id(schedule))
        original(schedule, *args, **kwargs)
        if count != -1:  # it is being built, and may wait for its turn in a sequence
            counts[schedule] = settings.get("last_epoch")

    def catch_up(_: Jump) -> None:
        for schedule, count in list(counts.items()):
            if schedule.last_epoch != count:
                counts[schedule] = schedule.last_epoch
                _set_rates(schedule)

    counts: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
    session.events.on(Jump, catch_up)
    jumps.allow_moving(module.LRScheduler)
    for kind in (module.LRScheduler, module.SequentialLR):
        session.patches.wrap(kind, "step", step)


def _set_rates(schedule: Any) -> None:
    """Most schedules compute a rate from the one before, and have a closed form beside that."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # as past its last step
        rates = getattr(schedule, "_get_closed_form_lr", schedule.get_lr)()
        for group, rate in zip(schedule.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], float):
                group["lr"] = rate
        schedule._last_lr = [group["lr"] for group in schedule.optimizer.param_groups]
