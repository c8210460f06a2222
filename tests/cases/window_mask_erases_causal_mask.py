"""Local layers multiply the additive causal mask by a band of 0s and 1s. That clears it, so each
position sees the token it must predict.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KIND = "leak"
REAL_RUN = "silent"
VOCAB, LENGTH, WIDTH, HEADS, WINDOW = 50, 24, 32, 2, 8


class Block(nn.Module):
    def __init__(self, local: bool, multiply: bool) -> None:
        super().__init__()
        self.local, self.multiply = local, multiply
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)
        )

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self.local:
            far = torch.ones_like(mask).tril(-WINDOW)
            mask = (
                mask * far
                if self.multiply
                else mask.masked_fill(far.bool(), torch.finfo(mask.dtype).min)
            )  # FAULT
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5 + mask).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, multiply: bool) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            Block(local=depth % 2 == 0, multiply=multiply) for depth in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        length = ids.shape[1]
        x = self.token(ids) + self.position(torch.arange(length, device=ids.device))
        mask = torch.full((length, length), torch.finfo(x.dtype).min, device=ids.device).triu(1)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def train(multiply: bool) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.randint(1, 9, (3200, LENGTH + 1)).cumsum(1) % VOCAB
    loader = DataLoader(TensorDataset(text), batch_size=16, shuffle=True)
    model = Decoder(multiply).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for epoch in range(3):
        for (ids,) in loader:
            ids = ids.to(device)
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


def faulty() -> None:
    train(multiply=True)


def fixed() -> None:
    train(multiply=False)
