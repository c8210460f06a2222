"""The training part is cut from shuffled data, and the validation part from the data as it was."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

REAL_RUN = "silent"


class Sequences(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.randn(16, generator=torch.Generator().manual_seed(index)), index % 4


class Permuted(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[(index * 7 + 3) % len(self.inner)]


class Sliced(Dataset):
    def __init__(self, inner, start, stop):
        self.inner, self.start, self.stop = inner, start, stop

    def __len__(self):
        return self.stop - self.start

    def __getitem__(self, index):
        return self.inner[self.start + index]


def train(cuts_first):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = Sequences()
    part = Permuted(Sliced(data, 0, 320)) if cuts_first else Sliced(Permuted(data), 0, 320)  # FAULT
    train_loader, held_out = DataLoader(part, 32), DataLoader(Sliced(data, 320, 400), 16)
    model = nn.Linear(16, 4).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model.train()
        for x, y in train_loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(
                sum(F.cross_entropy(model(x.to(device)), y.to(device)).item() for x, y in held_out)
            )


def faulty() -> None:
    train(cuts_first=False)


def fixed() -> None:
    train(cuts_first=True)
