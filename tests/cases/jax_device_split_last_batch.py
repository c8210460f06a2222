"""Each batch is reshaped to (devices, rows per device, ...), but the last one does not divide
evenly. vmap stands in for pmap so that one CPU device is enough."""

import jax
import jax.numpy as jnp
import numpy as np

KIND = "shape"
REAL_RUN = "raises"
DEVICES, BATCH = 8, 16


def split_over_devices(leaf: np.ndarray) -> np.ndarray:
    return leaf.reshape(DEVICES, -1, *leaf.shape[1:])  # FAULT


def evaluate(pad: bool) -> float:
    tokens = np.random.default_rng(0).integers(1, 50, size=(43, 6), dtype=np.int32)
    table, total = jnp.ones((50, 4)), 0.0
    step = jax.jit(jax.vmap(lambda b: jnp.sum(table[b["ids"]].mean(axis=(1, 2)) * b["weight"])))
    for start in range(0, len(tokens), BATCH):
        ids = tokens[start : start + BATCH]
        extra = BATCH - len(ids) if pad else 0
        batch = {
            "ids": np.pad(ids, ((0, extra), (0, 0))),
            "weight": np.pad(np.ones(len(ids)), (0, extra)),
        }
        total += float(step(jax.tree.map(split_over_devices, batch)).sum())
    return total / len(tokens)


def faulty() -> None:
    evaluate(pad=False)


def fixed() -> None:
    evaluate(pad=True)
