"""A schedule sized in optimizer steps also goes through `prepare`, which steps it once for each
rank. On two, the second half trains at rate zero.
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "schedule"
REAL_RUN = "silent"
WORLD_SIZE = 2
EPOCHS = 4


def train(prepare_schedule: bool) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    features = torch.randn(128, 24)
    loader = DataLoader(
        TensorDataset(features, features[:, :4].argmax(1)), batch_size=16, shuffle=True
    )
    model = nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    loader = accelerator.prepare(loader)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, EPOCHS * len(loader))
    model, optimizer = accelerator.prepare(model, optimizer)
    if prepare_schedule:
        schedule = accelerator.prepare(schedule)  # FAULT
    for epoch in range(EPOCHS):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        accelerator.print(
            f"epoch {epoch}: loss {loss.item():.3f}, rate {schedule.get_last_lr()[0]:.5f}"
        )
    accelerator.end_training()


def faulty() -> None:
    train(prepare_schedule=True)


def fixed() -> None:
    train(prepare_schedule=False)
