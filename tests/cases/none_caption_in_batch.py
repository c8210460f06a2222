"""A sample with no caption carries None in that field, which the default collate cannot batch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

KIND = "structure"
REAL_RUN = "raises"


class Captioned(Dataset):
    def __init__(self, fallback: str | None) -> None:
        self.captions = {i: f"picture number {i}" for i in range(16) if i != 12}
        self.fallback = fallback

    def __len__(self) -> int:
        return 16

    def __getitem__(self, i: int) -> dict[str, object]:
        return {
            "image": torch.full((3, 4, 4), i / 16),
            "caption": self.captions.get(i, self.fallback),
        }


def train(dataset: Dataset) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 1))
    for batch in DataLoader(dataset, batch_size=4):  # FAULT
        words = torch.tensor([[float(len(text.split()))] for text in batch["caption"]])
        (model(batch["image"]) - words).square().mean().backward()


def faulty() -> None:
    train(Captioned(fallback=None))


def fixed() -> None:
    train(Captioned(fallback=""))
