"""The ints that we make up for parameters about which nothing is known.

They may not suit the code, so a failure counts only if it comes with each series of them.
"""

from __future__ import annotations

from typing import NamedTuple


class Series(NamedTuple):
    values: tuple[int, ...]
    is_telling: bool  # equal sizes, and sizes of 1, hide faults, so a pass with them shows nothing


SERIES = (
    Series((4, 8, 12, 16, 6, 24), True),
    Series((1,), False),
    Series((24, 12, 4, 2, 6, 8), True),
    Series((2, 4), True),
    *(Series((size,), False) for size in (4, 3, 5, 7)),  # the last are the first dims' sizes
)


class Numbers:
    """A parameter keeps its value in all the cases of one check."""

    def __init__(self, series: Series = SERIES[0]) -> None:
        self._series = series
        self.made: dict[str, int] = {}
        self.is_passed = False  # whether the function itself gets one, and not only a constructor
        self.takes_dims = series is SERIES[0]  # an int that is named like a dim has its size
        self.named: set[str] = set()  # those that did

    def value(self, name: str) -> int:
        values = self._series.values
        return self.made.setdefault(name, values[len(self.made) % len(values)])

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.made.items())
