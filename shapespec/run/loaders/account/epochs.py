"""What is known about the samples of one pass over a loader."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shapespec.run.kernel.session import Diagnosis
from shapespec.run.loaders.account.keys import Keys, keys_of_batch
from shapespec.run.loaders.account.orders import Order
from shapespec.run.loaders.account.tally import figures, is_notable, portion, shared_keys, tally
from shapespec.run.loaders.readers import Item

_MAX_STREAMED = 200_000


@dataclass(eq=False)
class EpochSamples:
    """An indexed dataset has an order. A stream has the keys of the samples that were read."""

    order: Order | None = None
    keeps_keys: bool = False  # even if there are no workers to compare
    by_worker: dict[int, bytearray] = field(default_factory=lambda: defaultdict(bytearray))  # keys
    streamed: int = 0
    is_whole: bool = False  # all of a stream has been read
    _batches: int = 0

    def observe(self, item: Item, batch: object) -> None:
        has_workers = self.order is None and item.source is not None and item.source.workers > 1
        keys, rows = None, item.rows
        if self.keeps_keys or has_workers:
            keys = keys_of_batch(batch) if self.streamed < _MAX_STREAMED else None
            rows = None if keys is None else len(keys)
        if rows and not item.inferred:
            self.streamed, self._batches = self.streamed + rows, self._batches + 1
            if keys is not None:
                self.by_worker[item.source.worker if item.source else 0] += keys.tobytes()

    def end(self, batches: int) -> None:
        self.is_whole = 0 < self._batches == batches

    def of_workers(self) -> list[Keys]:
        return [np.frombuffer(bytes(keys), np.uint64) for _, keys in sorted(self.by_worker.items())]

    def keys(self) -> Keys | None:
        return np.concatenate(self.of_workers()) if self.by_worker else None

    def figures(self) -> dict[str, Any]:
        """If no other rank reads the dataset."""
        if self.order is not None and self.order.is_complete:
            return tally([self.order]).figures()
        if not self.is_whole:
            return figures(self.order.size if self.order else None)
        repeated = shared_keys(self.of_workers()) if self.by_worker else 0
        return figures(self.streamed - repeated, repeated)

    def overlap_of_workers(self, name: str) -> Diagnosis | None:
        workers = self.of_workers() if self.order is None else []
        if len(workers) < 2 or not is_notable(shared := shared_keys(workers), self.streamed):
            return None
        return Diagnosis(
            "same-samples",
            f"the workers of {name} yield the same samples: of those that were read, "
            f"{portion(shared, self.streamed)} repeat another worker's",
            help="split the stream by torch.utils.data.get_worker_info(), before any shuffle that "
            "differs between workers",
        )


def figure_line(name: str, data: dict[str, Any]) -> str:
    if data["samples"] is None:
        return f"{name}: the samples of an epoch were not counted"
    counts = [f"{data[key]:,} {key}" for key in ("repeated", "skipped") if data[key] is not None]
    each = f"; in an epoch {' and '.join(counts)}" if counts else ""
    return f"{name}: {data['samples']:,} sample{'s' * (data['samples'] != 1)}{each}"
