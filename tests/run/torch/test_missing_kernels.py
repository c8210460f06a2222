"""Operators without a meta kernel give what real torch does, where no real kernel can be asked."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

from shapespec.run.torch.engine import dispatch, planning
from tests.run.torch.helpers import assert_agrees


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(planning, "MAX_PROBED", 0)
    monkeypatch.setattr(planning, "MAX_CONFIRMED", 0)
    monkeypatch.setattr(dispatch, "_plans", {})


def ones(x, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=x.device)


def learnt(x, size):
    return ones(x, size).requires_grad_()


CALLS = {
    "gamma": lambda x: D.Gamma(x.exp(), 1.0).rsample(),
    "beta": lambda x: D.Beta(x.exp(), x.exp()).rsample(),
    "binomial": lambda x: D.Binomial(5, logits=x).sample() * x,
    "margin": lambda x: F.multi_margin_loss(x, ones(x, 6, dtype=torch.int64)),
    "pool": lambda x: F.fractional_max_pool3d(x.view(1, 3, 4, 4), 2, output_size=1),
    "quantized": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
    "quantized by tensors": lambda x: torch.fake_quantize_per_tensor_affine(
        x, ones(x), ones(x, dtype=torch.int32), 0, 255
    ),
    "quantized by channel": lambda x: torch.fake_quantize_per_channel_affine(
        x, ones(x, 6), ones(x, 6, dtype=torch.int32), 0, 0, 255
    ),
    "learnt scale": lambda x: torch._fake_quantize_learnable_per_tensor_affine(
        x, learnt(x, 1), learnt(x, 1), 0, 255
    ),
    "learnt scales": lambda x: torch._fake_quantize_learnable_per_channel_affine(
        x, learnt(x, 8), learnt(x, 8), 1, 0, 255
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(name):
    def case(device):
        x = torch.nn.Linear(8, 6).to(device).weight
        result = CALLS[name](x)
        result.sum().backward()
        return result, x.grad

    assert assert_agrees(case, "cuda") is None


@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize(
    "make",
    [partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam, torch.optim.AdamW],
    ids=["sgd", "adam", "adamw"],
)
def test_fused_optimizers(make, rate):
    def case(device):
        x = torch.nn.Linear(8, 6).to(device).weight
        lr = rate(0.1)
        optimizer = make([x], lr=lr.to(device) if torch.is_tensor(lr) else lr, fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            x.sum().backward()
            optimizer.step()
        return x, list(optimizer.state[x].values())

    assert assert_agrees(case, "cuda") is None
