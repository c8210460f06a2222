import multiprocessing
import os
import resource
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "ci", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ci")

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The tests hand workers local functions, which Python 3.14's default, a fork server, can't take.
multiprocessing.set_start_method("fork", force=True)

# `pytest -m quick`: under a minute, and some of every package (test_quick_tier.py).
QUICK = (
    "analyses/test_broadcasts.py",
    "analyses/test_label_shift.py",
    "cli/test_check.py",
    "cli/test_inspect.py",
    "contracts/test_checked.py",
    "contracts/test_checking.py",
    "contracts/test_spec.py",
    "core/test_dims.py",
    "core/test_struct.py",
    "core/test_trees.py",
    "integrations/test_jax_checkpoints.py",
    "report/*.py",
    "run/isolation/test_data.py",
    "run/isolation/test_patches.py",
    "run/jax/test_devices.py",
    "run/isolation/network/test_hosts.py",
    "run/skipping/test_unreached.py",
    "run/loaders/test_spec_dataset.py",
    "run/loaders/test_trace.py",
    "run/ranks/test_ranks.py",
    "run/test_dry_run.py",
    "run/torch/replay/test_adam.py",
    "run/torch/test_compiling.py",
    "run/torch/test_isolation.py",
    "run/torch/test_sparse.py",
    "run/torch/test_values.py",
    "run/values/test_draws.py",
    "shapes/numpy/test_pipelines.py",
    "shapes/test_*.py",
    "static/test_lock.py",
    "tokens/test_formats.py",
)
# Of these slow files, only the tests whose names start so.
QUICK_PARTS = {"test_ranks.py": "test_ranks_that_fail", "test_draws.py": "test_a_scale"}
QUICK_PARTS |= {"test_data.py": "test_bad_entries", "test_compiling.py": "test_passing_the_limit"}
QUICK_FILES = {path for pattern in QUICK for path in Path(__file__).parent.glob(pattern)}


@pytest.fixture
def too_long_to_run_whole(monkeypatch):
    """For the tests of jumps and shortened epochs, whose small jobs stand for long ones."""
    for budget in ("SHORT_JOB", "LONG_JOB", "UNKNOWN_JOB"):
        monkeypatch.setattr(f"shapespec.run.driver.reruns.{budget}", 0)


@pytest.fixture
def faults_in_axes_raise(monkeypatch):
    monkeypatch.setattr("shapespec.run.axes.safety.never_failing.raises", True)


@pytest.fixture
def few_files():
    """A process may open 1,024 files, as on most machines."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def pytest_ignore_collect(collection_path, config):
    """Importing the other files, and their libraries, would take much of the minute."""
    if config.option.markexpr == "quick" and collection_path.is_file():
        return collection_path not in QUICK_FILES or None
    return None


def pytest_itemcollected(item):
    if item.path in QUICK_FILES and item.name.startswith(QUICK_PARTS.get(item.path.name, "")):
        item.add_marker("quick")


def pytest_collection_finish():
    """Before a test compiles: on a CUDA build that makes up a GPU, and then no rank can fork."""
    if "torch" in sys.modules:
        from shapespec.run.torch.training.steps import start_autograd_without_threads

        start_autograd_without_threads()
