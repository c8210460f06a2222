import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.run.torch.helpers import clean, only_finding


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
