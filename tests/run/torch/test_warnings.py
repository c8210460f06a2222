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


def attend(kind, mask):
    heads = computed(2, 2, 4, 8)
    if kind == "fused":
        F.scaled_dot_product_attention(heads, heads, heads, mask)
    elif kind == "module":
        nn.MultiheadAttention(8, 2).cuda()(*[computed(4, 2, 8)] * 3, attn_mask=mask)
    else:
        (heads @ heads.mT + mask).softmax(-1)


@pytest.mark.parametrize("kind", ["fused", "module", "by hand"])
def test_float_masks(kind):
    def visible():
        return torch.ones(4, 4).tril().cuda()

    assert only_finding(lambda: attend(kind, visible())).code == "float-mask"
    clean(lambda: attend(kind, visible().log()))
    clean(lambda: attend(kind, visible() * torch.rand(4, 4).cuda()))


def language_model(shifts, attention=None):
    stream = torch.randint(50, (4, 12)).cuda()
    hidden = nn.Embedding(50, 8).cuda()(stream[:, :8])
    if attention:
        hidden = F.scaled_dot_product_attention(*[hidden] * 3, is_causal=attention == "causal")
    for shift in shifts:
        logits = nn.Linear(8, 50).cuda()(hidden)
        F.cross_entropy(logits.flatten(0, 1), stream[:, shift : shift + 8].flatten())


@pytest.mark.parametrize(("shift", "attention"), [(0, None), (0, "causal"), (2, "causal")])
def test_wrong_label_shifts(shift, attention):
    assert only_finding(lambda: language_model([shift], attention)).code == "label-shift"


@pytest.mark.parametrize(("shifts", "attention"), [([1], "causal"), ([2, 1], None), ([0], "full")])
def test_next_token_multi_token_and_autoencoder_losses_stay_quiet(shifts, attention):
    clean(lambda: language_model(shifts, attention))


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
