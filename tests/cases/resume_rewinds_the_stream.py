"""A one-pass job restores its weights, optimizer and step, but opens its stream at the start. It
repeats old text and never reaches the last half.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

KIND = "resume"
REAL_RUN = "silent"
STEPS, BATCH, VOCAB, BLOCK = 16, 8, 100, 33


class Stream(IterableDataset):
    def __init__(self, tokens: torch.Tensor, skip: int) -> None:
        self.tokens, self.skip = tokens, skip

    def __iter__(self) -> Iterator[torch.Tensor]:
        for start in range(self.skip * BLOCK, len(self.tokens), BLOCK):
            yield self.tokens[start : start + BLOCK]


def launch(path: Path, skip_seen: bool, time_for: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    corpus = torch.randint(1, 9, (STEPS * BATCH * BLOCK,)).cumsum(0) % VOCAB
    model = nn.Sequential(nn.Embedding(VOCAB, 32), nn.GELU(), nn.Linear(32, VOCAB)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    step = 0
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    loader = DataLoader(
        Stream(corpus, skip=step * BATCH if skip_seen else 0), batch_size=BATCH
    )  # FAULT
    for ids in itertools.islice(loader, min(time_for, STEPS - step)):
        ids = ids.to(device)
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 4 == 0:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step},
                path,
            )


def train(skip_seen: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        launch(Path(folder) / "last.pt", skip_seen, time_for=8)  # ends at the queue's time limit
        launch(Path(folder) / "last.pt", skip_seen, time_for=8)


def faulty() -> None:
    train(skip_seen=False)


def fixed() -> None:
    train(skip_seen=True)
