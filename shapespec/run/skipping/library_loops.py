"""Following the training loop of a library that has no integration.

Such a loop is running by the time its first step shows it to be one, and a running function can't
get probes. So the first attempt only notes the library's modules that the loop works with. If it
then has to give up, the next attempt treats their functions and objects as the job's own.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FrameType, ModuleType

from shapespec.report.locations import is_user_file
from shapespec.run.job import frames
from shapespec.run.job.loops import loops_around
from shapespec.run.job.probes import probes_in
from shapespec.run.kernel.events import Step
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.jumps import Jumps
from shapespec.run.skipping.state import Member, State

KEY = "library loops"  # in a report's details: the modules for the next attempt to follow

_FRAMEWORKS = frozenset({"torch", "jax", "numpy", *sys.stdlib_module_names})


def install(session: Session, modules: Collection[str]) -> None:
    """Follow `modules`, or if there are none, find out which to follow."""
    jumps = session.extension(Jumps)

    def follow(module: ModuleType) -> None:
        jumps.following.functions_of(module)

    def note(_: Step) -> None:
        if not session.budget.position:
            with suppress(Exception):  # the job's objects may be anything
                session.report.details[KEY] = frozenset(_modules_at_work())

    if not modules:
        session.events.on(Step, note)
    elif jumps.is_on:
        jumps.allow_moving(_classes_of(set(map(_package_of, modules))))
        for name in modules:
            session.patches.when_imported(name, follow)


def _modules_at_work() -> Iterator[str]:
    """Those of the running functions, and of the classes of all that their variables lead to."""
    stack = [f for f in frames.outside_frames() if not is_user_file(f.f_code.co_filename)]
    followed = {_package_of(_module_of(frame)) for frame in stack if probes_in(frame.f_code)}
    looping = (frame for frame in stack if loops_around(frame.f_code.co_filename, frame.f_lineno))
    packages = {_package_of(_module_of(frame)) for frame in looping} - followed - _FRAMEWORKS
    stack = [frame for frame in stack if _package_of(_module_of(frame)) in packages]
    state = State(lambda _: None)
    state.movable = (_classes_of(packages),)
    keys = (key for path in state.slots(stack[::-1], []) for key in path)
    owners = {key.family for key in keys if isinstance(key, Member)}
    classes = (base for owner in owners if isinstance(owner, type) for base in owner.__mro__)
    yield from map(_module_of, stack)
    yield from (cls.__module__ for cls in classes if _package_of(cls.__module__) in packages)


def _classes_of(packages: set[str]) -> type:
    """A class that counts as a base of each class of these packages."""

    class Belongs(type):
        def __subclasscheck__(cls, other: type) -> bool:
            return any(_package_of(str(base.__module__)) in packages for base in other.__mro__)

    return Belongs("OfLibrary", (), {})


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package_of(module: str) -> str:
    return module.partition(".")[0]
