"""Ranks that a job starts itself, as child processes that then join a process group."""

from __future__ import annotations

import os

from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import Files
from shapespec.run.kernel.events import Collective
from shapespec.run.kernel.mailbox import SelfStartedMailbox
from shapespec.run.kernel.session import Session


def join_siblings(session: Session, rank: int, world_size: int) -> bool:
    """Make a session of one rank a member of a world, if the job has other processes."""
    if (files := session.find(Files)) is None:
        return False
    scratch = files.policy.folder
    record = journal.Journal(scratch)
    if not journal.entries_of(scratch, "python") and not journal.entries_of(scratch, "child"):
        return False
    with record.locked():  # a job may start one world after another
        earlier = journal.entries_of(scratch, "joined").count([rank, world_size])
        record.add("joined", rank, world_size)
    os.makedirs(folder := os.path.join(scratch, f"world-{world_size}-{earlier}"), exist_ok=True)
    session.rank, session.world_size = rank, world_size
    session.mailbox = SelfStartedMailbox(folder, world_size, rank)
    session.events.on(Collective, session.collectives.append)
    return True
