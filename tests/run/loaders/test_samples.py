"""The one odd sample reaches the step, and samples that are slow to build are reused."""

import os
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from shapespec import dry_run
from shapespec.run.loaders.torch import samples
from tests.run.loaders.data import Learner, Rows

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")

COUNT = 3000
ODD = {
    "empty": (lambda i: np.ones((1 + i % 3, 4)), np.ones((0, 4))),
    "longest": (lambda i: "ab" * (1 + i % 3), "ab" * 50),
    "extreme id": (lambda i: [1, 2, i % 5], [1, 2, 99]),
    "all true": (lambda i: torch.tensor([False, i % 2 == 0]), torch.tensor([True, True])),
    "all false": (lambda i: np.array([True, i % 2 == 0]), np.array([False, False])),
    "no label": (lambda i: [-100, i % 5], [-100, -100]),
    "missing": (lambda i: 1.0, None),
}


def samples_in_steps(loader, **options):
    seen = []

    def job():
        learner = Learner()
        for batch in loader:
            seen.extend(batch)
            learner.step()

    report = dry_run(job, **options)
    assert report.findings == [], str(report)
    return seen, report


@pytest.mark.parametrize("kind", ODD)
def test_the_odd_sample_is_trained_on(kind):
    usual, odd = ODD[kind]
    place = 311 + 397 * list(ODD).index(kind)
    rows = [{"x": odd if i == place else usual(i)} for i in range(COUNT)]
    seen, report = samples_in_steps(DataLoader(rows, 4, shuffle=place % 2, collate_fn=list))
    assert any(row is rows[place] for row in seen) and len(seen) < 200
    assert "scanned 3,000 of 3,000 samples (100%) and found 1 odd one" in report.to_text(
        verbose=True
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda data: DataLoader(data, 8, shuffle=True, collate_fn=list),
        lambda data: DataLoader(Subset(data, range(70_000, 90_000)), 8, collate_fn=list),
        lambda data: DataLoader(
            data, 8, sampler=SubsetRandomSampler(range(7, 90_000, 10)), collate_fn=list
        ),
        lambda data: DataLoader(
            data, batch_sampler=np.arange(120_000).reshape(-1, 8).tolist(), collate_fn=list
        ),
    ],
)
def test_under_any_sampler(build):
    masks = torch.tensor([True, False]).repeat(120_000, 1)
    masks[77_777] = False
    seen, _ = samples_in_steps(build(TensorDataset(masks)))
    assert any(not mask.any() for (mask,) in seen)


def test_a_sample_that_the_job_never_reads_is_left_out():
    rows = [[i] if i != 2900 else [] for i in range(COUNT)]
    seen, _ = samples_in_steps(DataLoader(rows, 4, sampler=range(2000), collate_fn=list))
    assert [] not in seen


def test_a_sample_that_cannot_be_read_fails_the_run():
    loader = DataLoader(Rows(COUNT, lambda i: 1 // (i != 1234)), 4)
    (finding,) = dry_run(lambda: list(loader)).findings
    assert "ZeroDivisionError" in finding.message


def test_a_dataset_for_workers_is_never_read_in_the_main_process():
    main = os.getpid()
    data = Rows(COUNT, lambda i: [1 // (os.getpid() != main)] * (i != 1234))
    seen, _ = samples_in_steps(DataLoader(data, 4, num_workers=1, collate_fn=list))
    assert [] in seen and data.reads == []


def test_arrow():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"ids": [[1, 2] * (i != 1234) for i in range(COUNT)]})
    seen, _ = samples_in_steps(DataLoader(data, 4, shuffle=True, collate_fn=list))
    assert {"ids": []} in seen


def slow(i):
    time.sleep(0.004)
    return {"x": torch.zeros(2), "y": i}


@pytest.mark.parametrize("workers", [0, 1])
def test_slow_samples_are_reused_and_batches_keep_their_size(workers, monkeypatch):
    monkeypatch.setattr(samples, "BUILD_SECONDS", 0.3)
    monkeypatch.setattr(samples, "_SLOW_SECONDS", 0.02)
    sizes, distinct = [], set()

    def collate(rows):
        return torch.tensor([row.pop("y") for row in rows])

    def job():
        for batch in DataLoader(
            Rows(64 * 40 + 5, slow), 64, num_workers=workers, collate_fn=collate
        ):
            sizes.append(len(batch))
            distinct.update(batch.tolist())

    report = dry_run(job)
    assert report.findings == [] and set(sizes[:-1]) == {64} and sizes[-1] == 5
    assert len(distinct) < sum(sizes) / 2 and "were copies of others" in report.to_text(
        verbose=True
    )
