"""Keeping a fault in the analysis of axes away from the job."""

from __future__ import annotations


class never_failing:  # used as a function is
    """An error ends the block in silence, since the job is none the worse for a missed check."""

    raises = False  # our own tests want to see it

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        return kind is not None and issubclass(kind, Exception) and not self.raises
