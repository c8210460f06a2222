"""What was in the process before a dry run, and what outlives it."""

import copy
import functools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from shapespec import InconclusiveError, dry_run
from tests.run.isolation.running import tree


def test_a_thread_from_before_stays_real():
    model = nn.Linear(4, 1)

    def serve():
        Path("served").write_text("real")
        fresh = nn.Linear(1, 1)
        return model(torch.ones(4)).item(), torch.cuda.is_available(), type(fresh.weight)

    def serve_in_another():
        with ThreadPoolExecutor(1) as inner:
            return inner.submit(serve).result()

    def job():
        nn.Linear(1, 1).cuda()
        seen.extend(pool.submit(work).result() for work in (serve, serve_in_another))
        with ThreadPoolExecutor(1) as own:
            assert own.submit(torch.cuda.is_available).result()

    with ThreadPoolExecutor(1) as pool:
        real, seen = pool.submit(serve).result(), []
        Path("served").unlink()
        assert dry_run(job, protect_files=True).status == "ok"
    assert seen == [real, real] and tree() == {"served": b"real"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_lazy_module_stays_lazy(device):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    weight = model[0].weight
    for width in (5, 6):
        report = dry_run(lambda w=width: model.to(device)(torch.ones(2, w, device=device)))
        assert report.status == "ok", str(report)
    assert type(model[0]) is nn.LazyLinear and model[0].weight is weight
    assert model[1].has_uninitialized_params()
    assert model(torch.randn(2, 64)).isfinite().all() and weight.abs().max() <= 1 / 8


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(torch.ones(4)),
        lambda model: model.bias.item(),
        lambda model: model.bias.tolist(),
        lambda model: model.bias.detach().numpy(),
        pickle.dumps,
        copy.deepcopy,
    ],
)
def test_a_tensor_that_outlives_the_run_says_so(use):
    get_model = functools.cache(lambda: nn.Linear(4, 1))
    for _ in range(2):
        assert dry_run(lambda: get_model()(torch.ones(4))).status == "ok"
    with pytest.raises(InconclusiveError, match="from a dry run"):
        use(get_model())


def test_moving_a_mask_to_the_gpu_takes_no_memory():
    code = """
import resource, sys, torch, shapespec
unit = 20 if sys.platform == "darwin" else 10
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> unit
shapespec.dry_run(lambda: torch.ones(1).cuda())
data = torch.ones(1 << 27, dtype=torch.uint8)
before = peak()
for dtype in (torch.uint8, torch.bool, torch.uint16, torch.int32):
    assert shapespec.dry_run(lambda: data.view(dtype).cuda()).status == "ok"
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 64
