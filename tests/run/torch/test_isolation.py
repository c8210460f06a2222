"""A dry run leaves the process as it found it."""

import builtins
import copy
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from shapespec import dry_run
from tests.run.torch.helpers import clean, computed


def snapshot():
    owners = [torch, torch.cuda, torch.Tensor, nn.Module, nn.Parameter, torch.distributed, os]
    owners += [torch.accelerator, torch.autograd, torch._C, threading, threading.Thread, builtins]
    return {
        "attributes": [{name: id(value) for name, value in vars(o).items()} for o in owners],
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch random": torch.get_rng_state().tolist(),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            torch.is_autocast_enabled("cuda"),
        ),
        "settings": (
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_default_device(),
        ),
        "precision": torch.get_float32_matmul_precision(),
        "process": (os.getcwd(), dict(os.environ), list(sys.meta_path), sys.gettrace()),
    }


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_everything_is_restored(ending, tmp_path):
    def job(ending=ending):
        torch.manual_seed(random.seed(1) or np.random.seed(1) or 1)
        os.chdir(tmp_path)
        os.environ["SET_BY_THE_JOB"] = "1"
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
        torch.save(computed(1).detach(), "skipped.pt")
        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("high")
        with torch.autocast("cuda"):
            computed(2, 2) @ computed(2, 2)
            if ending:
                raise ending

    dry_run(lambda: job(None))  # torch's lazy imports add attributes for good
    before = snapshot()
    try:
        assert dry_run(job).status == ("failed" if ending else "ok")
    except KeyboardInterrupt:
        assert ending is KeyboardInterrupt
    assert snapshot() == before


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_and_optimizer_from_before_are_untouched(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())

    def step(device):
        model.to(device)
        optimizer.zero_grad()
        model(torch.randn(4, 3, device=device)).sum().backward()
        optimizer.step()

    def state():
        return [
            model.state_dict(),
            optimizer.state_dict()["state"],
            [p.grad for p in model.parameters()],
        ]

    if device == "cpu":  # a real GPU run, too, would refuse optimizer state left on the host
        step("cpu")
    before = copy.deepcopy(state())
    assert clean(lambda: step(device)).steps == 1
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert type(model[0].weight) is nn.Parameter and model[2].weight is model[0].weight
    step("cpu")
    assert not torch.equal(model[0].weight, before[0]["0.weight"])


def test_a_hand_trained_tensor_from_before_is_untouched():
    weight = torch.ones(3, requires_grad=True)

    def job():
        (weight * 2).sum().backward()
        with torch.no_grad():
            weight.sub_(weight.grad)

    clean(job)
    assert weight.tolist() == [1, 1, 1] and weight.grad is None
    assert clean(lambda: weight.detach().nonzero()).assumptions == []


def test_a_thread_that_outlives_the_run_computes_for_real():
    with ThreadPoolExecutor(1) as pool:
        clean(lambda: pool.submit(computed, 2).result())
        assert pool.submit(lambda: nn.Linear(2, 2)(torch.ones(2)).detach().numpy()).result().any()
