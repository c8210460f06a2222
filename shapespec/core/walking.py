"""The one walk through objects that refer to each other, and the same for autograd's graph."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def breadth_first(
    roots: Iterable[T],
    inside: Callable[[T], Iterable[T]],
    *,
    key: Callable[[T], Hashable | None] = id,
    limit: float = math.inf,
) -> Iterator[T]:
    """The roots, then what `inside` gives for each of them, and so on.

    Of the items with one key only the first is given; those with the key None all are. Once `limit`
    items have had something inside, the walk looks into no further ones.
    """
    pending, opened = deque(roots), 0
    seen: dict[Hashable, T] = {}  # holding an item keeps its id from being reused
    while pending:
        if (name := key(item := pending.popleft())) is not None:
            if name in seen:
                continue
            seen[name] = item
        yield item
        if opened < limit:
            before = len(pending)
            pending.extend(inside(item))
            opened += len(pending) > before


def autograd_nodes(outputs: Iterable[object]) -> Iterator[tuple[Any, int]]:
    """The nodes of the graph behind some torch tensors, each with its distance from them."""

    def earlier(step: tuple[Any, int]) -> list[tuple[Any, int]]:
        return [(node, step[1] + 1) for node, _ in step[0].next_functions if node]

    last = (getattr(each, "grad_fn", None) for each in outputs)
    return breadth_first([(node, 0) for node in last if node], earlier, key=lambda step: step[0])
