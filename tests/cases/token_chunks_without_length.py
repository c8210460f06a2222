"""Chunks were written as generic records, so the index has no token count for the block reader
to divide."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

KIND = "structure"
REAL_RUN = "raises"
BLOCK = 9


def write_chunks(folder: Path, as_token_stream: bool) -> None:
    rng, index = np.random.default_rng(0), []
    for n, size in enumerate((40, 55, 31)):
        rng.integers(60, size=size, dtype=np.int32).tofile(folder / f"{n}.bin")
        index.append({"file": f"{n}.bin", "tokens": size if as_token_stream else None})
    (folder / "index.json").write_text(json.dumps(index))


def read_blocks(folder: Path) -> Iterator[np.ndarray]:
    for entry in json.loads((folder / "index.json").read_text()):
        count = entry["tokens"] // BLOCK  # FAULT
        yield np.fromfile(folder / entry["file"], dtype=np.int32)[: count * BLOCK].reshape(
            count, BLOCK
        )


def train(as_token_stream: bool) -> np.ndarray:
    bigrams = np.zeros((60, 60), dtype=np.int64)
    with tempfile.TemporaryDirectory() as name:
        write_chunks(Path(name), as_token_stream)
        for batch in read_blocks(Path(name)):
            np.add.at(bigrams, (batch[:, :-1], batch[:, 1:]), 1)
    return bigrams


def faulty() -> None:
    train(as_token_stream=False)


def fixed() -> None:
    train(as_token_stream=True)
