import os
from pathlib import Path

import pytest

from tests.run.isolation import servers
from tests.run.isolation.running import LEVELS, require


@pytest.fixture(params=LEVELS)
def level(request):
    require(request.param)
    return request.param


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working directory, and caches that are not the user's."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def web():
    with servers.web() as server:
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return servers.make_certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture
def secure(certificate):
    with servers.web(certificate) as server:
        yield server


@pytest.fixture
def kernel():
    """Asked of the machine, so that a guard that is broken can't skip its own tests."""
    actions = Path("/proc/sys/kernel/seccomp/actions_avail")
    if not actions.exists() or "user_notif" not in actions.read_text():
        pytest.skip("this kernel can't confine programs")
