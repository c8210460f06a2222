"""Worlds of more ranks than run together: which ranks stand for the rest, and what they find."""

import linecache
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from shapespec import ShapeSpecError, dry_run
from shapespec.report.findings import Finding, Report
from shapespec.run.kernel.events import Collective, Group
from shapespec.run.ranks import choosing
from shapespec.run.ranks.outcomes import RankOutcome
from tests.run.ranks.test_ranks import clean, join

FIRST_CHOICE = [*range(9), 1023]


def train(after_step, steps=200_000):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 4, device="cuda")).sum().backward()
        optimizer.step()
        after_step(step)


def reasons(report):
    return {rank: each["why"] for each in report.ranks["chosen"] for rank in each["ranks"]}


@pytest.mark.parametrize("ranks", [20, 1024])
def test_a_late_hang_on_every_eighth_rank(ranks):
    def job():
        rank = join()

        def log(step):
            if step == 100_000 and rank % 8 == 5:
                dist.all_reduce(torch.ones(1, device="cuda"))  # FAULT

        train(log)

    report = dry_run(job, ranks=ranks)
    (finding,) = report.findings
    assert finding.code == "collective-mismatch"
    assert "# FAULT" in linecache.getline(finding.file, finding.line)
    assert report.ranks["run"] == (list(range(20)) if ranks == 20 else FIRST_CHOICE)


def test_a_correct_job_is_followed_to_its_end_on_a_few_ranks():
    def job():
        rank = join()
        train(lambda step: print(step) if step % 50_000 == 0 and rank == 0 else None)

    report = clean(job, ranks=1024)
    assert report.ranks["run"] == FIRST_CHOICE == sorted(reasons(report))
    assert report.coverage["complete"] and report.coverage["steps"][-1][1] == 200_000
    assert "10 of 1,024" in str(report)


def is_rank(number):
    return dist.get_rank() == number


def by_its_number(rank):
    return rank == 517


def by_a_stored_remainder(rank):
    shard = rank % 100
    return shard == 37


def by_node_and_gpu(rank):
    return os.environ["LOCAL_RANK"] and int(os.environ["LOCAL_RANK"]) == 7 and rank // 8 == 40


def by_a_shared_helper(rank):
    is_first = is_rank(0)
    return is_rank(300) and not is_first


def by_a_list(rank):
    return rank in (200, 900)


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (by_its_number, 517),
        (by_a_stored_remainder, 37),
        (by_node_and_gpu, 327),
        (by_a_shared_helper, 300),
        (by_a_list, 200),
    ],
)
def test_a_rank_that_a_test_singles_out_is_run(test, expected):
    def job():
        if test(join()):
            torch.zeros(3).view(2)

    report = dry_run(job, ranks=1024)
    assert [finding.ranks for finding in report.findings] == [(expected,)]
    assert "test_large_worlds.py" in reasons(report)[expected]


def test_a_rank_that_only_late_code_singles_out():
    def job():
        rank = join()
        train(lambda step: dist.barrier() if step == 100_000 and rank == 600 else None)

    report = dry_run(job, ranks=1024)
    assert [finding.code for finding in report.findings] == ["collective-mismatch"]
    assert 600 in report.ranks["run"]


def test_a_rank_that_could_not_be_added_is_named():
    report = clean(lambda: by_its_number(join()), ranks=1024, protect_files=False)
    assert not report.coverage["complete"] and "rank 517" in report.coverage["reason"]


def test_each_stage_of_a_pipeline_runs_and_hears_its_own_senders():
    def job():
        rank = join()
        mesh = dist.init_device_mesh("cuda", (4, 16, 2), mesh_dim_names=("pp", "dp", "tp"))
        stage, message = rank // 32, [rank]
        dist.broadcast_object_list(message, group=mesh.get_group("tp"), group_src=0)
        assert message == [rank - rank % 2]
        if stage:
            dist.recv_object_list(message, rank - 32, mesh.get_group("pp"))
            assert message == [rank - 32]
        if stage < 3:
            dist.send_object_list([rank], rank + 32, mesh.get_group("pp"))
        dist.all_reduce(torch.ones(1, device="cuda"), group=mesh.get_group("dp"))

    run = clean(job, ranks=128).ranks["run"]
    assert {0, 32, 64, 96, 31, 63, 95, 127, 126} <= set(run) and len(run) <= 20


