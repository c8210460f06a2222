"""The dry run beside FakeTensorMode and a real CPU run. All train on the CPU device, since
FakeTensorMode can't run backward on fake CUDA tensors without a driver."""

import itertools
import tracemalloc
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from shapespec import dry_run
from tests.benchmarks.harness import Comparison, growth, timed

VOCAB, WIDTH, BATCH = 8192, 256, 8


def train(layers=6, steps=10, lengths=None):
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
        for _ in range(layers)
    ]
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.Linear(WIDTH, VOCAB))
    optimizer = torch.optim.AdamW(model.parameters())
    for length in itertools.islice(lengths or itertools.repeat(128), steps):
        tokens = torch.randint(VOCAB, (BATCH, length + 1))
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def ours(**options):
    report = dry_run(lambda: train(**options), steps=1000)
    assert report.status == "ok", report


def without_analyses():
    """Nothing listens, so the engine emits nothing either."""
    with mock.patch("shapespec.analyses.install"):
        ours()


def fake(**options):
    with FakeTensorMode():
        train(**options)


def peak_kib(**options):
    """Python's allocations while the job runs, so without the fixed cost of patching."""
    peaks = []

    def job():
        tracemalloc.start()
        train(**options)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
        tracemalloc.stop()

    dry_run(job, steps=1000)
    return peaks[0]


def long_job(steps):
    def job():
        model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(steps):
            tokens = torch.randint(VOCAB, (BATCH, 129))
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 1000 == 0:
                loss.item()

    assert dry_run(job).coverage["total_steps"] == steps


def long_job_kib(steps):
    tracemalloc.start()
    long_job(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def comparisons():
    for work, run, unit in (
        ("Dry run of a job of 1,000,000 steps", long_job, None),
        ("The same, peak memory", long_job_kib, "KiB"),
    ):
        long, short = partial(run, 1_000_000), partial(run, 100_000)
        yield Comparison(
            work, "the same job with 100,000", long, short, 1 / 1.5, rounds=3, unit=unit
        )
    sides = (timed(partial(side, layers=12, steps=200)) for side in (ours, fake))
    yield Comparison("200 steps of a 12-layer transformer", "FakeTensorMode", *sides, 30, 1, "s")
    work = "Dry run of 10 transformer training steps"
    yield Comparison(work, "FakeTensorMode", ours, fake, rounds=3)
    yield Comparison(work, "the same without analyses", ours, without_analyses, 1 / 1.15, rounds=25)
    mine, theirs = itertools.count(100), itertools.count(100)
    yield Comparison(
        "The same with a new length at every step",
        "FakeTensorMode",
        lambda: ours(lengths=mine),
        lambda: fake(lengths=theirs),
        rounds=3,
    )
    yield Comparison(work, "a real CPU run", ours, train, rounds=1)
    for name, large, small in (("layers", 20, 2), ("steps", 30, 3)):
        sizes = [{"layers": 2, "steps": 3, name: n} for n in (large, small)]
        yield growth(
            f"Dry run, ten times the {name}", *(partial(ours, **s) for s in sizes), rounds=2
        )
        peaks = (partial(peak_kib, **size) for size in sizes)
        yield growth("The same, peak memory", *peaks, rounds=1, unit="KiB")
