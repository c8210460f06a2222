"""Each rank shuffles the list of token files with its own seed and then takes its share, so
some files are read twice and others never.
"""

import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

KIND = "data"
REAL_RUN = "silent"
WORLD_SIZE = 2
VOCAB, BLOCK, SEED = 200, 33, 11


class Blocks(IterableDataset):
    def __init__(self, files: list[Path], rank: int, ranks: int) -> None:
        self.files = files[rank::ranks]

    def __iter__(self) -> Iterator[torch.Tensor]:
        for file in self.files:
            yield from torch.from_numpy(np.load(file).astype(np.int64)).view(-1, BLOCK)


def shared_corpus(rank: int) -> Path:
    folder = [tempfile.mkdtemp() if rank == 0 else None]
    if rank == 0:
        for number, tokens in enumerate(
            np.random.default_rng(0).integers(1, 9, (24, 128 * BLOCK)).cumsum(1) % VOCAB
        ):
            np.save(Path(folder[0]) / f"part_{number:03}.npy", tokens.astype(np.uint16))
    dist.broadcast_object_list(folder)
    return Path(folder[0])


def train(seed_by_rank: bool) -> None:
    gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if gpu else "gloo")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(device)
    rank = dist.get_rank()
    torch.manual_seed(SEED)
    folder = shared_corpus(rank)
    files = sorted(folder.glob("part_*.npy"))
    random.Random(SEED + rank if seed_by_rank else SEED).shuffle(files)  # FAULT
    loader = DataLoader(Blocks(files, rank, dist.get_world_size()), batch_size=8)
    model = DistributedDataParallel(
        nn.Sequential(nn.Embedding(VOCAB, 32), nn.GELU(), nn.Linear(32, VOCAB)).to(device)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for ids in loader:
        ids = ids.to(device)
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    if rank == 0:
        shutil.rmtree(folder)
    dist.destroy_process_group()


def faulty() -> None:
    train(seed_by_rank=True)


def fixed() -> None:
    train(seed_by_rank=False)
