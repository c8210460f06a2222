"""Parameter groups are listed by hand and the output layer's group is never appended, so it keeps
its random start.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "autograd"
REAL_RUN = "silent"


def train(with_head: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(50, (3200, 12))
    loader = DataLoader(TensorDataset(ids, ids % 7), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 7)).to(
        device
    )
    groups = [
        {"params": model[0].parameters(), "lr": 3e-4},
        {"params": model[1].parameters(), "lr": 1e-3},
    ]
    if with_head:
        groups.append({"params": model[3].parameters(), "lr": 5e-2})
    optimizer = torch.optim.AdamW(groups)  # FAULT
    for _ in range(3):
        for x, tags in loader:
            F.cross_entropy(model(x.to(device)).transpose(1, 2), tags.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()


def faulty() -> None:
    train(with_head=False)


def fixed() -> None:
    train(with_head=True)
