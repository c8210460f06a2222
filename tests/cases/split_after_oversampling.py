"""The smaller source is repeated to match the larger, and validation is then cut from the end."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

REAL_RUN = "silent"


def train(splits_first):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    large, small = ([(torch.randn(16), i % 4) for i in range(n)] for n in (300, 40))
    kept = large[-20:] + small[-10:]
    if splits_first:
        large, small = large[:-20], small[:-10]
    rows = [row for i, x in enumerate(large) for row in (x, small[i % len(small)])]
    rows, kept = (rows, kept) if splits_first else (rows[:-60], rows[-60:])  # FAULT
    train_loader, held_out = DataLoader(rows, 32, shuffle=True), DataLoader(kept, 10)
    model = nn.Linear(16, 4).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model.train()
        for x, y in train_loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(
                sum(F.cross_entropy(model(x.to(device)), y.to(device)).item() for x, y in held_out)
            )


def faulty() -> None:
    train(splits_first=False)


def fixed() -> None:
    train(splits_first=True)