def test_a_check_of_what_absent_ranks_would_send_is_no_error():
    class OverlappingShards(Exception): ...

    def job():
        rank = join()
        dist.all_gather_object(shards := [None] * 128, rank)
        if len(set(shards)) < 128:
            raise OverlappingShards

    assert [finding.code for finding in dry_run(job, ranks=128).findings] == ["unknown-value"]


def test_there_is_a_second_member_of_each_kind_of_group():
    across = Collective("all_reduce", Group(tuple(range(0, 1024, 64))), (), "", None, 0)
    outcomes = [RankOutcome(0, Report(), [across])]
    choice = choosing.next_choice(choosing.first_choice([8] * 128), [8] * 128, outcomes)
    assert choice.numbers == sorted([*FIRST_CHOICE, 64])


def test_a_rank_that_has_failed_stays_when_pipelines_take_the_room():
    send = Collective("send", Group(tuple(range(0, 1024, 64))), (), "", None, 0, peer=64)
    failed = RankOutcome(5, Report([Finding("error", "exception", "no such file")]))
    outcomes = [RankOutcome(0, Report(), [send]), failed]
    choice = choosing.next_choice(choosing.first_choice([8] * 128), [8] * 128, outcomes)
    assert choice.numbers == sorted(first + 64 * n for first in (0, 5, 63) for n in range(16))


def test_all_ranks_run_the_first_steps_and_some_the_late_code():
    def job():
        join()
        train(lambda step: None)

    report = clean(job, ranks=65, all_ranks=True, steps=4)
    assert report.ranks["run"] == list(range(65)) and "chosen" not in report.ranks
    assert report.coverage["complete"] and report.coverage["steps"][-1][1] == 200_000
    with pytest.raises(ShapeSpecError, match="--all-ranks"):
        dry_run(job, ranks=65, all_ranks=True, only_ranks=[0])


class Rows(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 8000

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(10 if index == 4321 else index % 10)


@pytest.mark.parametrize("tokens", [10, 11])
def test_ranks_divide_the_scan_and_one_finds_the_odd_sample(tokens):
    def job():
        join()
        rows, table = Rows(), nn.Embedding(tokens, 2).cuda()
        for ids in DataLoader(rows, 4, sampler=DistributedSampler(rows)):
            table(ids.cuda())
        assert rows.reads < 1.2 * len(rows) / 4

    findings = dry_run(job, ranks=4).findings
    assert [len(finding.ranks) for finding in findings] == [1] * (tokens == 10)


class Numbered(Rows):
    def __init__(self, start, odd):
        self.reads, self.start, self.odd = 0, start, odd

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(10 if index == self.odd else index % 10), float(self.start + index)


def test_ranks_with_the_same_dataset_scan_it_once_and_all_get_the_odd_sample():
    def job():
        rank = join()
        rows, ids = Numbered(0, 4321), set()
        for before in range(4):  # in turn, so that no two begin at the same instant
            if rank == before:
                ids = {int(each) for batch, _ in DataLoader(rows, 4) for each in batch}
            dist.barrier()
        assert 10 in ids and (rows.reads > len(rows)) == (rank == 0)

    assert dry_run(job, ranks=4).findings == []


class Framed(Numbered):
    """All such shards have the same first and the same last sample."""

    def __getitem__(self, index):
        ids, number = super().__getitem__(index)
        return ids, number if 0 < index < len(self) - 1 else float(index)


@pytest.mark.parametrize("shard", [Numbered, Framed])
def test_shards_of_one_length_are_each_scanned(shard):
    def job():
        rank = join()
        table = nn.Embedding(10, 2).cuda()
        for ids, _ in DataLoader(shard(8000 * rank, 4321 if rank == 3 else None), 4):
            table(ids.cuda())

    (finding,) = dry_run(job, ranks=4).findings
    assert (finding.code, list(finding.ranks)) == ("index-range", [3])
