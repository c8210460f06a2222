"""Per-clip masks are copied for the heads with `repeat`, but attention wants each clip's heads
side by side. Most heads get another clip's padding.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "axis"
REAL_RUN = "silent"
FRAMES, WIDTH, HEADS, CLASSES = 12, 32, 4, 5


class ClipEncoder(nn.Module):
    def __init__(self, interleave: bool) -> None:
        super().__init__()
        self.interleave = interleave
        self.position, self.norm = nn.Embedding(FRAMES, WIDTH), nn.LayerNorm(WIDTH)
        self.attention, self.head = nn.MultiheadAttention(WIDTH, HEADS), nn.Linear(WIDTH, CLASSES)

    def forward(self, frames: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        mask = ((1.0 - present) * -1e6)[:, None].expand(-1, FRAMES, -1)
        mask = (
            mask.repeat_interleave(HEADS, 0) if self.interleave else mask.repeat(HEADS, 1, 1)
        )  # FAULT
        x = (frames + self.position.weight).transpose(0, 1)
        normed = self.norm(x)
        x = (
            x + self.attention(normed, normed, normed, attn_mask=mask, need_weights=False)[0]
        ).transpose(0, 1)
        return self.head((x * present[..., None]).sum(1) / present.sum(1, keepdim=True))


def train(interleave: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    action = torch.randint(CLASSES, (1600,))
    present = (torch.arange(FRAMES) < torch.randint(2, FRAMES + 1, (1600, 1))).float()
    features = (
        torch.randn(1600, FRAMES, WIDTH) + 0.3 * torch.randn(CLASSES, WIDTH)[action, None]
    ) * present[..., None]
    loader = DataLoader(TensorDataset(features, present, action), batch_size=16, shuffle=True)
    model = ClipEncoder(interleave).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(3):
        for frames, mask, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(frames.to(device), mask.to(device)), y.to(device)).backward()
            optimizer.step()


def faulty() -> None:
    train(interleave=False)


def fixed() -> None:
    train(interleave=True)
