import numpy as np
import pytest

from shapespec.core.token_width import wrong_width_sign

SHAPES = [(4, 8), (1, 64), (8, 127), (2, 4, 64), (5000,)]


def text(rng, vocab, size):
    """Ids as frequent as words are."""
    return np.exp(rng.uniform(0, np.log(vocab), size)).astype("int64")


def test_fires_on_one_small_batch():
    ids = np.random.default_rng(0).integers(1, 200, size=96, dtype=np.uint32)
    for batch in ids.view("uint16").astype("int64").reshape(-1, 4, 8):
        for part in (batch, batch[:, :-1]):
            assert "every second id is 0" in wrong_width_sign(part)


@pytest.mark.parametrize(
    ("vocab", "stored", "read", "words"),
    [
        (65, "uint16", "uint8", "half its width"),
        (50257, "uint32", "uint16", "half its width"),
        (50257, "int32", "int16", "half its width"),
        (128256, "uint32", "uint16", "at most 1"),
        (256000, "uint32", "uint16", "at most 3"),
        (128256, "int64", "int32", "half its width"),
        (50257, "int64", "uint16", "a quarter of its width"),
        (50257, "uint32", "uint8", "a quarter of its width"),
        (200, "int64", "uint8", "an eighth of its width"),
        (128, "uint8", "uint16", "8-bit file is read as 16-bit"),
        (200, "uint16", "uint32", "16-bit file is read as 32-bit"),
        (50257, "uint16", "uint32", "16-bit file is read as 32-bit"),
        (50257, "uint16", "int32", "16-bit file is read as 32-bit"),
        (50257, "uint16", "int64", "16-bit file is read as 64-bit"),
        (128256, "uint32", "int64", "32-bit file is read as 64-bit"),
    ],
)
@pytest.mark.parametrize("uniform", [False, True])
def test_fires_on_windows_that_start_anywhere(vocab, stored, read, words, uniform):
    rng = np.random.default_rng(0)
    ids = rng.integers(vocab, size=40000) if uniform else text(rng, vocab, 40000)
    misread = ids.astype(stored).view(read).astype("int64")
    batch = np.stack([misread[i : i + 256] for i in (0, 301, 602, 903, 1204, 1505, 1806, 2107)])
    assert words in wrong_width_sign(batch)


def padded(rng, shape):
    lengths = rng.integers(1, 4, (*shape[:-1], 1))
    return text(rng, 50257, shape) * (np.arange(shape[-1]) < lengths)


def with_blanks(rng, shape):
    return rng.integers(1, 178, shape) * (np.arange(shape[-1]) % 2)


INNOCENT = {
    "text": lambda rng, shape: text(rng, 50257, shape),
    "large vocabulary": lambda rng, shape: text(rng, 256000, shape),
    "uniform ids": lambda rng, shape: rng.integers(1000, size=shape),
    "four letters": lambda rng, shape: rng.integers(4, size=shape),
    "padding": padded,
    "left padding": lambda rng, shape: padded(rng, shape)[..., ::-1],
    "ignored labels": lambda rng, shape: np.where(
        rng.random(shape) < 0.5, -100, text(rng, 99999, shape)
    ),
    "zeros": lambda rng, shape: np.zeros(shape, "int64"),
    "mask": lambda rng, shape: rng.integers(2, size=shape),
    "classes": lambda rng, shape: rng.integers(10, size=shape),
    "positions": lambda rng, shape: np.broadcast_to(np.arange(shape[-1]), shape),
    "segments": lambda rng, shape: np.broadcast_to(np.arange(shape[-1]) % 2, shape),
    "stripes": lambda rng, shape: np.broadcast_to(np.arange(shape[-1]) % 2 * 255, shape),
    "pixels": lambda rng, shape: rng.integers(256, size=shape) * (rng.random(shape) < 0.2),
    "16-bit pixels": lambda rng, shape: rng.integers(100, size=shape) * 257,
    "packed colours": lambda rng, shape: rng.integers(60, size=(*shape, 3)) @ [65536, 256, 1],
    "phonemes with blanks": with_blanks,
    "audio": lambda rng, shape: rng.normal(0, 3000, shape).astype("int16"),
    "counts": lambda rng, shape: rng.lognormal(9, 4, shape).astype("int64"),
    "32-bit hashes": lambda rng, shape: rng.integers(2**32, size=shape),
    "64-bit hashes": lambda rng, shape: rng.integers(2**64, size=shape, dtype="uint64"),
    "hash buckets": lambda rng, shape: rng.integers(10**7, size=shape),
    "page offsets": lambda rng, shape: rng.integers(2**17, size=shape) * 4096,
    "seconds": lambda rng, shape: 1_700_000_000 + rng.integers(10**7, size=shape),
    "nanoseconds": lambda rng, shape: (1_700_000_000 + rng.integers(10**7, size=shape)) * 10**9,
    "floats": lambda rng, shape: rng.random(shape),
}


@pytest.mark.parametrize("kind", INNOCENT)
def test_stays_quiet(kind):
    rng = np.random.default_rng(0)
    for shape in SHAPES * 20:
        assert wrong_width_sign(INNOCENT[kind](rng, shape)) is None


@pytest.mark.parametrize("shape", [(), (0,), (4, 0), (0, 8), (0, 2, 8), (64, 2), (2, 3, 8, 8)])
def test_shapes_that_hold_no_text(shape):
    assert wrong_width_sign(np.ones(shape, "int64")) is None
