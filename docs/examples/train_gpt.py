"""A small GPT job, written for a GPU, that makes its own token data.

shapespec run docs/examples/train_gpt.py
shapespec run docs/examples/train_gpt.py -- --fault
shapespec run docs/examples/train_gpt.py --ranks 8
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

VOCAB, CONTEXT, WIDTH, HEADS, LAYERS = 50_257, 512, 768, 12, 4
FAULTS = ("vocab", "device", "last-batch")


class Blocks(Dataset):
    def __init__(self, count, pad_id=None):
        self.tokens = np.random.default_rng(count).integers(VOCAB, size=(count, CONTEXT + 1))
        if pad_id is not None:
            self.tokens[-1, -100:] = pad_id  # only the corpus's last block is padded

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        block = torch.from_numpy(self.tokens[index])
        return {"input_ids": block[:-1], "labels": block[1:]}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        heads = self.qkv(self.norm(hidden)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.project(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.embed(ids) + self.position.weight[: ids.shape[1]]
        return self.head(self.layers(hidden))


def loss_of(model, batch, device, args):
    labels = batch["labels"] if args.fault == "device" else batch["labels"].to(device)
    rows = args.batch_size if args.fault == "last-batch" else len(labels)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        logits = model(batch["input_ids"].to(device))
        return F.cross_entropy(logits.view(rows * CONTEXT, VOCAB), labels.flatten())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", nargs="?", const=FAULTS[0], choices=FAULTS, help="plant one")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    train_set = Blocks(2501, pad_id=VOCAB if args.fault == "vocab" else None)
    model, sampler = GPT().to(device), None
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
        model, sampler = DistributedDataParallel(model), DistributedSampler(train_set)
    train_loader = DataLoader(train_set, args.batch_size, sampler=sampler, pin_memory=True)
    val_loader = DataLoader(Blocks(64), args.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    for epoch in range(args.epochs):
        for batch in train_loader:
            loss_of(model, batch, device, args).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            losses = torch.stack([loss_of(model, batch, device, args) for batch in val_loader])
        print(f"epoch {epoch}: validation loss {losses.mean().item():.3f}")


if __name__ == "__main__":
    main()
