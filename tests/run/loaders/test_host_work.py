"""Samples that need nothing of the engine are built without it, and no verdict changes."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.data import DataLoader

from shapespec import dry_run
from tests.run.loaders.data import Learner, Rows, marked_line

COUNT, RARE = 400, 333


def trained_on(make, steps=COUNT // 4):
    seen = []

    def job():
        learner = Learner()
        for batch in DataLoader(Rows(COUNT, make), 4, collate_fn=list):
            seen.extend(batch)
            learner.step()

    return dry_run(job, steps=steps), seen


def test_plain_samples_are_built_as_in_a_real_run():
    def make(i):
        return torch.arange(3.0).add(i), _get_current_dispatch_mode() is None

    report, seen = trained_on(make)
    assert report.findings == [], str(report)
    assert [x.tolist() for x, _ in seen] == [make(i)[0].tolist() for i in range(COUNT)]
    assert seen[-1][1]


@pytest.mark.parametrize(
    "on_gpu",
    [
        lambda: torch.ones(3).cuda(),
        lambda: torch.ones(3).to("cuda:0"),
        lambda: torch.ones(3, device="cuda"),
        lambda: torch.nn.Linear(3, 3).cuda()(torch.ones(3).cuda()),
    ],
)
def test_a_rare_sample_may_use_the_gpu(on_gpu):
    report, seen = trained_on(lambda i: on_gpu() if i == RARE else torch.ones(3))
    assert report.findings == [], str(report)
    assert [i for i, x in enumerate(seen) if x.is_cuda] == [RARE]


def test_a_rare_sample_may_use_a_model_on_the_gpu():
    seen = []

    def job():
        learner, encoder = Learner(), torch.nn.Embedding(5, 3).cuda()
        ids = torch.tensor([1]).cuda()
        rows = Rows(COUNT, lambda i: encoder(ids)[0].detach() if i == RARE else torch.ones(3))
        for batch in DataLoader(rows, 4, collate_fn=list):
            seen.extend((x.device.type, x.shape) for x in batch)
            learner.step()

    assert dry_run(job, steps=COUNT // 4).findings == []
    assert seen[RARE - 1 : RARE + 1] == [("cpu", (3,)), ("cuda", (3,))]


def test_a_rare_error_keeps_its_line():
    def make(i):
        return torch.ones(3) + torch.ones(2 if i == RARE else 3)  # here

    report, _ = trained_on(make)
    (finding,) = report.findings
    assert (finding.severity, finding.line) == ("error", marked_line(make))


def test_an_error_that_a_second_read_would_not_give_is_kept():
    failures = [OSError("the file is gone")]

    def make(i):
        if i == RARE and failures:
            raise failures.pop()
        return torch.ones(3)

    def job():
        learner = Learner()
        for _ in DataLoader(Rows(COUNT, make), 4):
            learner.step()

    (finding,) = dry_run(job, steps=COUNT // 4).findings
    assert "the file is gone" in finding.message


def test_a_cast_that_merges_only_late_ids_is_found():
    def make(i):
        return (torch.arange(32) + i).bfloat16()  # here

    def job():
        model = torch.nn.Linear(32, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in DataLoader(Rows(COUNT, make), 4):
            model(batch.float()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    findings = dry_run(job, steps=COUNT // 4).findings
    assert [x.line for x in findings if x.code == "merged-values"] == [marked_line(make)]
