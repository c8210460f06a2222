import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.run.torch.helpers import clean, computed, only_finding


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
