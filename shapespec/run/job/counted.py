"""An `islice` and an `enumerate` that a jump can move. The real ones hide their counts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self


class FirstItems:
    def __init__(self, items: Iterable[object], count: int) -> None:
        self.turns, self.items = iter(range(count)), iter(items)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        next(self.turns)
        return next(self.items)


class Numbered:
    """Takes over from an `enumerate` that is waiting for an item."""

    def __init__(self, waiting: Any) -> None:
        self.items, current = waiting.__reduce__()[1]
        self.count = SimpleNamespace(of_enumerate=current)  # which is moved like the job's own

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, object]:
        item = next(self.items)
        self.count.of_enumerate += 1
        return self.count.of_enumerate, item


def first_items(items: Iterable[object], count: Any) -> Iterator[object]:
    is_plain = type(count) is int and 0 <= count < 1 << 62
    return FirstItems(items, count) if is_plain else islice(items, count)
