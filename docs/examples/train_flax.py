"""A GPT in flax and optax that makes its own token data. It knows nothing of shapespec.

shapespec run docs/examples/train_flax.py
shapespec run docs/examples/train_flax.py --ranks 8 -- --width 2048 --layers 24
shapespec run docs/examples/train_flax.py -- --added-tokens 1
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

VOCABULARY = 1024


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        width = x.shape[-1]
        x += nn.MultiHeadDotProductAttention(width // 64)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
        return x + nn.Dense(width)(hidden)


class GPT(nn.Module):
    width: int
    layers: int
    context: int

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(VOCABULARY, self.width)
        x = embed(ids) + nn.Embed(self.context, self.width)(np.arange(ids.shape[1]))
        mask = nn.make_causal_mask(ids)
        for _ in range(self.layers):
            x = Block()(x, mask)
        return embed.attend(nn.LayerNorm()(x))


def train_step(state, tokens):
    def loss_of(params):
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train a GPT on random tokens.")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--added-tokens", type=int, default=0, help="plant ids past the vocabulary")
    args = parser.parse_args(argv)

    model = GPT(args.width, args.layers, args.context)
    params = model.init(jax.random.key(0), np.zeros((1, args.context), np.int32))
    print(f"{sum(leaf.size for leaf in jax.tree.leaves(params)):,} parameters")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
    del params

    mesh = Mesh(jax.devices(), ("data",))
    state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
    step, rng = jax.jit(train_step, donate_argnums=0), np.random.default_rng(0)
    for number in range(args.steps):
        tokens = rng.integers(VOCABULARY + args.added_tokens, size=(args.batch, args.context + 1))
        state, loss = step(
            state, jax.device_put(tokens, NamedSharding(mesh, PartitionSpec("data")))
        )
        if number % 10 == 0:
            print(f"step {number}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
