"""Launches of Triton, installed or supplied. `python -m tests.gpu rules` asks a real GPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from shapespec import dry_run
from tests.run.torch.helpers import clean, only_finding

LAUNCHES = {}


def expect(verdict):
    return lambda job: LAUNCHES.setdefault(job, verdict) and job


def kernel():
    global triton, tl  # Triton looks a kernel's names up in its module
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        pointers = target + offsets
        tl.store(pointers, 2 * tl.load(source + offsets))

    return double


def arrays(device="cuda"):
    return torch.ones(64, device=device), torch.zeros(64, device="cuda")


@expect("ok")
def uses_what_a_launch_returns():
    assert kernel()[(np.int64(1),)](*arrays(), BLOCK=8, num_warps=2).n_regs > 0


@expect("ok")
def warms_up_and_launches():
    compiled = kernel().warmup(*arrays(), BLOCK=8, grid=(1,))
    compiled._init_handles()
    assert compiled.metadata.shared >= 0
    compiled[(1, 1, 1)](*arrays(), 8)


@expect("ok")
def prunes_a_config():
    double, pruning = kernel(), {"early_config_prune": lambda configs, *_, **__: configs[1:]}
    configs = [triton.Config({"BLOCK": n}) for n in (1, 16, 32)]
    tuned = triton.autotune(configs, key=[], prune_configs_by=pruning)(double)
    tuned[lambda meta: (1, 70_000 // meta["BLOCK"])](*arrays())


@expect("ok")
def asks_the_driver():
    kernel()
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().backend, driver.get_current_target().arch) == ("cuda", 90)
    assert driver.utils.get_device_properties(0)["max_shared_mem"] == 232_448


@expect("ok")
def launches_no_block():
    kernel()[(0, 70_000)](*arrays(), BLOCK=8)


@expect("failed")
def launches_too_many_blocks():
    kernel()[(1, 70_000)](*arrays(), BLOCK=8)


@expect("failed")
def launches_too_many_threads():
    kernel()[(1,)](*arrays(), BLOCK=8, num_warps=64)


@expect("failed")
def misspells_an_option():
    kernel()[(1,)](*arrays(), BLOCK=8, num_wraps=8)


@expect("failed")
def divides_the_grid():
    kernel()[(64 / 8,)](*arrays(), BLOCK=8)


@expect("failed")
def leaves_an_argument_out():
    kernel()[(1,)](*arrays())


@pytest.fixture(params=[(), ("triton",)], ids=["installed", "supplied"])
def stubs(request):
    if not (request.param or find_spec("triton")):
        pytest.skip("Triton is not installed")
    return request.param


@pytest.mark.parametrize("job", LAUNCHES)
def test_the_verdict_is_that_of_a_gpu(job, stubs):
    report = dry_run(job, gpu="h100", stubs=stubs)
    assert report.status == LAUNCHES[job], str(report)
    assert ("was supplied" in report.to_text(verbose=True)) == bool(stubs)


def test_a_launch_makes_unknown_only_what_it_stores_to(stubs):
    def job(device):
        (source, target), double = arrays(device), kernel()
        tuned = triton.autotune([triton.Config({"BLOCK": 8})], key=[])(double)
        tuned[lambda meta: (8 // meta["BLOCK"],)](source, target)
        assert source.tolist() == [1] * 64 and target.tolist() != [0] * 64

    clean(lambda: job("cuda"), stubs=stubs)
    assert only_finding(lambda: job("cpu"), stubs=stubs).code == "device-mismatch"


def kernel_with_helpers():
    global read, place, write
    kernel()

    @triton.jit
    def read(table, offsets):
        return tl.load(table + offsets)

    @triton.jit
    def place(base, table, offsets):
        return base + read(table, offsets)

    @triton.jit
    def write(values, pointers):
        tl.store(pointers, values)

    @triton.jit
    def scatter(source, order, target, BLOCK: tl.constexpr):
        offsets = tl.arange(0, min(BLOCK, 8))
        write(read(source, offsets), pointers=place(target, order, offsets))

    return scatter


def test_a_helper_that_only_reads_leaves_its_arguments_known(stubs):
    def job():
        (source, target), order = arrays(), torch.arange(8, device="cuda")
        kernel_with_helpers()[(1,)](source, order, target, BLOCK=8)
        assert source.tolist() == [1] * 64 and order.tolist() == list(range(8))
        assert target.tolist() != [0] * 64

    clean(job, stubs=stubs)


def test_a_real_launch_would_find_nothing_of_ours():
    pytest.importorskip("triton")
    double = kernel()
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 16)], key=[])(double)
    clean(lambda: tuned[(1,)](*arrays()))
    assert not (tuned.cache or double.device_caches)
