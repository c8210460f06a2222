import pytest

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
