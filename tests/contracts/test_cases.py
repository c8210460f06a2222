"""Two faults that no operation rejects, so that only a contract can catch them."""

import textwrap
from pathlib import Path

import pytest

from shapespec.tracing.scripts import run_script
from tests.tracing.static.projects import marked_line

CASES = Path(__file__).parents[1] / "cases"
# The line after which one `check` is added, and that check.
CONTRACTS = {
    "sequence_parallel_drops_remainder": (
        "gathered = ",
        'check([hidden, gathered], ["float[B, T, D]", "float[B, T, D]"])',
    ),
    "token_ids_wrap_in_uint16": ("packed = ", 'check(packed, "int[N, T] in 0..V-1", V=VOCAB)'),
}


@pytest.fixture(params=CONTRACTS)
def script(request, tmp_path):
    anchor, contract = CONTRACTS[request.param]
    lines = ["from shapespec import check"]
    for line in (CASES / f"{request.param}.py").read_text().splitlines():
        lines.append(line)
        if line.strip().startswith(anchor):
            lines.append(textwrap.indent(f"{contract}  # CONTRACT", line[: line.index(anchor)]))
    (tmp_path / "case.py").write_text("\n".join(lines))
    return tmp_path / "case.py"


def test_a_dry_run_finds_the_fault_on_the_line_of_the_contract(script):
    (finding,) = run_script(f"{script}:faulty").findings
    assert (finding.code, finding.line) == ("contract", marked_line(script, "# CONTRACT"))


def test_the_fixed_twin_passes(script):
    report = run_script(f"{script}:fixed")
    assert (report.status, report.findings) == ("ok", [])
