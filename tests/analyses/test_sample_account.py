"""What is read twice and what never, beside the samples that a real epoch gives."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from shapespec import dry_run, trace_loader
from tests.analyses.scripts import (
    DDP,
    PARTS,
    RANKS,
    assert_found,
    assert_quiet,
    cases,
    marked_finding,
    training,
)

NUMBERED = """
from torch.utils.data import *
big = TensorDataset(torch.randn(200, 6), torch.arange(200) % 3)
class Buckets:
    def __init__(self, longest, shuffles=True):
        self.longest, self.shuffles = longest, shuffles
    def __len__(self):
        return self.longest // 20
    def __iter__(self):
        order = random.sample(range(200), 200) if self.shuffles else range(200)
        return iter(np.reshape([i for i in order if i < self.longest], (-1, 20)).tolist())
loader = DataLoader(big, {})
"""
KEEP = "loss = F.cross_entropy(model(x), y)\nseen.append(x)"
DISTINCT = "len(torch.cat(seen).unique(dim=0))"


def loader(arguments):
    return {"before": NUMBERED.format(arguments), "forward": KEEP}


@cases(
    tail=("32, drop_last=True", 8),
    class_weights=("20, sampler=WeightedRandomSampler(torch.ones(3), 200)", 197),
    sampler_of_another_dataset=("20, sampler=RandomSampler(data)", 136),
    one_rank_of_two=("20, sampler=DistributedSampler(big, 2, 0, shuffle=False)", 100),
    buckets=("batch_sampler=Buckets(160)", 40),
)
def test_samples_that_are_never_read(parts, tmp_path):
    arguments, count = parts
    harm = f"{DISTINCT} == {200 - count}"
    finding = assert_found(tmp_path, "unread-samples", harm, "# loop", **loader(arguments))
    assert f"{count} of 200 samples" in finding.message


@cases(
    another_tail_each_epoch="32, shuffle=True, drop_last=True",
    negligible="199, drop_last=True",
    with_replacement="20, sampler=RandomSampler(big, replacement=True)",
    weighted="20, sampler=WeightedRandomSampler(torch.rand(200), 100)",
    short_epochs="20, sampler=RandomSampler(big, num_samples=40)",
    chosen="20, sampler=SubsetRandomSampler(range(100))",
    chosen_by_a_tensor="20, sampler=SubsetRandomSampler(torch.randperm(200)[:100])",
    listed="20, sampler=[*range(0, 200, 2)]",
    all_buckets="batch_sampler=Buckets(200)",
)
def test_samplers_that_stay_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **loader(parts))


SCORE = (
    "with torch.no_grad():\n    for a, b in {}:  # here\n        seen.append(model(a.to(device)))"
)


def test_an_evaluation_that_leaves_samples_out(tmp_path):
    score = SCORE.format("DataLoader(held_out.dataset, 20, drop_last=True)")
    finding = assert_found(
        tmp_path, "unscored-samples", "len(torch.cat(seen)) == 3 * 40", after_epoch=score
    )
    assert "8 of 48 samples" in finding.message


@cases(
    whole="held_out",
    some_batches="(x for _, x in zip(range(3), DataLoader(held_out.dataset, 5, drop_last=True)))",
    training_loader="loader",
    training_data="DataLoader(data, 20, drop_last=True)",
)
def test_evaluations_that_stay_quiet(parts, tmp_path):
    assert_quiet(tmp_path, after_epoch=SCORE.format(parts))


def test_the_report_has_the_figures(tmp_path):
    parts = loader("32, shuffle=True, drop_last=True") | {"after_epoch": SCORE.format("held_out")}
    report = dry_run(training(tmp_path, **parts))
    assert report.to_dict()["data"] == [
        {"name": "loader", "use": "trained", "samples": 200, "repeated": 0, "skipped": 8},
        {"name": "held_out", "use": "scored", "samples": 48, "repeated": 0, "skipped": 0},
    ]
    assert "loader, trained: 200 samples; in an epoch 0 repeated and 8 skipped" in report.to_text(
        verbose=True
    )


class Twice(data.Sampler):
    def __len__(self):
        return 1500

    def __iter__(self):
        return iter([*range(750)] * 2)


class Shuffled(data.IterableDataset):
    def __init__(self, seed_of):
        self.seed_of = seed_of

    def __iter__(self):
        worker, order = data.get_worker_info(), list(range(1000))
        random.Random(self.seed_of(worker)).shuffle(order)
        return iter(order[worker.id :: 2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True, "shuffle": True},
        {"sampler": Twice()},
        {"sampler": data.DistributedSampler(range(1000), 3, 1)},
        {"batch_size": None, "sampler": data.BatchSampler(range(1000), 300, True)},
    ],
)
def test_a_trace_counts_as_a_real_epoch(options):
    def build():
        return DataLoader(np.arange(1000), **{"batch_size": 7} | options)

    counts = Counter(torch.cat(list(build())).tolist())
    expected = {"repeated": counts.total() - len(counts), "skipped": 1000 - len(counts)}
    trace = trace_loader(build())
    assert trace.data == trace.to_dict()["data"] == {"samples": 1000} | expected


@pytest.mark.parametrize("seed_of", [lambda worker: worker.id, lambda _: 0])
def test_workers_that_shuffle_before_they_split(seed_of):
    stream = DataLoader(Shuffled(seed_of), 50, num_workers=2)
    distinct, trace = len(torch.cat(list(stream)).unique()), trace_loader(stream)
    assert (trace.data["samples"], trace.data["repeated"]) == (distinct, 1000 - distinct)
    assert [finding.code for finding in trace.findings] == ["same-samples"] * (distinct < 1000)


ON_RANKS = """
from torch.utils.data import *
big = TensorDataset(torch.randn(401, 6), torch.arange(401) % 3)
def own():
    return torch.Generator().manual_seed(rank)
