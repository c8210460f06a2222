import re

import pytest

from tests.static.planted import FAULTS
from tests.static.projects import check_source, marked_line

CASES = [(framework, name) for framework, faults in FAULTS.items() for name in faults]


def twin(source, *, fixed):
    source = re.sub(r"<<(.*?)\|(.*?)>>(?!=)", r"\2" if fixed else r"\1", source)
    return re.sub(r'\ba\((".*?")\)', r"Annotated[Array, Spec(\1)]", source)


@pytest.mark.parametrize(("framework", "name"), CASES)
def test_the_fault_is_found_on_its_line(tmp_path, framework, name):
    source, words = FAULTS[framework][name]
    report = check_source(tmp_path, twin(source, fixed=False), framework)
    file = tmp_path / "model.py"
    assert [(f.severity, f.file, f.line) for f in report.findings] == [
        ("error", str(file), marked_line(file))
    ], str(report)
    assert words in report.findings[0].message


@pytest.mark.parametrize(("framework", "name"), CASES)
def test_the_corrected_twin_passes(tmp_path, framework, name):
    report = check_source(tmp_path, twin(FAULTS[framework][name][0], fixed=True), framework)
    assert (report.status, report.findings, report.skipped) == ("ok", [], 0), str(report)
