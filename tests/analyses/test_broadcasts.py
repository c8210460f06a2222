import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.run.torch.helpers import clean, computed, only_finding

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def flat():
    return torch.randn(8).cuda()


def column():
    return torch.randn(8, 1).cuda()


@pytest.mark.parametrize(
    "job",
    [
        lambda: F.mse_loss(computed(8), column()),
        lambda: nn.SmoothL1Loss()(computed(8, 1), flat()),
        lambda: ((computed(8, 1) - flat()) ** 2).mean(),
        lambda: (column() - computed(8)).abs().sum(),
        lambda: -(computed(8) * column()).mean(),
    ],
)
def test_broadcast_losses(job):
    assert only_finding(job).code == "loss-broadcast"


def pairwise_from_an_earlier_line():
    left = computed(8)[:, None]
    (left - flat()).square().mean()


@pytest.mark.parametrize(
    "job",
    [
        lambda: F.mse_loss(computed(8, 1), column()),
        lambda: (computed(8)[:, None] - flat()).square().mean(),
        lambda: (computed(8).unsqueeze(1) - computed(8)).relu().mean(),
        lambda: (computed(8).view(-1, 1) * flat()).sum(),
        lambda: (computed(8, 1) - flat()).abs().min(1).values.mean(),
        lambda: (computed(8, 8) * column()).mean(),
        lambda: (computed(1) - torch.ones(1, 1).cuda()).mean(),
        pairwise_from_an_earlier_line,
    ],
)
def test_intended_broadcasts_stay_quiet(job):
    clean(job)


def test_a_warning_is_silenced_on_its_line():
    def job(code):
        if code == "its own":
            F.mse_loss(computed(8), column())  # shapespec: ignore[loss-broadcast]
        else:
            F.mse_loss(computed(8), column())  # shapespec: ignore[float-mask]

    clean(lambda: job("its own"))
    assert only_finding(lambda: job("another")).code == "loss-broadcast"


def test_a_warning_is_silenced_in_pyproject(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.shapespec]\nignore = ["loss-broadcast"]')
    monkeypatch.chdir(tmp_path)
    clean(lambda: F.mse_loss(computed(8), column()))
