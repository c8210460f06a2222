"""Switching on, in one process, all that keeps a run from changing anything outside it."""

from __future__ import annotations

import os
import time

from shapespec.integrations import catalog
from shapespec.run.isolation.holding import Holding
from shapespec.run.isolation.network.hosts import Host, read_host
from shapespec.run.isolation.network.sockets import Sockets
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session


def guard_network(session: Session, *, owns_process: bool = False) -> None:
    """In a process that ends with the run, it outlasts the session: exit hooks send too."""
    holding = session.extension(Holding)
    # Its own patches, since a connection of the job's stays guarded in the caller's threads.
    patches = Patches() if owns_process else session.patches.enter_context(Patches())
    holding.journal.add("guarded", os.getpid())
    Sockets(holding, session.patches.apply_here).install(patches)
    session.patches.wrap(time, "sleep", holding.sleep)
    variables = dict(catalog.RUN_VARIABLES)
    for library, (*_, offline) in catalog.TRACKERS.items():
        variables |= {} if holding.allows(tracker_host(library)) else offline
    for name, value in variables.items():
        patches.set_item(os.environ, name, value)


def tracker_host(library: str) -> Host:
    variable, default, _ = catalog.TRACKERS[library]
    return read_host(os.environ.get(variable, "")) or Host(default)
