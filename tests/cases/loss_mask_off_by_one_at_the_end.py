"""A mask that already leaves out the last position is shifted once more, so the end token has
no weight.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

REAL_RUN = "silent"
END, PAD = 1, 0


class Answers(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        length = 12 + index % 17
        ids = F.pad(F.pad(torch.randint(2, 50, (length - 1,)), (0, 1), value=END), (0, 32 - length))
        places = torch.arange(32)
        return ids, (places < length).long(), ((places >= 4) & (places < length - 1)).long()


def train(is_aligned):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for ids, _, counts in DataLoader(Answers(), 8):
        ids, counts = ids.to(device), counts.to(device)
        weights = (counts[:, :-1] if is_aligned else counts[:, 1:]).flatten()  # FAULT
        scores = model(ids)[:, :-1].flatten(0, 1)
        losses = F.cross_entropy(scores, ids[:, 1:].flatten(), reduction="none")
        ((losses * weights).sum() / weights.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


def faulty() -> None:
    train(is_aligned=False)


def fixed() -> None:
    train(is_aligned=True)
