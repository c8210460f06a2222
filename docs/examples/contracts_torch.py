"""A model whose shapes `shapespec check` verifies on a CPU, without weights or data."""

from typing import Annotated

import torch
from torch import Tensor, nn

from shapespec import Spec, checked

Hidden = Annotated[Tensor, Spec("float[B, T, self.width]")]


@checked(given={"width": 64, "heads": 4})
class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv = nn.Linear(width, 3 * width)

    def split_heads(
        self, x: Hidden
    ) -> Annotated[Tensor, Spec("float[B, self.heads, T, self.width/self.heads]")]:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Hidden) -> Hidden:
        q, k, v = map(self.split_heads, self.qkv(x).chunk(3, dim=-1))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


if __name__ == "__main__":
    print(Attention(64, 4)(torch.zeros(2, 5, 64)).shape)
