"""How the ranks of a job agree on what late code does next."""

from __future__ import annotations

from typing import TypeVar

from shapespec.run.kernel.session import Session

T = TypeVar("T")


class Votes:
    def __init__(self, session: Session) -> None:
        self.are_together = True  # whether the ranks have come to each vote so far
        self._session, self._count = session, 0

    def ask(self, question: str, answer: T) -> list[T]:
        """Every rank's answer, or none if they are not all at the same point."""
        session = self._session
        mailbox, mark = session.mailbox, (question, session.budget.position)
        if mailbox is None:
            return [answer]
        if not self.are_together:
            return []
        self._count += 1
        mailbox.post(key := f"late-{self._count}", (mark, answer))
        others = sorted(mailbox.ranks - {session.rank})
        notes = [note for rank in others for note in mailbox.insist(rank, key)]
        self.are_together = [each[0] for each in notes] == [mark] * len(others)
        return [answer, *(each[1] for each in notes)] if self.are_together else []
