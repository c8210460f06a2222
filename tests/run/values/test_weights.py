"""What a job makes of its weights, or writes into them, holds for the drawn values too.

Each job runs on real torch first, which shows that its checks are true of any real model.
"""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, MultivariateNormal
from torch.nn.utils import prune

from tests.run.torch.helpers import clean, only_finding


def holds(job):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        job("cpu")
    for device in ("cpu", "cuda"):
        assert clean(lambda device=device: job(device)).status == "ok"


def inside(middle):
    return lambda root, scale: root @ middle(scale) @ root.T


COVARIANCES = {
    "outer": lambda root, scale: root @ root.T,
    "inner": lambda root, scale: root.T.mm(root),
    "triangle": lambda root, scale: root.tril() @ root.tril().T,
    "linear": lambda root, scale: F.linear(root, root),
    "einsum": lambda root, scale: torch.einsum("ik,jk->ij", root, root),
    "low rank": lambda root, scale: root[:, :2] @ root[:, :2].T + scale.exp().diag(),
    "scaled": lambda root, scale: (root * F.softplus(scale)) @ root.T,
    "batch": lambda root, scale: (root.expand(2, 4, 4) @ root.expand(2, 4, 4).mT)[1],
    "around a diagonal": inside(lambda scale: torch.diag(scale**2)),
    "around a constant": inside(lambda scale: torch.eye(4, device=scale.device) + 0.5),
    "around a product": inside(lambda scale: scale[:, None] @ scale[None]),
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_a_covariance_that_is_built_from_weights_is_positive_definite(name):
    def job(device):
        root = nn.Parameter(torch.randn(4, 4, device=device))
        scale = nn.Parameter(torch.randn(4, device=device))
        optimizer = torch.optim.Adam([root, scale])
        for _ in range(3):
            covariance = COVARIANCES[name](root, scale) + 0.1 * torch.eye(4, device=device)
            normal = MultivariateNormal(scale, covariance, validate_args=True)
            optimizer.zero_grad()
            normal.log_prob(torch.ones(4, device=device)).backward()
            optimizer.step()
        np.linalg.cholesky(covariance.detach().cpu().numpy())

    holds(job)


@pytest.mark.parametrize("role", ["scale_tril", "covariance_matrix"])
def test_a_matrix_that_starts_as_the_identity_is_valid_as_it_is(role):
    def job(device):
        matrices = nn.ParameterList([0.5 * torch.eye(3)]).to(device)
        mean = torch.zeros(3, device=device)
        MultivariateNormal(mean, **{role: matrices[0]}, validate_args=True).sample()

    holds(job)


def test_a_product_of_two_free_weights_is_still_no_covariance():
    def job():
        left, right = (nn.Parameter(torch.randn(4, 4).cuda()) for _ in range(2))
        MultivariateNormal(left[0], left @ right.T, validate_args=True)

    assert "PositiveDefinite" in only_finding(job).message


def test_probabilities_stay_so_through_a_learnt_transition():
    def job(device):
        start, moves = (nn.Parameter(torch.randn(n, 5, device=device)) for n in (1, 5))
        state = start.softmax(1) @ moves.softmax(1) @ moves.softmax(1)
        Categorical(probs=state, validate_args=True)
        assert abs(state.sum().item() - 1) < 1e-4 and start[0] @ start[0] >= 0

    holds(job)


def small(weight):
    return weight.abs() <= weight.abs().median()


def by_torch(layer):
    prune.l1_unstructured(layer, "weight", amount=0.5)
    prune.remove(layer, "weight")


def in_rounds(layer):
    first = layer.weight.detach().clone()
    for amount in (64, 64):
        prune.global_unstructured([(layer, "weight")], prune.L1Unstructured, amount=amount)
        layer.weight_orig.copy_(first)
    prune.remove(layer, "weight")


def through_numpy(layer):
    weight = layer.weight.detach().cpu().numpy()
    weight = np.where(abs(weight) > np.median(abs(weight)), weight, 0)
    layer.weight.data = torch.from_numpy(weight).to(layer.weight.device)


def through_a_state_dict(layer):
    state = layer.state_dict()
    layer.load_state_dict({**state, "weight": state["weight"] * ~small(state["weight"])})


PRUNINGS = {
    "torch": by_torch,
    "rounds": in_rounds,
    "numpy": through_numpy,
    "state dict": through_a_state_dict,
    "mask": lambda layer: layer.weight.mul_(~small(layer.weight)),
    "fill": lambda layer: layer.weight.data.masked_fill_(small(layer.weight), 0),
    "index": lambda layer: layer.weight.__setitem__(small(layer.weight), 0),
    "rows": lambda layer: layer.weight[:8].zero_(),
    "data": lambda layer: setattr(layer.weight, "data", layer.weight * ~small(layer.weight)),
    "new": lambda layer: setattr(
        layer, "weight", nn.Parameter(layer.weight * ~small(layer.weight))
    ),
}


def trained(device):
    layer = nn.Linear(16, 16).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        layer(torch.randn(4, 16, device=device)).square().sum().backward()
        optimizer.step()

    step()
    return layer, step


@pytest.mark.parametrize("name", PRUNINGS)
def test_a_pruned_weight_has_its_zeros(name):
    def job(device):
        layer, _ = trained(device)
        with torch.no_grad():
            PRUNINGS[name](layer)
        assert int((layer.weight == 0).sum()) == 128
        assert np.count_nonzero(layer.cpu().weight.detach().numpy()) == 128

    holds(job)


def test_a_limit_holds_until_the_next_update():
    def job(device):
        layer, step = trained(device)
        for _ in range(3):
            layer.weight.data.clamp_(-0.01, 0.01)
            assert (layer.weight.abs() <= 0.01).all()
            step()
            assert (layer.weight.abs() > 0.01).any()

    holds(job)


def test_a_copy_of_a_model_has_the_same_weights():
    def job(device):
        (layer, _), target = trained(device), nn.Linear(16, 16).to(device)
        target.load_state_dict(layer.state_dict())
        assert (target.weight == layer.weight).all()

    holds(job)


def written(device):
    layer = nn.Linear(16, 1, bias=False).requires_grad_(False)
    layer.weight.data[:] = nn.Parameter(torch.arange(16.0)[None])
    return layer.to(device).weight


def frozen_later(device):
    layer = nn.ParameterList([torch.arange(16.0)[None]]).to(device)
    return layer.requires_grad_(False)[0]


def averaged(device):
    weight = written(device)
    average = copy.deepcopy(weight)
    for _ in range(60):
        average *= 0.9
        average += 0.1 * weight
        torch._foreach_lerp_([average, torch.ones(2, device=device)], [weight, weight[0, :2]], 0.1)
    return average


def saved(device):
    torch.save(written(device), file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


BINS = {
    "saved": saved,
    "written": written,
    "made frozen": lambda device: nn.Parameter(torch.arange(16.0, device=device)[None], False),
    "frozen later": frozen_later,
    "buffer": lambda device: torch.arange(16.0, device=device)[None],
    "moving average": averaged,
}


@pytest.mark.parametrize("name", BINS)
def test_a_weight_that_the_job_has_set_is_computed_with(name):
    def job(device):
        bins, (layer, _) = BINS[name](device), trained(device)
        chances = layer(torch.randn(50, 16, device=device)).softmax(1).detach()
        expected = (chances * torch.arange(16.0, device=device)).sum(1)
        with torch.autocast(device, torch.bfloat16):
            means = F.linear(chances, bins), F.conv1d(chances[..., None], bins[..., None])
        for mean in means:
            assert ((mean.flatten() - expected).abs() < 0.2).all()

    holds(job)


def test_a_head_that_starts_at_zero_gives_zeros_until_it_is_trained():
    def job(device):
        head = nn.Linear(16, 4, bias=False).to(device)
        model = nn.Sequential(*[nn.Linear(16, 16) for _ in range(6)], head).to(device)
        nn.init.zeros_(head.weight)
        inputs = torch.randn(4, 16, device=device)
        with torch.no_grad():
            assert not any(model(inputs).any() for _ in range(10))
        model(inputs).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with torch.no_grad():
            assert model(inputs).any()

    holds(job)
