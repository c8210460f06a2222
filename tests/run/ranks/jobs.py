"""Two-rank jobs, each with a fault and its corrected twin. Run as a script, it uses real gloo."""

import json
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for (features,) in batches:
        model(features).sum().backward()  # FAULT uneven_batches, unused_parameter
        optimizer.step()
        optimizer.zero_grad()


def collective_on_one_rank(rank, faulty):
    total = torch.ones(3)
    if rank == 0 or not faulty:
        dist.all_reduce(total)  # FAULT collective_on_one_rank


def uneven_batches(rank, faulty):
    data = TensorDataset(torch.randn(9, 4))
    sampler = range(rank, 9, 2) if faulty else DistributedSampler(data)
    train(DDP(nn.Linear(4, 2)), DataLoader(data, batch_size=2, sampler=sampler))


def ragged_gather(rank, faulty):
    rows = torch.ones(4 + 60 * rank * faulty, 2)
    dist.all_gather([torch.empty_like(rows) for _ in range(2)], rows)  # FAULT ragged_gather


def different_dtypes(rank, faulty):
    count = torch.ones(64, dtype=torch.float64 if faulty and rank else torch.float32)
    dist.all_reduce(count)  # FAULT different_dtypes


def different_order(rank, faulty):
    calls = [dist.barrier, lambda: dist.all_reduce(torch.ones(8))]  # FAULT different_order
    for call in reversed(calls) if faulty and rank else calls:
        call()  # FAULT different_order


def send_without_receive(rank, faulty):
    if rank == 0:
        dist.send(torch.ones(4), 1)  # FAULT send_without_receive
    elif not faulty:
        dist.recv(torch.empty(4), 0)


def both_receive_first(rank, faulty):
    if rank == 0 and not faulty:
        dist.send(torch.ones(4), 1)
    dist.recv(torch.empty(4), 1 - rank)  # FAULT both_receive_first
    if rank == 1 or faulty:
        dist.send(torch.ones(4), 1 - rank)


def different_models(rank, faulty):
    model = nn.Linear(4, 2 + rank * faulty)
    train(DDP(model), [(torch.randn(2, 4),)])  # FAULT different_models


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, features):
        return self.used(features)


def unused_parameter(rank, faulty):
    train(DDP(TwoHeads(), find_unused_parameters=not faulty), [(torch.randn(2, 4),)] * 3)


def lone_evaluation(rank, faulty):
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    train(model, [(torch.randn(2, 4),)] * 2)
    if rank == 0:
        with torch.no_grad():
            (model if faulty else model.module)(torch.randn(2, 4))  # FAULT lone_evaluation


def groups_in_opposite_order(rank, faulty):
    groups = [dist.new_group([0, 1], timeout=PATIENCE) for _ in range(2)]
    for group in reversed(groups) if faulty and rank else groups:
        dist.all_reduce(torch.ones(2), group=group)  # FAULT groups_in_opposite_order


JOBS = [
    collective_on_one_rank,
    uneven_batches,
    ragged_gather,
    different_dtypes,
    different_order,
    send_without_receive,
    both_receive_first,
    different_models,
    unused_parameter,
    lone_evaluation,
    groups_in_opposite_order,
]
PATIENCE = timedelta(seconds=20)


def start(job, faulty, **options):
    dist.init_process_group("gloo", **options)
    job(dist.get_rank(), faulty)


def real_run_survives(job, faulty, store):
    """A fault shows at once or as a timeout; a correct run gets time to spare."""
    global PATIENCE
    PATIENCE = timedelta(seconds=3 if faulty else 60)
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            try:
                start(job, faulty, init_method=store, rank=rank, world_size=2, timeout=PATIENCE)
                dist.new_group([0, 1], timeout=PATIENCE).barrier().wait()
                os._exit(0)
            finally:
                os._exit(1)
        children.append(child)
    return not any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # pays for the lazy imports before forking
    verdicts = {
        job.__name__: [
            real_run_survives(job, faulty, f"file://{sys.argv[1]}/{job.__name__}{faulty}")
            for faulty in (True, False)
        ]
        for job in JOBS
    }
    print(json.dumps(verdicts))
