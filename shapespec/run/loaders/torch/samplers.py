"""What a `DataLoader`'s sampler is meant to give."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils import data

from shapespec.core.objects import own_attributes
from shapespec.core.walking import breadth_first
from shapespec.run.loaders.account.orders import MAX_INDICES, Order, as_indices
from shapespec.run.loaders.readers import length_of

_SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_MAX_NESTED = 8


def samplers_of(loader: data.DataLoader[Any]) -> list[Any]:
    """Its own, and those inside that."""

    def inside(sampler: object) -> Iterator[Any]:
        for name, value in own_attributes(sampler).items():
            if _is_sampler(name, value):
                yield value
            else:  # a wrapper may pass one off as a dataset
                yield from (x for x in own_attributes(value).values() if _is_sampler("", x))

    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return list(islice(breadth_first([outer], inside), _MAX_NESTED))


def _is_sampler(name: str, value: object) -> bool:
    is_named = name in ("sampler", "batch_sampler") and value is not None
    return is_named or isinstance(value, data.Sampler)


def shuffles(samplers: list[Any]) -> bool:
    return any(isinstance(s, _SHUFFLING) or getattr(s, "shuffle", None) is True for s in samplers)


def replicas(samplers: list[Any]) -> int:
    """Between how many ranks the samples are divided."""
    shared = (s.num_replicas for s in samplers if isinstance(s, data.DistributedSampler))
    return max(shared, default=1)


def empty_order(loader: data.DataLoader[Any], samplers: list[Any]) -> Order | None:
    size = length_of(loader.dataset)
    if isinstance(loader.dataset, data.IterableDataset) or not size:
        return None
    sizes = (getattr(sampler, "batch_size", None) for sampler in samplers)
    order = Order(size, next((n for n in sizes if type(n) is int), 1), shuffles(samplers))
    if size > MAX_INDICES:
        order.drop()
        return order
    for sampler in samplers:
        if isinstance(sampler, data.WeightedRandomSampler):
            order.reach = len(sampler.weights)
        elif isinstance(sampler, data.RandomSampler):
            among = len(sampler.data_source)
            order.reach = among if sampler.replacement or len(sampler) != among else order.reach
        elif not isinstance(sampler, data.SequentialSampler | data.BatchSampler):
            held = (sampler, *own_attributes(sampler).values())
            lists = (as_indices(each) for each in held if 0 < (_length(each) or 0) < size)
            order.pools += [x for x in lists if x is not None and 0 <= x.min() <= x.max() < size]
    return order


def _length(value: object) -> int | None:
    """Not of a sampler or a dataset, whose `len` may do any work."""
    is_plain = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    return length_of(value) if is_plain else None
