"""The oracle is torch's own CUDA autocast, which runs forward on fake CUDA tensors."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.run.torch.helpers import clean

CALLS = {
    "linear": lambda half, full: F.linear(full, full),
    "einsum": lambda half, full: torch.einsum("ij,jk", half, full),
    "softmax": lambda half, full: half.softmax(-1),
    "softmax dtype": lambda half, full: half.softmax(-1, dtype=torch.float64),
    "sum": lambda half, full: half.sum(0),
    "mean": lambda half, full: half.mean(),
    "cumsum": lambda half, full: half.cumsum(0),
    "norm": lambda half, full: half.norm(),
    "pow": lambda half, full: half**2,
    "exp": lambda half, full: half.exp(),
    "gelu": lambda half, full: F.gelu(half),
    "layer_norm": lambda half, full: F.layer_norm(half, (4,)),
    "mse": lambda half, full: F.mse_loss(half, half),
    "soft targets": lambda half, full: F.cross_entropy(half, half),
    "addcmul": lambda half, full: torch.addcmul(half, half, full),
    "addcmul half": lambda half, full: torch.addcmul(half, half, half),
    "cat": lambda half, full: torch.cat([half, half]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtypes_are_cudas(dtype):
    def dtypes():
        operands = [torch.empty(4, 4, device="cuda", dtype=kind) for kind in (dtype, torch.float32)]
        with torch.autocast("cuda", dtype):
            return {name: call(*operands).dtype for name, call in CALLS.items()}

    seen = {}
    clean(lambda: seen.update(dtypes()))
    gpu = {"is_available": lambda: True, "is_bf16_supported": lambda: True}
    no_driver = mock.patch("torch._subclasses.fake_tensor.init_gpu_context", create=True)
    with FakeTensorMode(), mock.patch.multiple(torch.cuda, **gpu), no_driver:
        expected = dtypes()
    assert seen == expected and len(set(seen.values())) == 3


def test_host_tensors_and_disabled_regions_are_left_alone():
    def job():
        host, gpu = torch.ones(2, 2), torch.ones(2, 2, device="cuda")
        with torch.autocast("cuda"):
            assert (host @ host).dtype == torch.float32
            with torch.autocast("cuda", enabled=False):
                assert (gpu @ gpu).dtype == torch.float32
            assert (gpu @ gpu).dtype == torch.float16

    clean(job)
