"""A published list of rows is cut in two by position. The validation positions are never looked
up in the list, so most name training rows.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

KIND = "split"
REAL_RUN = "silent"


def error(model: nn.Module, loader: DataLoader, device: str) -> float:
    model.eval()
    with torch.no_grad():
        total = sum(
            F.l1_loss(model(x.to(device)), y.to(device), reduction="sum").item() for x, y in loader
        )
    return total / len(loader.dataset)


def train(look_up: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    distances = torch.randn(1500, 36)
    frames = TensorDataset(
        distances, distances[:, :6].sin().sum(1, keepdim=True) + 0.3 * torch.randn(1500, 1)
    )
    pool, test_rows = torch.randperm(len(frames)).split(
        [1200, 300]
    )  # stands for the split that comes with the data
    train_at, valid_at = torch.randperm(len(pool)).split([1050, 150])
    train_rows = pool[train_at]
    valid_rows = pool[valid_at] if look_up else valid_at  # FAULT
    train_loader = DataLoader(Subset(frames, train_rows.tolist()), batch_size=16, shuffle=True)
    valid_loader = DataLoader(Subset(frames, valid_rows.tolist()), batch_size=32)
    test_loader = DataLoader(Subset(frames, test_rows.tolist()), batch_size=32)
    model = nn.Sequential(nn.Linear(36, 128), nn.SiLU(), nn.Linear(128, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for epoch in range(15):
        model.train()
        for x, energy in train_loader:
            optimizer.zero_grad()
            F.mse_loss(model(x.to(device)), energy.to(device)).backward()
            optimizer.step()
        print(f"epoch {epoch}: validation error {error(model, valid_loader, device):.3f}")
    print(f"test error {error(model, test_loader, device):.3f}")


def faulty() -> None:
    train(look_up=False)


def fixed() -> None:
    train(look_up=True)
