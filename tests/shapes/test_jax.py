import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from shapespec import Dim, InconclusiveError, dims, eval_shape, register_rule, spec_of
from shapespec import ShapeDtypeStruct as S

B, T = dims("B T")


def shapes(fn, *args, **kwargs):
    return eval_shape(fn, *args, backend="jax", **kwargs)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, 1:],
        lambda x: jnp.concatenate([x, x], 1).reshape(-1),
        lambda x: x[:, ::2].T @ x,
        lambda x: x[:, :5],
        lambda x: jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8))),
        lambda x: jnp.arange(x.size) / x.shape[0],
        lambda x: jax.vmap(jnp.outer)(x, x),
        lambda x: x.reshape(len(x), 1, -1),
        lambda x: x[:, : min(x.shape[1], 4)],
        lambda x: jnp.zeros(max(x.shape) + max(1, 2) + len([x])),
        lambda x: x.astype(jnp.bfloat16) / math.sqrt(x.shape[1]),
        lambda x: x.astype(jnp.float16) * math.log(len(x)) * math.log2(8),
    ],
)
def test_named_results_hold_for_real_sizes(fn):
    result = shapes(fn, S((B, T), "float32"))
    for b, t in [(1, 1), (3, 8), (2, 13)]:
        sizes = [size.subs(B=b, T=t) if isinstance(size, Dim) else size for size in result.shape]
        assert S(sizes, result.dtype) == spec_of(jax.eval_shape(fn, S((b, t), "float32")))


@pytest.mark.parametrize(
    "size",
    [
        2 * B * T + 1,
        T // 2 + T * T,
        T.min(4),
        T.ceil_div(8),
        Dim("N", min=0),
        Dim("N", min=16, max=64, multiple_of=8),
        Dim("N", min=0, multiple_of=4) + B,
    ],
    ids=str,
)
def test_dims_come_back_as_they_went_in(size):
    assert shapes(lambda x: x + 1, S((size,), "int32")) == S((size,), "int32")


def test_trees_and_plain_arguments():
    def fn(batch, rows, *, mode):
        return {"z": jnp.zeros((rows, batch["n"])), "a": (batch["x"].shape[1] - 1, mode, None)}

    result = shapes(fn, {"x": S((2, "T"), "int32"), "n": 3}, B, mode="train")
    assert list(result.items()) == [("z", S((B, 3), "float32")), ("a", (T - 1, "train", None))]


def test_flax_init_and_apply():
    model = nn.Sequential([nn.Embed(2**20, 2**12), nn.MultiHeadDotProductAttention(8), nn.Dense(5)])
    ids = S((B, T), "int32")
    params = eval_shape(model.init, jax.random.key(0), ids)
    assert params["params"]["layers_0"]["embedding"] == S((2**20, 2**12), "float32")
    assert eval_shape(model.init, spec_of(jax.random.key(0)), ids) == params
    assert eval_shape(model.apply, params, ids) == S((B, T, 5), "float32")


def test_an_nnx_module_keeps_its_state():
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    x = S((B, 3), "float32")
    assert eval_shape(model, x) == shapes(lambda m, x: m(x), model, x) == x
    assert np.asarray(model.layers[0].mean[...]).tolist() == [0, 0, 0]


def test_narrowing_is_surfaced():
    with pytest.warns(UserWarning, match=r'args\[0\]\["ids"\] is int64\[B\].*int32'):
        assert shapes(lambda b: b["ids"], {"ids": S((B,), "int64")}) == S((B,), "int32")


def test_divisibility_and_bounds_decide():
    def blocks(x):
        return x.reshape(-1, 8)

    def branch(x):
        return x[:4] if x.shape[0] > 4 else x

    N = Dim("N", multiple_of=8)
    assert shapes(blocks, S((N,), "int32")).shape == (N // 8, 8)
    assert shapes(branch, S((Dim("N", min=5),), "int32")).shape == (4,)
    with pytest.raises(InconclusiveError, match="multiple_of"):
        shapes(blocks, S((T,), "int32"))
    with pytest.raises(InconclusiveError, match="min=5"):
        shapes(branch, S((T,), "int32"))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[0] if x.shape[0] == 1 else x,
        lambda x: x[0] if x.shape[0] != 1 else x,
        lambda x: [x[n] for n in range(x.shape[0])],
        lambda x: jnp.ones((x.shape[0] + 8) // 8) + jnp.ones(x.shape[0] // 8 + 1),
    ],
)
def test_what_jax_cannot_decide_is_neither_guessed_nor_blamed(fn):
    with pytest.raises(InconclusiveError):
        shapes(fn, S((T,), "int32"))


def test_a_real_error_stays_one():
    with pytest.raises(TypeError, match=r"incompatible shapes.*\(B,\), \(T,\)"):
        shapes(jnp.add, S((B,), "int32"), S((T,), "int32"))


def test_a_registered_rule():
    opaque = register_rule(lambda x: np.asarray(x), lambda x: S((*x.shape, 2), "float32"))
    assert shapes(lambda x: opaque(x).sum(0), S((B, T), "int32")) == S((T, 2), "float32")


def test_builtins_that_take_sizes_invent_nothing_and_are_restored():
    sqrt = math.sqrt
    with pytest.raises(InconclusiveError):
        shapes(lambda x: x[: int(math.sqrt(len(x)))], S((B,), "float32"))
    assert math.sqrt is sqrt and "len" not in globals()
