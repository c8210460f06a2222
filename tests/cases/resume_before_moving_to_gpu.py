"""On resume the optimizer's state is loaded while the model is still on the host, so its moments
stay there."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "late"
REAL_RUN = "needs-gpu"
DEVICE = "cuda"


def launch(path: Path, move_first: bool) -> None:
    torch.manual_seed(0)
    loader = DataLoader(
        TensorDataset(torch.randn(4000, 20), torch.randn(4000, 4)), batch_size=16, shuffle=True
    )
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4))
    if move_first:
        model.to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    saved = torch.load(path, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    model.to(DEVICE)
    for _ in range(saved["epoch"], 10):
        for x, y in loader:
            optimizer.zero_grad()
            F.mse_loss(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()  # FAULT


def resume(move_first: bool) -> None:
    earlier = nn.Sequential(
        nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4)
    )  # stands for yesterday's job
    optimizer = torch.optim.Adam(earlier.parameters())
    earlier(torch.randn(2, 20)).sum().backward()
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "last.pt"
        torch.save(
            {"model": earlier.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 4}, path
        )
        launch(path, move_first)


def faulty() -> None:
    resume(move_first=False)


def fixed() -> None:
    resume(move_first=True)
