"""A job compares two computations before it trains. Real torch says how each comparison ends."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.run.torch.helpers import clean

COMPARISONS = {
    "allclose": lambda a, b: torch.allclose(a, b, atol=0.1),
    "largest difference": lambda a, b: (a - b).abs().max().item() < 0.1,
    "numpy": lambda a, b: np.allclose(a.cpu().numpy(), b.cpu().numpy(), atol=0.1),
    "mean square": lambda a, b: F.mse_loss(a, b).item() < 1e-3,
}


def like_real_torch(job):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        expected = job("cpu")
    found = []
    clean(lambda: found.append(torch.no_grad()(job)("cuda")))
    assert found[-1] == expected
    return expected


@pytest.mark.parametrize("name", COMPARISONS)
def test_the_same_computation_agrees_with_itself_and_no_other_does(name):
    def job(device):
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Linear(70, 70)
        model = nn.Sequential(*layers).to(device)
        images, others = torch.randn(2, 2, 3, 72, 72).to(device)
        full = model(images)
        with torch.autocast(device, torch.bfloat16):
            mixed = model(images)
        half = copy.deepcopy(model).bfloat16()(images.bfloat16())
        results = mixed, half, model(images.clone()), model(others * 2), F.dropout(full)
        return [bool(COMPARISONS[name](full, each.float())) for each in results]

    assert like_real_torch(job) == [True, True, True, False, False]


def test_both_runs_select_the_same_detections():
    def job(device):
        head, found = nn.Linear(8, 5).to(device), []
        for enabled in (False, True):
            with torch.autocast(device, torch.bfloat16, enabled):
                boxes = head(torch.arange(160.0, device=device).view(20, 8).sin())
            found.append(boxes[boxes[:, 4] > 0].float())
        return found[0].shape == found[1].shape and torch.allclose(*found, atol=0.5)

    assert like_real_torch(job)


def test_rounding_does_not_change_which_drawn_scores_are_the_best():
    def job():
        head, features, found = nn.Linear(8, 5).cuda(), torch.randn(4000, 8).cuda(), []
        for enabled in (False, True):
            with torch.no_grad(), torch.autocast("cuda", enabled=enabled):
                boxes = head(features).sigmoid()
                boxes = boxes[boxes[:, 4].topk(300).indices]
            found.append(boxes[boxes[:, 0] > 0.25] * 1000)
        print(
            found[0].shape == found[1].shape
            and torch.allclose(found[0], found[1].float(), atol=0.5),
            file=out,
        )

    out = io.StringIO()
    clean(job)
    assert out.getvalue().split()[0] == "True"


def test_a_fused_attention_agrees_with_one_that_is_written_out():
    def job(device):
        q, k, v = nn.Linear(8, 24).to(device)(torch.randn(2, 1, 5, 8).to(device)).chunk(3, -1)
        written_out = (q @ k.mT / 8**0.5).softmax(-1) @ v
        return torch.allclose(F.scaled_dot_product_attention(q, k, v), written_out, atol=1e-4)

    assert like_real_torch(job)


def test_a_job_that_insists_on_a_difference_gets_it():
    def job(device):
        inputs = torch.randn(4, 8).to(device)
        assert not torch.allclose(*(nn.Linear(8, 8).to(device)(inputs) for _ in range(2)))

    like_real_torch(job)
