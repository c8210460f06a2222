"""The collectives at which ranks really wait for each other, so that they see the right files."""

from __future__ import annotations

from collections import Counter

from shapespec.run.kernel.events import Group
from shapespec.run.torch.engine.runtime import current

_COLLECTIVES_AS_BARRIERS = 4
_MAX_AWAITED = 16


class Rounds(Counter[str]):
    def next_key(self, name: str, group: Group) -> str:
        channel = f"{name}-{hash(group):x}"
        self[channel] += 1
        return f"{channel}-{self[channel]}"


class _HaveTrained(set[Group]):
    pass


def meet_at_barrier(group: Group, *, is_barrier: bool = True) -> None:
    """Wait for the others' files; in a large group only for the first rank's, which prepares them.

    Any collective does as a barrier, but only the first few of a job are used as one.
    """
    session, rounds = current.run.session, current.run.extension(Rounds)
    if session.mailbox is None:
        return
    key = rounds.next_key("barrier" if is_barrier else "collective", group)
    if not is_barrier and int(key.rpartition("-")[2]) > _COLLECTIVES_AS_BARRIERS:
        return
    awaited = group.ranks if len(group.ranks) <= _MAX_AWAITED else group.ranks[:1]
    if session.rank in awaited:
        session.mailbox.post(key)
    for rank in awaited:
        session.mailbox.collect(rank, key)


def meet_at_first_gradients(group: Group) -> None:
    """Or a rank that starts late would resume from what another has saved in the meantime."""
    session, met = current.run.session, current.run.extension(_HaveTrained)
    if session.mailbox is not None and session.budget.backwards_since_step and group not in met:
        met.add(group)
        session.mailbox.meet(group.ranks, f"{hash(group):x}")
