"""Each rank shuffles the shards of a stream by itself before they are dealt out."""

import datasets
import torch
import torch.distributed as dist
import torch.nn.functional as F
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DataLoader

REAL_RUN = "silent"
WORLD_SIZE = 2


def train(is_seeded):
    on_gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    device = f"cuda:{rank}" if on_gpu else "cpu"
    torch.manual_seed(0)
    table = datasets.Dataset.from_dict(
        {"x": torch.randn(640, 16).tolist(), "y": [0, 1, 2, 3] * 160}
    )
    stream = table.to_iterable_dataset(16).shuffle(
        seed=0 if is_seeded else rank + 1, buffer_size=50
    )  # FAULT
    stream = split_dataset_by_node(stream, rank, 2).with_format("torch")
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 4).to(device))
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(stream, 16):
        optimizer.zero_grad()
        F.cross_entropy(model(batch["x"].to(device)), batch["y"].to(device)).backward()
        optimizer.step()
    dist.destroy_process_group()


def faulty() -> None:
    train(is_seeded=False)


def fixed() -> None:
    train(is_seeded=True)
