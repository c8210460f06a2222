"""The best epoch's `state_dict()` is kept without a copy and goes on changing with the model, so
the last, overfitted weights are tested.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

KIND = "checkpoint"
REAL_RUN = "silent"


def rmse(model: nn.Module, loader: DataLoader, device: str) -> float:
    model.eval()
    with torch.no_grad():
        total = sum(
            F.mse_loss(model(x.to(device)), y.to(device), reduction="sum").item() for x, y in loader
        )
    return (total / len(loader.dataset)) ** 0.5


def train(copy_best: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pairs = torch.randn(1200, 40)
    affinity = pairs[:, :4].sum(1, keepdim=True) + torch.randn(1200, 1)
    train_set, valid_set, test_set = random_split(TensorDataset(pairs, affinity), [800, 200, 200])
    train_loader = DataLoader(train_set, batch_size=400, shuffle=True)
    valid_loader, test_loader = (
        DataLoader(valid_set, batch_size=50),
        DataLoader(test_set, batch_size=50),
    )
    model = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    best_score, best_weights = float("inf"), None
    for _ in range(4):
        model.train()
        for x, y in train_loader:
            optimizer.zero_grad()
            F.mse_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        score = rmse(model, valid_loader, device)
        if score < best_score:
            best_score = score
            best_weights = (
                copy.deepcopy(model.state_dict()) if copy_best else model.state_dict()
            )  # FAULT
    model.load_state_dict(best_weights)
    print(
        f"best validation rmse {best_score:.3f}, test rmse {rmse(model, test_loader, device):.3f}"
    )


def faulty() -> None:
    train(copy_best=False)


def fixed() -> None:
    train(copy_best=True)
