"""From token files to checked batches: python docs/examples/token_pipeline.py"""

import tempfile
from pathlib import Path

import numpy as np

from shapespec import ShapeDtypeStruct, check
from shapespec.tokens import CausalBatch, TokenBlocks, causal_batch, scan_tokens

VOCAB_SIZE, EOS, SEQUENCE_LENGTH, BATCH_SIZE = 1000, 0, 128, 8


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(0)
        for shard in range(3):
            tokens = random.integers(VOCAB_SIZE, size=10_000, dtype="uint16")
            tokens.tofile(Path(folder) / f"train_{shard}.bin")
        print(scan_tokens(folder, VOCAB_SIZE, dtype="uint16"))

        blocks = TokenBlocks(folder, SEQUENCE_LENGTH + 1, dtype="uint16")
        print(len(blocks), "blocks of", blocks.spec)

        stacked = ShapeDtypeStruct(("B", *blocks.spec.shape), blocks.spec.dtype)
        print("one of two context-parallel ranks gets", causal_batch(stacked, cp_size=2))

        batch = causal_batch([blocks[i] for i in range(BATCH_SIZE)], eos_token_id=EOS)
        print("a real batch fits the contract with", check(batch, CausalBatch))
        blocks.close()


if __name__ == "__main__":
    main()
