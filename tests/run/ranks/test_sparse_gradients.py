"""Sparse gradients across ranks: gloo reduces them, and NCCL does not."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from shapespec import dry_run


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.table = kind, nn.Embedding(1000, 8, sparse=kind != "functional")
        if kind == "buffer":
            self.register_buffer("graph", torch.eye(2).to_sparse())

    def forward(self, ids):
        rows = F.embedding(ids, self.table.weight, sparse=True)
        return rows @ self.table.weight.T if self.kind == "tied" else rows


def train(backend, device, kind="plain"):
    dist.init_process_group(backend)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = Model(kind).to(device)
    wrapped = model if kind == "by_hand" else DDP(model)
    optimizer = torch.optim.SparseAdam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(torch.arange(3 + dist.get_rank(), device=device)).sum().backward()
        if kind == "by_hand":
            dist.all_reduce(model.table.weight.grad)
        optimizer.step()


@pytest.mark.parametrize("kind", ["plain", "by_hand"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_gloo_reduces_gradients_with_different_counts_of_rows(device, kind):
    report = dry_run(lambda: train("gloo", device, kind), ranks=2)
    assert report.findings == [] and report.steps == 2, str(report)


@pytest.mark.parametrize(
    ("backend", "kind", "message"),
    [
        ("nccl", "plain", "NCCL does not support all_reduce with sparse tensors"),
        ("nccl", "by_hand", "NCCL does not support all_reduce with sparse tensors"),
        ("gloo", "tied", "Expected variable to have sparse gradient"),
        ("gloo", "functional", "table.weight got a sparse gradient"),
        ("gloo", "buffer", "No support for sparse tensors"),
    ],
)
def test_what_is_refused(backend, kind, message):
    (finding,) = dry_run(lambda: train(backend, "cuda", kind), ranks=2).findings
    assert finding.severity == "error" and message in finding.message
    assert finding.file == __file__
