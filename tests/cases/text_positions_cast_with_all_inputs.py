"""Every input of the model is cast to the training dtype, the positions of 512 text tokens too."""

import torch
from torch import nn

REAL_RUN = "silent"


def train(keeps_positions):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Linear(16, 16).to(device, torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    speeds = 100 ** -torch.linspace(0, 1, 4, device=device)
    for _ in range(10):
        ids = torch.cartesian_prod(*(torch.arange(n) for n in (1, 1, 1, 512))).float()
        ids = ids.to(device, torch.float32 if keeps_positions else torch.bfloat16)  # FAULT
        turned = (ids.float()[..., None] * speeds).flatten(1).cos().bfloat16()
        text = torch.randn(2, 512, 16, device=device, dtype=torch.bfloat16)
        (model(text) * turned).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def faulty() -> None:
    train(keeps_positions=False)


def fixed() -> None:
    train(keeps_positions=True)
