"""Rotary angles come from a matrix product, which autocast runs in bfloat16. Past 256,
neighbouring positions get the same angle.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "precision"
REAL_RUN = "silent"
VOCAB, LENGTH, WIDTH, HEADS = 64, 1024, 32, 2


class Rotary(nn.Module):
    def __init__(self, size: int, full_precision: bool) -> None:
        super().__init__()
        self.full_precision = full_precision
        self.register_buffer(
            "speeds", 10_000 ** -(torch.arange(0, size, 2) / size), persistent=False
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(x.shape[-2], device=x.device).float()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=not self.full_precision):
            angles = positions[:, None] @ self.speeds[None].float()  # FAULT
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        left, right = x.chunk(2, -1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


class Decoder(nn.Module):
    def __init__(self, full_precision: bool) -> None:
        super().__init__()
        self.token, self.norm = nn.Embedding(VOCAB, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out, self.head = (
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, VOCAB),
        )
        self.rotary = Rotary(WIDTH // HEADS, full_precision)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.token(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        return self.head(x + self.out(mixed.transpose(1, 2).flatten(2)))


def train(full_precision: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.randint(1, 9, (120, LENGTH + 1)).cumsum(1) % VOCAB
    model = Decoder(full_precision).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for (ids,) in DataLoader(TensorDataset(text), batch_size=2, shuffle=True):
        ids = ids.to(device)
        with torch.autocast(device, torch.bfloat16):
            logits = model(ids[:, :-1])
        F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def faulty() -> None:
    train(full_precision=False)


def fixed() -> None:
    train(full_precision=True)
