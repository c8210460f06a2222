import importlib
import linecache
from pathlib import Path

import pytest

from shapespec import dry_run

NEED_A_CONTRACT = {"sequence_parallel_drops_remainder", "token_ids_wrap_in_uint16"}
CASES = sorted(path.stem for path in (Path(__file__).parents[1] / "cases").glob("*.py"))


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_the_twin_is_clean(name):
    case = importlib.import_module(f"tests.cases.{name}")
    ranks = getattr(case, "WORLD_SIZE", 1)
    assert dry_run(case.fixed, ranks=ranks).findings == []
    findings = dry_run(case.faulty, ranks=ranks).findings
    assert bool(findings) == (name not in NEED_A_CONTRACT)
    if case.REAL_RUN not in ("silent", "may-raise"):
        (error,) = (finding for finding in findings if finding.severity == "error")
        assert "# FAULT" in linecache.getline(error.file, error.line)