class Repeating(Sampler):
    def __len__(self):
        return 200
    def __iter__(self):
        return iter(torch.arange(401).repeat_interleave(3)[rank::2][:200].tolist())
{wrap}
loader = {loader}
"""
FULLY_SHARDED = "torch.distributed.fsdp.fully_shard(model)\n" + PARTS["optimizer"]


def on_ranks(folder, loader, wrap=DDP, **parts):
    before = "import torch.distributed.fsdp" + ON_RANKS.format(loader=loader, wrap=wrap)
    return dry_run(training(folder, **RANKS | {"before": before} | parts), ranks=2)


@cases(
    no_sampler=("DataLoader(big, 8, True, generator=own())", DDP),
    own_seeds=("DataLoader(big, 8, sampler=DistributedSampler(big, seed=rank))", DDP),
    own_splits=("DataLoader(random_split(big, [200, 201], own())[0], 8)", DDP),
    same_weights=("DataLoader(big, 8, sampler=WeightedRandomSampler(torch.ones(401), 200))", DDP),
    sharded_weights=("DataLoader(big, 8)", FULLY_SHARDED),
)
def test_ranks_that_overlap(parts, tmp_path):
    report = on_ranks(tmp_path, *parts, epochs="1")
    marked_finding(report, "same-samples", "# loop")
    assert report.data[0]["repeated"] > 50


def test_the_stages_of_a_pipeline_share_their_batches_and_repeat_none():
    def job():
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(torch.distributed.get_rank())
        stage = torch.nn.Linear(1, 1).cuda()
        optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
        for (x,) in DataLoader(data.TensorDataset(torch.arange(80.0)[:, None]), 8):
            output = stage(x.cuda())
            torch.autograd.Variable._execution_engine.run_backward(
                (output,), (torch.ones_like(output),), False, False, (), True, True
            )
            optimizer.step()
            optimizer.zero_grad()

    (account,) = dry_run(job, ranks=2).data
    assert (account["use"], account["samples"], account["repeated"]) == ("trained", 80, 0)


def test_ranks_that_leave_a_share_to_a_rank_that_is_not_there(tmp_path):
    report = on_ranks(
        tmp_path, "DataLoader(big, 8, sampler=DistributedSampler(big, 4, rank, False))"
    )
    assert "200 of 401" in marked_finding(report, "unread-samples", "# loop").message


def test_an_evaluation_of_one_rank_s_share(tmp_path):
    score = SCORE.format(
        "DataLoader(held_out.dataset, 8, sampler=DistributedSampler(range(48), shuffle=False))"
    )
    score = score.replace("torch.no_grad():\n", "torch.no_grad():\n  if not rank:\n").replace(
        "model(", "model.module("
    )
    report = on_ranks(tmp_path, "loader", after_epoch=score)
    assert "24 of 48" in marked_finding(report, "unscored-samples").message


@cases(
    padded=("DataLoader(big, 8, sampler=DistributedSampler(big))", 1),
    own_data=("DataLoader(TensorDataset(torch.randn(80, 6, generator=own()), big[:80][1]), 8)", 0),
    own_rows=("DataLoader(Subset(big, range(rank, 400, 2)), 8)", 0),
    own_draws=("DataLoader(big, 8, sampler=RandomSampler(big, True, generator=own()))", None),
    repeated_augmentation=("DataLoader(big, 8, sampler=Repeating())", 266),
)
def test_ranks_that_stay_quiet(parts, tmp_path):
    report = on_ranks(tmp_path, parts[0], epochs="1")
    assert report.findings == [] and parts[1] in (None, report.data[0]["repeated"])


class Kept(data.Dataset):
    def __init__(self, read):
        self.read, self.calls, self.cache = read, 0, {}
        self.rows = np.arange(100_000.0).reshape(200, -1)
        self.tokens = [[1, 2, 3] for _ in range(200)]
        self.records = [{"box": torch.ones(4)} for _ in range(200)]
        self.mean = np.array([120.0])

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.calls += 1
        return self.read(self, index)


CHANGING = {
    "rows": lambda kept, i: np.divide(kept.rows[i], 2, out=kept.rows[i]).copy(),
    "tokens": lambda kept, i: (
        kept.tokens[i].append(0) or np.sum(kept.tokens[i]) + len(kept.tokens[i])
    ),
    "records": lambda kept, i: kept.records[i]["box"].mul_(2) + torch.rand(4),
    "mean": lambda kept, i: np.divide(kept.mean, 255, out=kept.mean) + i,
}
STEADY = {
    "copy": lambda kept, i: kept.rows[i] / 2,
    "seeded": lambda kept, i: kept.rows[i] + np.random.rand() + random.random(),
    "unseeded": lambda kept, i: (
        kept.cache.setdefault(i, kept.rows[i]) + np.random.default_rng().random()
    ),
    "cursor": lambda kept, i: kept.rows[kept.calls % 200],
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", CHANGING)
def test_reading_that_changes_a_sample(name, workers):
    subset, fresh = (data.Subset(Kept(CHANGING[name]), range(100, 110)) for _ in range(2))
    (finding,) = trace_loader(DataLoader(subset, 5, num_workers=workers)).findings
    assert finding.code == "changing-sample" and f"`{name}`" in finding.message
    assert finding.line == Kept.__getitem__.__code__.co_firstlineno
    reads = [torch.manual_seed(0) and np.asarray(fresh[0]) for _ in range(2)]
    assert not np.array_equal(*reads)


@pytest.mark.parametrize("name", STEADY)
def test_reading_that_changes_nothing(name):
    assert trace_loader(DataLoader(Kept(STEADY[name]), 50)).findings == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_batches_whose_leaves_have_no_plain_shape():
    class Odd:
        def shape(self): ...

    def collate(rows):
        return torch.nested.nested_tensor(rows), Odd()

    rows = [torch.ones(n) for n in range(1, 9)]
    assert dry_run(lambda: list(DataLoader(rows, 4, collate_fn=collate))).findings == []


def test_ranks_that_know_their_loader_by_different_names(tmp_path):
    look = "with torch.no_grad():\n    for loader in [held_out] * (not rank):\n        list(loader)"
    parts = {"before": f"{DDP}\nown = loader\n{look}\nloader = own\ndel own, held_out"}
    assert_quiet(tmp_path, ranks=2, **RANKS | parts)
