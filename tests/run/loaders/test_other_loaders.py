"""Loaders other than a plain `DataLoader` are scanned, or named as not scanned."""

import pytest
import torch
from torch.utils.data import DataLoader

from shapespec import dry_run


class OwnIterator(DataLoader):
    def __iter__(self):
        return self._get_iterator()


def stateful(rows):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(rows, batch_size=4)


def nodes(rows):
    module = pytest.importorskip("torchdata.nodes")
    return module.Loader(module.IterableWrapper(rows.split(4)))


def arrow(rows):
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"ids": rows.tolist()})
    return dataset.with_format("torch").iter(4)


def train(make_loader, *, last_id):
    rows = torch.ones(1002, 3, dtype=torch.long)
    rows[600, 1] = last_id
    model = torch.nn.Embedding(10, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in make_loader(rows):
        ids = batch["ids"] if isinstance(batch, dict) else batch
        optimizer.zero_grad()
        model(ids.cuda()).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("make", [lambda rows: OwnIterator(rows, 4), stateful, nodes, arrow])
def test_an_id_in_a_late_batch_is_found(make):
    make(torch.ones(4, 3))  # it skips the test if its library is missing
    report = dry_run(lambda: train(make, last_id=10), late=False)
    assert [found.code for found in report.findings] == ["index-range"]
    report = dry_run(lambda: train(make, last_id=9))
    assert not report.findings and report.details["coverage"]["total_steps"] == 251
    assert len(report.details["loaders"]) == 1 and "scanned" not in "".join(report.assumptions)


def test_a_stateful_loader_resumes_at_its_place():
    module = pytest.importorskip("torchdata.stateful_dataloader")
    before = module.StatefulDataLoader(range(12), batch_size=2)
    next(batches := iter(before)), next(batches)
    state, seen = before.state_dict(), []

    def job():
        loader = module.StatefulDataLoader(range(12), batch_size=2)
        loader.load_state_dict(state)
        seen.extend(int(batch[0]) for batch in loader)

    assert dry_run(job, late=False).status == "ok" and seen == [4, 6, 8, 10]


def test_a_stream_that_is_not_scanned_is_named():
    report = dry_run(lambda: train(lambda rows: (row for row in rows), last_id=9))
    assert any(
        "`make_loader(rows)` is no loader that can be scanned" in a for a in report.assumptions
    )


def test_workers_that_outlive_the_job_are_ended_quietly():
    kept = []

    def job():
        kept.append(DataLoader(range(8), num_workers=1)._get_iterator())
        next(kept[0])

    assert dry_run(job).findings == []
    assert not any(worker.is_alive() for worker in kept[0]._workers)
    kept[0]._shutdown_workers()
