"""On several ranks, a jump leaves each epoch with the length that it has in a real run."""

import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from shapespec import dry_run
from tests.run.loaders.data import Rows
from tests.run.ranks.test_ranks import join

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")


def drawn(seed):
    pick = random.Random(seed).choice
    batches = pick([2, 3, 5, 7, 10, 13, 16, 17, 19, 22, 31, 64, 301])
    return batches, pick([40, 100]), pick([None, 7, 25, 61, 500]), pick([None, 60]), pick([0, 0, 1])


@pytest.mark.parametrize(
    ("batches", "epochs", "interval", "seconds", "workers"),
    [(10, 100, None, 60, 0), *map(drawn, range(int(os.environ.get("EPOCH_CASES", "4"))))],
)
def test_epochs_keep_their_length(batches, epochs, interval, seconds, workers):
    def job():
        rank, rows = join(), Rows(2 * (4 * batches - 1), lambda i: torch.full((4,), float(i)))
        sampler = DistributedSampler(rows)
        loader = DataLoader(rows, 4, sampler=sampler, num_workers=workers)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steps, logged = 0, time.time()
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for number, x in enumerate(loader):
                assert number < batches
                optimizer.zero_grad()
                model(x.cuda()).square().mean().backward()
                optimizer.step()
                steps += 1
                if interval and steps % interval == 0:
                    dist.barrier()
                if seconds and rank == 0 and time.time() - logged > seconds:
                    logged = time.time()
            assert len(x) == 3

    report = dry_run(job, ranks=2)
    assert report.findings == [] and report.coverage["complete"], str(report)
    assert report.coverage["steps"][-1][1] == batches * epochs
