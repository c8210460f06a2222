"""The distributed sampler is never told the epoch, so every epoch has the same batches in the same
order.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

KIND = "data"
REAL_RUN = "silent"
WORLD_SIZE = 2


def train(set_epoch: bool) -> None:
    gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if gpu else "gloo")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(3200, 8), torch.randn(3200, 8))
    sampler = DistributedSampler(data, shuffle=True)
    loader = DataLoader(data, batch_size=16, sampler=sampler)
    model = DistributedDataParallel(nn.Linear(8, 8).to(device))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(5):
        if set_epoch:
            sampler.set_epoch(epoch)
        for x, y in loader:  # FAULT
            optimizer.zero_grad()
            F.l1_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
    dist.destroy_process_group()


def faulty() -> None:
    train(set_epoch=False)


def fixed() -> None:
    train(set_epoch=True)
