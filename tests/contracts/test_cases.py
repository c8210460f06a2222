"""Contracts in a dry run, and two faults that only a contract can catch."""

import textwrap
from pathlib import Path
from typing import Annotated

import pytest
import torch

from shapespec import Spec, check, dry_run
from shapespec.run.driver.scripts import run_script
from tests.static.projects import marked_line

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


def test_a_dry_run_checks_devices_and_passes_unknown_values():
    def train():
        check(torch.zeros(2, 3, device="cuda").long(), "int64[B, T] in 0..0 on cuda:0")
        scores = torch.nn.Linear(3, 9).cuda()(torch.zeros(2, 3, device="cuda"))
        check(scores, "float[B, V] in 5..6")
        check([scores.mean().item(), scores.argmax().item()], ["float[] in 5..6", "int[] in 5..6"])
        check(scores, Annotated[torch.Tensor, Spec("float[B, V] on cpu")])

    (finding,) = dry_run(train).findings
    assert (finding.code, "it is on cuda:0" in finding.message) == ("contract", True)
