"""Collators that end in torch or JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import from_numpy

from shapespec import InconclusiveError, ShapeSpecError, eval_shape, spec_of
from shapespec import ShapeDtypeStruct as S
from shapespec.shapes.eval_shape import evaluate
from shapespec.shapes.evaluation import ShapeSpecWarning

IDS = S(("B", "T"), "int32")


def into_a_buffer(x):
    out = torch.zeros(2, x.shape[1] + 1, dtype=torch.long)
    out[0, :-1] = torch.from_numpy(x[0])
    return out


def changed_in_place(x):
    tensor = torch.from_numpy(x).half()
    tensor.unsqueeze_(0)
    tensor *= torch.ones(1, dtype=torch.float64)
    return tensor


CONVERSIONS = [
    lambda x: torch.from_numpy(x[:, 1:].astype(np.int64)),
    lambda x: torch.as_tensor(x, dtype=torch.float16),
    lambda x: torch.tensor(x > 0),
    lambda x: from_numpy(x),
    lambda x: torch.LongTensor(x),
    lambda x: torch.Tensor([x[0].sum().item(), 1]),
    lambda x: jax.random.normal(jax.random.key(0), x.shape),
    lambda x: torch.tensor([x.shape[0], x.shape[1]]),
    lambda x: torch.tensor([x.mean().item(), 0.5]),
    lambda x: torch.from_numpy(x).long().contiguous().numpy()[0],
    lambda x: torch.from_numpy(np.zeros((2, 3), "uint8")),
    lambda x: x[0] if isinstance(torch.from_numpy(x), torch.Tensor) else None,
    lambda x: jnp.asarray(x),
    lambda x: jax.device_put({"x": x})["x"],
    lambda x: jnp.stack([jnp.array(x, jnp.float32)] * 2)[..., 1:].at[0].set(0).sum(0) * 2,
    lambda x: jax.nn.one_hot(x, 4) + jnp.zeros((x.shape[1], 1)),
]
TORCH_OPERATIONS = [
    lambda x: torch.stack([torch.from_numpy(x)] * 2)[:, :, :-1],
    lambda x: torch.from_numpy(x).unsqueeze(0).to(torch.float32) / 255,
    lambda x: torch.arange(x.shape[1]).expand(x.shape[0], -1),
    lambda x: torch.nn.functional.pad(torch.from_numpy(x), (0, 2)).T,
    lambda x: torch.ones(1) + torch.from_numpy(x),
    lambda x: torch.utils.data.default_collate([x[0], x[0]]),
    into_a_buffer,
    changed_in_place,
]


@pytest.mark.parametrize("fn", CONVERSIONS + TORCH_OPERATIONS)
def test_the_result_is_that_of_a_real_run(fn):
    evaluation = evaluate(fn, (IDS,))
    assert evaluation.result.subs(B=3, T=5) == spec_of(fn(np.ones((3, 5), "int32")))
    assert bool(evaluation.sampled) == (fn in TORCH_OPERATIONS)


def test_torch_rejects_what_it_would_reject():
    with pytest.raises(TypeError) as caught:
        eval_shape(lambda x: torch.from_numpy(x), S((2,), "U3"))
    assert isinstance(caught.value, ShapeSpecError)
    with pytest.raises(RuntimeError):
        eval_shape(lambda x: torch.from_numpy(x) @ torch.ones(3), S((2, 3), "int32"))


def test_narrowing_by_jax_is_surfaced():
    with pytest.warns(ShapeSpecWarning, match="narrows to int32"):
        assert eval_shape(lambda x: jnp.asarray(x), S(("B",), "int64")) == S(("B",), "int32")


def test_a_jitted_function_is_not_blamed():
    with pytest.raises(InconclusiveError):
        eval_shape(lambda x: jax.jit(jnp.sum)(x), IDS)


def test_torch_is_put_back():
    before = type(torch), torch.from_numpy, type(jnp)
    eval_shape(lambda x: torch.from_numpy(x), IDS)
    assert (type(torch), torch.from_numpy, type(jnp)) == before
