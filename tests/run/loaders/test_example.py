import runpy
import sys
from pathlib import Path

import pytest

from shapespec import dry_run

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "loader_last_batch.py"


@pytest.mark.parametrize(("flags", "status"), [([], "failed"), (["--drop-last"], "ok")])
def test_the_example_dies_on_its_last_batch(flags, status, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *flags])
    report = dry_run(runpy.run_path(str(EXAMPLE))["main"])
    assert report.status == status
    assert all("batch 125000 of train_loader" in str(finding) for finding in report.findings)
