"""A job that dies on batch 125,000, where BatchNorm gets a single sample.

shapespec run docs/examples/loader_last_batch.py
shapespec run docs/examples/loader_last_batch.py -- --drop-last
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader

from shapespec import ShapeDtypeStruct, SpecDataset


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--drop-last", action="store_true", help="mend the fault")
    drop_last = parser.parse_args().drop_last

    sample = {
        "features": ShapeDtypeStruct((32,), "float32"),
        "label": ShapeDtypeStruct((), "int64"),
    }
    data = SpecDataset(sample, 1_000_001, ranges={"label": range(10)})
    train_loader = DataLoader(data, batch_size=8, shuffle=True, drop_last=drop_last)

    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for batch in train_loader:
        logits = model(batch["features"].cuda())
        nn.functional.cross_entropy(logits, batch["label"].cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
