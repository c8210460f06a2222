"""Every load and every copy of weights does something."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapespec.report.text import plural
from shapespec.run.kernel.checkpoints import SelfCopy, WeightsLoad
from shapespec.run.kernel.session import Session

_FEW = 0.25  # of the keys, and of the elements
_NEGLIGIBLE = 0.01  # of the steps
_MAX_NAMED = 3
_COPY = "copy.deepcopy(model.state_dict())"


def listen(session: Session) -> None:
    session.events.on(WeightsLoad, partial(_judge_load, session))
    session.events.on(SelfCopy, partial(_judge_copy, session))


def _judge_load(session: Session, load: WeightsLoad) -> None:
    """A part of a model, or a part of a checkpoint, leaves no keys over on one of the two sides."""
    left_over = min(len(load.missing), len(load.unexpected))
    is_few = load.matched < _FEW * (load.matched + left_over) and load.share < _FEW
    if load.missing and (is_few or not load.matched):
        notes = [f"the model wants {_some(load.missing)}"]
        notes.append(f"the checkpoint has {_some(load.unexpected) or 'no keys'}")
        session.add(
            "warning",
            "unused-load",
            f"this load fills {load.matched or 'none'} of the model's "
            f"{plural(load.matched + len(load.missing), 'key')}; the others keep their values",
            notes=tuple(notes),
            help="make the names agree, and check what load_state_dict returns",
            location=load.location,
        )
    elif 2 * len(load.resets) > load.matrices:
        session.add(
            "warning",
            "unused-load",
            f"this initialises {len(load.resets):,} of the {load.matrices:,} weight matrices "
            f"that were loaded at {load.location}, before any of them is used",
            notes=(_some([name for name, _ in load.resets]),),
            help="initialise before the load, or only the new layers",
            location=load.resets[0][1],
        )


def _judge_copy(session: Session, copy: SelfCopy) -> None:
    code, help = "shared-copy", f"keep a real copy, as with {_COPY}"
    later = f", {plural(copy.steps, 'step')} later," if copy.steps else ""
    shares = "this state dict shares its memory with the live model"
    if copy.use == "averaged":
        message = "this averages the weights with themselves, as both share their memory"
        help = "make the averaged or target weights with copy.deepcopy or clone()"
    elif copy.use == "saved":
        if copy.steps < _NEGLIGIBLE * session.budget.position:
            return
        message = f"{shares}, so the save at {copy.location}{later} writes the latest weights"
    elif copy.has_trained:
        message = f"{shares}, so the load at {copy.location}{later} changes nothing"
    else:
        code, help = "unused-load", "make the checkpoint's names agree with the model's"
        message = "this loads the model's own weights back, and none from the file that was read"
    where = copy.taken_at if code == "shared-copy" else copy.location
    session.add("warning", code, message, help=help, location=where)


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(map(str, names[:_MAX_NAMED])) + (f" and {rest:,} more" if rest > 0 else "")
