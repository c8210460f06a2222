"""Attention's [batch, heads, tokens, size] is reshaped straight to [batch, tokens, width], so each
token gets pieces of other tokens' results.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "axis"
REAL_RUN = "silent"
VOCAB, LENGTH, WIDTH, HEADS = 30, 12, 32, 4


class Encoder(nn.Module):
    def __init__(self, transpose: bool) -> None:
        super().__init__()
        self.transpose = transpose
        self.token, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        batch, length = ids.shape
        x = self.token(ids) + self.position.weight[:length]
        q, k, v = self.qkv(x).reshape(batch, length, HEADS, -1).transpose(1, 2).chunk(3, -1)
        values = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1) @ v
        if self.transpose:
            values = values.transpose(1, 2)
        merged = values.reshape(batch, length, WIDTH)  # FAULT
        return self.head(self.norm(x + self.out(merged)))


def train(transpose: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(VOCAB, (3200, LENGTH))
    loader = DataLoader(TensorDataset(ids, ids.flip(1)), batch_size=16, shuffle=True)
    model = Encoder(transpose).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(2):
        for x, backwards in loader:
            loss = F.cross_entropy(
                model(x.to(device)).flatten(0, 1), backwards.to(device).flatten()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


def faulty() -> None:
    train(transpose=False)


def fixed() -> None:
    train(transpose=True)
