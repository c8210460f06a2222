"""Reaching the end of an epoch, beside running it and beside building its sampler."""

import time
import tracemalloc

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shapespec import dry_run, trace_loader
from tests.benchmarks.harness import Comparison, growth


def loader(samples):
    return DataLoader(TensorDataset(torch.zeros(1, 4).expand(samples, 4)), 8, shuffle=True)


def catch_last_batch(samples):
    def job():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for (x,) in loader(samples):
            model(x.cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert "more than 1 value" in dry_run(job).findings[0].message


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def tenfold_cost(work):
    work(1_001)
    return max(seconds(work, 10_000_001) - seconds(work, 1_000_001), 1e-3)


def full_trace(batches):
    ragged = ({"ids": np.ones((8, 1 + n % 500), "int32")} for n in range(batches))
    trace_loader(ragged, full=True, progress=False)


def peak_kib(batches):
    tracemalloc.start()
    full_trace(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def comparisons():
    yield Comparison(
        "`trace_loader`, 100,001 shuffled samples",
        "one epoch of the loader",
        lambda: trace_loader(loader(100_001)),
        lambda: sum(1 for _ in loader(100_001)),
        rounds=3,
    )
    yield Comparison(
        "Dry run to the last batch: added cost of 10,000,001 samples over 1,000,001",
        "added cost of building the sampler's order",
        lambda: tenfold_cost(catch_last_batch),
        lambda: tenfold_cost(lambda samples: list(loader(samples).sampler)),
        target=1.0,
        rounds=3,
        unit="s",
    )
    yield growth(
        "Full trace, 10,000 batches", lambda: full_trace(10_000), lambda: full_trace(1000), rounds=3
    )
    yield Comparison(
        "Memory of a full trace, 10,000 batches",
        "1,000 batches",
        lambda: peak_kib(10_000),
        lambda: peak_kib(1000),
        target=0.8,
        rounds=1,
        unit="KiB",
    )
