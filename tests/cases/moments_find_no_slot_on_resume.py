"""A distributed checkpoint fills only the tensors that it is handed. A new optimizer has no
moments yet, so the saved ones are skipped on resume.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils.data import DataLoader, TensorDataset

KIND = "resume"
REAL_RUN = "silent"
EPOCHS = 6


def launch(path: Path, with_slots: bool, time_for: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, order = torch.randint(1, 5, (32, 17)).cumsum(1) % 40, torch.Generator()
    loader = DataLoader(TensorDataset(text), batch_size=16, shuffle=True, generator=order)
    model = nn.Sequential(nn.Embedding(40, 32), nn.GELU(), nn.Linear(32, 40)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    def state(epoch: int) -> dict:
        moments = (
            get_optimizer_state_dict(model, optimizer) if with_slots else optimizer.state_dict()
        )  # FAULT
        return {"model": model.state_dict(), "optimizer": moments, "epoch": epoch}

    first = 0
    if path.exists():
        saved = state(0)
        dcp.load(saved, checkpoint_id=max(path.iterdir()))
        model.load_state_dict(saved["model"])
        if with_slots:
            set_optimizer_state_dict(model, optimizer, saved["optimizer"])
        else:
            optimizer.load_state_dict(saved["optimizer"])
        first = saved["epoch"] + 1
    for epoch in range(first, min(first + time_for, EPOCHS)):
        order.manual_seed(epoch)
        for (ids,) in loader:
            ids = ids.to(device)
            F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        dcp.save(state(epoch), checkpoint_id=path / f"epoch_{epoch:03}")


def train(with_slots: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        launch(Path(folder) / "run", with_slots, time_for=3)  # ends at the queue's time limit
        launch(Path(folder) / "run", with_slots, time_for=3)


def faulty() -> None:
    train(with_slots=False)


def fixed() -> None:
    train(with_slots=True)
