"""An `islice` that a jump can take past its items. The real one does not tell how many are left."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self


class FirstItems:
    def __init__(self, items: Iterable[object], count: int) -> None:
        self.turns, self.items = iter(range(count)), iter(items)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        next(self.turns)
        return next(self.items)


def first_items(items: Iterable[object], count: Any) -> Iterator[object]:
    is_plain = type(count) is int and 0 <= count < 1 << 62
    return FirstItems(items, count) if is_plain else islice(items, count)
