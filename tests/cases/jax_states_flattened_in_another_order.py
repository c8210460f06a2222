"""Rewards are stacked agent by agent and world states are flattened game by game, so the critic
learns each state against another game's reward.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

KIND = "axis"
REAL_RUN = "silent"
GAMES, AGENTS, SIZE = 16, ("red", "green", "blue"), 6


class Critic(nn.Module):
    @nn.compact
    def __call__(self, world: jax.Array) -> jax.Array:
        return nn.Dense(1)(nn.tanh(nn.Dense(48)(world)))[:, 0]


def play(key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """One turn of one game: a copy of the world for each agent, and the reward that they share."""
    places = jax.random.uniform(key, (SIZE,), minval=-1, maxval=1)
    return jnp.tile(places, (len(AGENTS), 1)), {
        agent: -jnp.sum((places - 0.5) ** 2) for agent in AGENTS
    }


def train(swap_axes: bool) -> None:
    key, start = jax.random.split(jax.random.key(0))
    state = TrainState.create(
        apply_fn=Critic().apply,
        params=Critic().init(start, jnp.zeros((1, SIZE))),
        tx=optax.adam(1e-2),
    )

    @jax.jit
    def update(state: TrainState, key: jax.Array) -> tuple[TrainState, jax.Array]:
        worlds, rewards = jax.vmap(play)(jax.random.split(key, GAMES))
        returns = jnp.stack([rewards[agent] for agent in AGENTS]).reshape(-1)
        if swap_axes:
            worlds = worlds.swapaxes(0, 1)
        worlds = worlds.reshape(len(AGENTS) * GAMES, SIZE)  # FAULT
        loss, grads = jax.value_and_grad(
            lambda params: jnp.mean((state.apply_fn(params, worlds) - returns) ** 2)
        )(state.params)
        return state.apply_gradients(grads=grads), loss

    for number in range(1, 1501):
        state, loss = update(state, jax.random.fold_in(key, number))
        if number % 500 == 0:
            print(f"update {number}: value loss {loss:.3f}")


def faulty() -> None:
    train(swap_axes=False)


def fixed() -> None:
    train(swap_axes=True)
