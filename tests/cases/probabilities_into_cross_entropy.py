"""The classifier ends in a softmax and the loss applies another, which flattens the gradients and
bounds the loss.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "loss"
REAL_RUN = "silent"


def train(last: nn.Module) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    features = torch.randn(4000, 10)
    loader = DataLoader(
        TensorDataset(features, features.argmax(dim=1)), batch_size=32, shuffle=True
    )
    model = nn.Sequential(nn.Linear(10, 10), last).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(5):
        for x, y in loader:
            loss = F.cross_entropy(model(x.to(device)), y.to(device))  # FAULT
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def faulty() -> None:
    train(nn.Softmax(dim=1))


def fixed() -> None:
    train(nn.Identity())
