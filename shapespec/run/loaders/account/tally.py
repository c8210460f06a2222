"""Counting how often the readers of one epoch read each sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapespec.run.loaders.account.keys import Keys, shared_beyond_chance
from shapespec.run.loaders.account.orders import Order

NEGLIGIBLE = 0.01  # of the samples


class Tally(NamedTuple):
    samples: int  # that the samplers pick from
    repeated: int  # reads of a sample after its first
    shared: int  # those of them that are another reader's first
    unread: NDArray[np.bool_]  # for each index

    @property
    def skipped(self) -> int:
        return int(np.count_nonzero(self.unread))

    def figures(self) -> dict[str, Any]:
        return figures(self.samples, self.repeated, self.skipped)


def figures(
    samples: int | None, repeated: int | None = None, skipped: int | None = None
) -> dict[str, Any]:
    """As a report has them. None stands for what is not known."""
    return {"samples": samples, "repeated": repeated, "skipped": skipped}


def tally(orders: Sequence[Order]) -> Tally:
    size = orders[0].size
    read, own, by_reader = np.zeros(size, bool), np.zeros(size, bool), 0
    for order in orders:
        own[:] = False
        own[order.indices] = True
        by_reader += int(np.count_nonzero(own))
        read |= own
    wanted = np.ones(size, bool)
    if all(order.pools for order in orders):
        wanted[:] = False
        for order in orders:
            wanted[order.pools[0]] = True
    distinct, reads = int(np.count_nonzero(read)), sum(len(order.indices) for order in orders)
    return Tally(int(wanted.sum()), reads - distinct, by_reader - distinct, wanted & ~read)


def shared_keys(readers: Sequence[Keys]) -> int:
    """How many of the samples that some readers have given repeat an earlier reader's."""
    shared, known = 0, readers[0]
    for keys in readers[1:]:
        length = min(len(keys), len(readers[0]))
        in_step = np.array_equal(keys[:length], readers[0][:length])
        if in_step and len(np.unique(keys[:length])) > 1:
            shared += length
        elif (found := shared_beyond_chance(known, keys)) is not None:
            shared += int(found.sum())
            known = np.concatenate([known, keys[~found]])
        else:
            known = np.concatenate([known, keys])
    return shared


def is_notable(count: int, total: int) -> bool:
    return count > 0 and count >= NEGLIGIBLE * total


def portion(count: int, total: int, noun: str = "samples") -> str:
    return f"{count:,} of {total:,} {noun} ({count / total:.0%})"
