"""Token files and `token_to_char`. A row whose peer is not installed is skipped."""

import sys
import tempfile
import tracemalloc
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np

from shapespec.tokens import TokenBlocks, causal_batch, scan_tokens, token_to_char
from tests.benchmarks.harness import Comparison, growth
from tests.tokens.writers import write_litdata

VOCAB = 50257
BLOCK = 1025


def comparisons():
    yield from offset_rows()
    rows = np.random.default_rng(0).integers(100, size=(3200, BLOCK))  # a tenth outgrows caches too
    batch = partial(causal_batch, eos_token_id=0)
    yield growth(
        "causal_batch, 3,200 packed rows", partial(batch, rows), partial(batch, rows[:320])
    )
    for make_rows in (block_rows, scan_rows, file_rows):
        with tempfile.TemporaryDirectory() as folder:
            yield from make_rows(Path(folder))


def peer(module):
    try:
        return import_module(module)
    except ImportError as error:
        print(f"skipped the rows beside {module.split('.')[0]}: {error}", file=sys.stderr)
        return None


def tokenized(count):
    """Scores, offsets and ids as a tokenizer gives them, with a special token at each end."""
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(1, 8, count))
    offsets = np.stack([ends - np.diff(ends, prepend=0), ends], axis=1)
    offsets[[0, -1]] = 0
    ids = rng.integers(3, VOCAB, count)
    ids[[0, -1]] = 0, 2
    return rng.random((count, 1), "float32"), offsets, int(ends[-1]), ids


def offset_rows():
    scores, offsets, length, ids = tokenized(20_000)
    ours = partial(token_to_char, special=[0, 1, 2])
    *small, small_ids = tokenized(2_000)
    yield growth(
        "token_to_char, 20,000 tokens",
        partial(ours, scores, offsets, length, tokens=ids),
        partial(ours, *small, tokens=small_ids),
    )
    if (wtpsplit := peer("wtpsplit.utils")) is None:
        return
    pairs, names = list(map(tuple, offsets.tolist())), ["<s>", "<pad>", "</s>"]
    words = [names[i] if i < len(names) else f"\N{LOWER ONE EIGHTH BLOCK}w{i}" for i in ids]
    for kind, spans, tokens, special, target in (
        ("lists of strings", pairs, words, names, 4),
        ("lists of ids", pairs, ids.tolist(), [0, 1, 2], 4),
        ("arrays", offsets, ids, [0, 1, 2], 25),
    ):
        yield Comparison(
            f"token_to_char, 20,000 tokens, one label, {kind}",
            "wtpsplit",
            partial(token_to_char, scores, spans, length, tokens=tokens, special=special),
            partial(wtpsplit.token_to_char_probs, "x" * length, tokens, scores, special, spans),
            target,
        )


def read_all(dataset, order):
    for index in order:
        dataset[index]


def block_rows(folder):
    if (litdata := peer("litdata")) is None:
        return
    rng = np.random.default_rng(0)
    documents = rng.integers(VOCAB, size=(400, 10_000), dtype="int32")
    for origin, convert in (("NumPy", np.asarray), ("torch", import_module("torch").from_numpy)):
        path = write_litdata(folder / origin, map(convert, documents), chunk_size=500_000)
        ours = TokenBlocks(path, BLOCK)
        theirs = litdata.StreamingDataset(str(path), item_loader=litdata.TokensLoader(BLOCK))
        for name, order in (("in order", range(len(ours))), ("shuffled", shuffled(len(ours)))):
            yield Comparison(
                f"Read {len(ours):,} {origin} blocks, {name}",
                "litdata",
                partial(read_all, ours, order),
                partial(read_all, theirs, order),
                2,
            )


def shuffled(count):
    return np.random.default_rng(0).permutation(count).tolist()


def allocated(work):
    tracemalloc.start()
    try:
        with mock.patch("shapespec.tokens.scan.PIECE_BYTES", 2**20):  # many pieces of each file
            work()
        return tracemalloc.get_traced_memory()[1] / 1024
    finally:
        tracemalloc.stop()


def scan_rows(folder):
    tenth = np.random.default_rng(0).integers(VOCAB, size=2**24, dtype="uint16").tobytes()
    small, large = folder / "small.bin", folder / "large.bin"
    small.write_bytes(tenth)
    with large.open("wb") as file:
        file.writelines([tenth] * 10)
    scan_small, scan_large = (
        partial(scan_tokens, path, VOCAB, dtype="uint16") for path in (small, large)
    )
    for size, path, scan in (("32 MiB", small, scan_small), ("320 MiB", large, scan_large)):
        bare = partial(lambda path: np.max(np.memmap(path, "uint16", "r")), path)
        yield Comparison(f"Scan {size} of tokens", "np.max", scan, bare, 0.7)
    yield growth("Scan 320 MiB of tokens", scan_large, scan_small)
    yield Comparison(
        "Peak allocation of that scan",
        "a scan of a tenth",
        partial(allocated, scan_large),
        partial(allocated, scan_small),
        0.95,
        rounds=2,
        unit="KiB",
    )


def file_rows(folder):
    for name, count in (("few", 100), ("many", 1000)):
        (folder / name).mkdir()
        for number in range(count):
            (folder / name / f"{number}.bin").write_bytes(bytes(64))
    many, few = (partial(TokenBlocks, folder / n, 8, dtype="uint16") for n in ("many", "few"))
    yield growth("Open 1,000 token files", many, few)
