"""Validation takes a random tenth of the dataset that training reads in full."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

REAL_RUN = "silent"


class Some(Sampler):
    def __init__(self, total, count):
        self.total, self.count = total, count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.randperm(self.total)[: self.count].tolist())


def train(has_own_data):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data, other = (TensorDataset(torch.randn(400, 16), torch.randint(4, (400,))) for _ in range(2))
    train_loader = DataLoader(data, 40, sampler=Some(400, 400))
    held_out = DataLoader(other if has_own_data else data, 10, sampler=Some(400, 40))  # FAULT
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
    train(has_own_data=False)


def fixed() -> None:
    train(has_own_data=True)
