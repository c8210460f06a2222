"""Ranks agree on what their collectives give."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from shapespec import dry_run
from tests.run.torch.helpers import clean, only_finding, source_of


def start(own_data=True):
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(dist.get_rank() * own_data)
    return dist.get_rank(), dist.get_world_size()


def output(*shape):
    return nn.Linear(4, shape[-1]).cuda()(torch.randn(*shape[:-1], 4).cuda())


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_collectives_compute_what_they_would():
    def job():
        rank, size = start()
        count = (output(99) > 0).sum()
        counts = everyones(count.item())
        total, most, gathered = count.clone(), count.clone(), count.new_empty(size)
        dist.all_reduce(total)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        dist.all_gather_into_tensor(gathered, count.view(1))
        assert (total, most, gathered.tolist()) == (sum(counts), max(counts), counts)
        share = count.new_empty(1)
        dist.reduce_scatter_tensor(share, gathered)
        dist.broadcast(count, 1)
        assert (count, share) == (counts[1], size * counts[rank]) and len(set(counts)) > 1
        large = output(300, 300).detach()
        dist.all_reduce(large)
        assert len(set(everyones(large[3, 4].item()))) == 1
        shape = torch.tensor([7 * (rank == 0)]).cuda()
        if rank < 2:
            dist.recv(shape, 0) if rank else dist.send(shape, 1)
            assert shape.item() == 7

    report = dry_run(job, ranks=3)
    assert report.status == "ok", str(report)


def expert_parallel(swapped=False):
    _, size = start()
    expert = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(expert.parameters(), 0.1)
    for _ in range(3):
        tokens, chosen = output(64, 8).detach(), output(64, size).argmax(1)
        sent = chosen.bincount(minlength=size)
        due = torch.empty_like(sent)
        dist.all_to_all_single(due, sent)
        sent, due = sent.tolist(), due.tolist()
        arrived = tokens.new_empty(sum(due), 8)
        dist.all_to_all_single(arrived, tokens[chosen.argsort()], due, sent)
        done = expert(arrived)
        back = (due, sent) if swapped else (sent, due)
        dist.all_to_all_single(torch.empty_like(tokens), done.detach(), *back)  # FAULT
        done.sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_expert_parallelism():
    assert clean(expert_parallel, ranks=4).steps == 3
    report = dry_run(lambda: expert_parallel(swapped=True), ranks=4)
    assert report.status == "failed" and "# FAULT" in source_of(report.findings[0])


def test_an_overflow_check_lets_the_optimizer_step():
    def job():
        start()
        model = nn.Linear(32768, 32768, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(torch.randn(1, 32768, device="cuda")).sum().backward()
            flag = model.bias.grad.isnan().any().byte().view(1)
            dist.all_reduce(flag, op=dist.ReduceOp.MAX)
            if not flag[0].item():
                optimizer.step()
            optimizer.zero_grad()

    assert only_finding(job, ranks=2, max_memory="10GiB").code == "out-of-memory"


def reduces_only_if_it_has_some(own_data=True):
    start(own_data)
    scores = output(64).detach()
    if (scores > 0).any():
        dist.all_reduce(scores.sum())  # FAULT
    dist.barrier()


def test_an_extreme_on_one_rank_only_would_hang():
    finding = only_finding(reduces_only_if_it_has_some, ranks=2)
    assert finding.code == "extreme" and "one rank only" in finding.message
    assert "# FAULT" in source_of(finding)


def test_ranks_with_the_same_data_meet_an_extreme_together():
    clean(lambda: reduces_only_if_it_has_some(own_data=False), ranks=2)


@pytest.mark.parametrize("pads", [True, False])
def test_sizes_that_follow_values_must_be_exchanged(pads):
    def job():
        _, size = start()
        kept = (scores := output(500).detach())[scores > 0]
        longest = torch.tensor(len(kept)).cuda()
        if pads:
            dist.all_reduce(longest, dist.ReduceOp.MAX)
        padded = nn.functional.pad(kept, (0, int(longest) - len(kept)))
        dist.all_gather_into_tensor(padded.new_empty(size * len(padded)), padded)

    assert [f.code for f in dry_run(job, ranks=2).findings] == ["collective-mismatch"] * (not pads)


def test_streams_that_the_job_does_not_seed_differ_between_ranks_and_repeat(capfd):
    def job():
        dist.init_process_group("gloo")
        drawn = everyones((random.random(), np.random.rand(), torch.rand(()).item()))
        assert len({*drawn[0], *drawn[1]}) == 6
        print(drawn, flush=True)

    clean(job, ranks=2), clean(job, ranks=2)
    first, second = capfd.readouterr().out.splitlines()
    assert first == second
