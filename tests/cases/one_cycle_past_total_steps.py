"""The schedule is sized for a fixed number of batches an epoch; a smaller batch size makes more,
and it runs out late in the job."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "late"
REAL_RUN = "raises"
EPOCHS = 10


def train(steps_per_epoch: int | None) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(
        TensorDataset(torch.randn(1200, 10), torch.randint(4, (1200,))), batch_size=4, shuffle=True
    )
    model = nn.Linear(10, 4).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, epochs=EPOCHS, steps_per_epoch=steps_per_epoch or len(loader)
    )
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            schedule.step()  # FAULT


def faulty() -> None:
    train(steps_per_epoch=200)


def fixed() -> None:
    train(steps_per_epoch=None)
