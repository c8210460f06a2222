import json

import pytest

from shapespec.core.errors import UsageError
from tests.static.projects import check_in, marked_line, write

DATA = """
    import torch
    from torch.utils.data import DataLoader

    def make_loader():
        rows = [{{"position_ids": torch.arange({length}), "name": "a"}}] * {rows}
        return DataLoader(rows, batch_size={batch_size})
"""
TRAIN = """
    import sys
    import torch
    from data import make_loader

    embed = torch.nn.Embedding(int(sys.argv[1]), 4).cuda()
    train_loader = make_loader()
    for batch in train_loader:
        embed(batch["position_ids"].cuda()).sum().backward()  # FAULT
"""
LOADER = '[tool.shapespec.loaders]\ntrain = "data.py:make_loader"\n'
SCRIPT = '[tool.shapespec.scripts]\npretrain = "train.py 64"\n'


def data(length=32, rows=8, batch_size=4):
    return {"data.py": DATA.format(length=length, rows=rows, batch_size=batch_size)}


@pytest.fixture
def project(tmp_path):
    write(tmp_path, {**data(), "train.py": TRAIN, "pyproject.toml": LOADER})
    return tmp_path


def locked(project):
    return json.loads((project / "shapespec.lock").read_text())["batches"]


def test_update_then_check_then_drift(project):
    (missing,) = check_in(project).findings
    assert (missing.code, "--update" in missing.help) == ("lock-drift", True)
    assert not (project / "shapespec.lock").exists()

    assert check_in(project, update=True).status == "ok"
    assert locked(project) == {
        "loader train": {"name": "list[str]", "position_ids": "int64[4, 32]"}
    }
    assert check_in(project).summary == "1 checked, 0 failed, 0 skipped"

    write(project, data(length=64))
    (drift,) = check_in(project).findings
    assert drift.notes == ("position_ids: int64[4, 32] -> int64[4, 64]",)
    assert (drift.file, drift.line) == (str(project / "shapespec.lock"), 4)
    assert locked(project)["loader train"]["position_ids"] == "int64[4, 32]"


def test_more_data_is_no_drift_but_another_batch_size_is(project):
    write(project, data(rows=9))
    check_in(project, update=True)
    write(project, data(rows=14))
    assert check_in(project).status == "ok"
    write(project, data(rows=14, batch_size=8))
    (drift,) = check_in(project).findings
    assert drift.notes == ("position_ids: int64[B<=4, 32] -> int64[B<=8, 32]",)


def test_a_script_is_dry_run_and_its_loaders_are_locked(project):
    write(project, {"pyproject.toml": SCRIPT})
    assert check_in(project, update=True).status == "ok"
    assert list(locked(project)) == ["script pretrain / train_loader"]
    write(
        project,
        {"train.py": "# A new first line moves all others.\n" + (project / "train.py").read_text()},
    )
    assert check_in(project).status == "ok"

    before = locked(project)
    write(project, data(length=65))
    (fault,) = check_in(project, update=True).findings
    assert (fault.code, fault.line) == ("index-range", marked_line(project / "train.py"))
    assert locked(project) == before


def test_a_pipeline_that_was_removed(project):
    check_in(project, update=True)
    write(project, {"pyproject.toml": LOADER.replace("train =", "other =")})
    assert "no longer traced" in check_in(project).findings[-1].message
    check_in(project, update=True)
    assert list(locked(project)) == ["loader other"]


def test_paths_select_pipelines(project):
    assert check_in(project, "data.py").failed == 1
    assert check_in(project, "train.py").status == "inconclusive"


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize("text", ["{", '{"version": 2}'])
def test_a_bad_lock_is_left_untouched(project, text, update):
    (project / "shapespec.lock").write_text(text)
    with pytest.raises(UsageError, match="lock file"):
        check_in(project, update=update)
    assert (project / "shapespec.lock").read_text() == text


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("data:make_lodaer", "did you mean 'make_loader'"),
        ("dta.py:make_loader", "no file"),
        ("dta.sub:make_loader", "no module 'dta.sub'"),
    ],
)
def test_a_target_that_does_not_exist(project, target, words):
    write(project, {"pyproject.toml": f'[tool.shapespec]\nloaders = ["{target}"]'})
    with pytest.raises(UsageError, match=words):
        check_in(project)


def test_a_loader_that_cannot_be_built(project):
    write(project, {"data.py": "def make_loader():\n    return open('missing.bin')\n"})
    (finding,) = check_in(project, update=True).findings
    assert (finding.code, finding.line) == ("exception", 2)
    assert not (project / "shapespec.lock").exists()


def test_update_needs_a_pipeline(tmp_path):
    write(tmp_path, {"pyproject.toml": ""})
    with pytest.raises(UsageError, match="nothing to lock"):
        check_in(tmp_path, update=True)


def test_a_script_without_a_main_guard_is_dry_run_and_not_imported(project):
    contract = "from shapespec import Spec\ndef step(x: Spec('int[B]')): return x\n"
    script = contract + (project / "train.py").read_text()
    write(project, {"pyproject.toml": SCRIPT, "train.py": script})
    report = check_in(project, update=True)
    assert (report.status, report.checked, report.skipped) == ("ok", 1, 1), str(report)


@pytest.mark.parametrize(
    ("odd", "now"),
    [
        ("{'x': np.zeros(4, 'float32')}", "float32[4] | float64[4]"),
        ("{'x': np.zeros((4, 1))}", "float64[4] | float64[_, _]"),
        ("{'x': None}", "float64[4] | None"),
        ("{}", "float64[4] | absent"),
    ],
)
def test_a_later_batch_of_another_kind_is_a_drift(project, odd, now):
    source = "import numpy as np\ndef make_loader(): return [{'x': np.zeros(4)}] * 3"
    write(project, {"data.py": source})
    check_in(project, update=True)
    write(project, {"data.py": f"{source} + [{odd}]"})
    (drift,) = check_in(project).findings
    assert drift.notes == (f"x: float64[4] -> {now}",)
    check_in(project, update=True)
    assert check_in(project).status == "ok"
