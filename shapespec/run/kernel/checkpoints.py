"""The events of saving, loading and copying a job's state. They go through `session.events`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from shapespec.report.locations import Location
from shapespec.run.kernel.learning import Schedule


class Stamp(NamedTuple):
    """What an array's contents were loaded from. A copy of the array has it too."""

    location: Location  # of the load
    step: int | None = None  # of the job's own save, if that is what was loaded
    address: int | None = None  # of the array that was saved
    reset_at: Location | None = None  # where the loaded values have been initialised again


class OptimizerState(NamedTuple):
    """An optimizer, and all that trains along with it."""

    optimizer: Hashable
    kind: Hashable  # equal for optimizers that are built alike, on weights of the same shapes
    has_moments: bool
    steps: int | None = None  # its own count, if it keeps one
    rate: float | None = None  # the highest of its groups
    schedules: Sequence[tuple[Schedule, int]] = ()  # each with its count
    loss_scale: float | None = None
    addresses: frozenset[int] = frozenset()  # of its weights


class Saved(NamedTuple):
    """The job writes a checkpoint with weights, or a part of one."""

    states: Sequence[OptimizerState] = ()  # none in a functional framework


class FirstUpdate(NamedTuple):
    """An optimizer is about to make what may be its first real update."""

    state: OptimizerState
    weights: Stamp | None = None  # that of most of them
    was_loaded: bool = False  # the optimizer's own state
    numbers: frozenset[int] = frozenset()  # those that the loaded files hold beside arrays


class Averaged(NamedTuple):
    """A moving average takes in a trained weight, and has done so in an earlier step."""

    weight: int  # its address
    began_as: Stamp | None


class Restored(NamedTuple):
    """In a functional framework: the job gets back what it has saved."""

    numbers: frozenset[int]  # those that the checkpoint holds beside arrays


class PlaceNotKept(NamedTuple):
    """A loader that can save its place in the data is read by us, so that place will be wrong."""


class WeightsLoad(NamedTuple):
    """A model has been given weights, and is now used or the job is over."""

    location: Location
    matched: int  # keys
    missing: Sequence[str]
    unexpected: Sequence[str]
    share: float  # of the elements, in the model or in the checkpoint, whichever is more
    matrices: int = 0  # that were loaded
    resets: Sequence[tuple[str, Location]] = ()  # those that have been initialised again since


class SelfCopy(NamedTuple):
    """What the job takes for a copy of its weights is the same memory as they are."""

    use: Literal["loaded", "saved", "averaged"]
    location: Location  # of that use
    taken_at: Location
    steps: int = 0  # between the two
    has_trained: bool = True  # before it was taken
