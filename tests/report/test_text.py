import json
import pickle

import pytest

from shapespec import Finding, Report, ShapeSpecError
from shapespec.report.sizes import parse_size


def test_a_finding_shows_its_source_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_bytes(b"\xef\xbb\xbfx = 1\r\n    y = f(x)\r\n")
    finding = Finding("error", "exception", "boom", str(tmp_path / "train.py"), 2, ("note",), "fix")
    assert str(finding).splitlines() == [
        "error[exception]: boom",
        "  --> train.py:2",
        "   |     y = f(x)",
        "  note",
        "  help: fix",
    ]


def test_users_text_stays_text():
    text = str(Report([Finding("error", "exception", "\x1b[2Jgone\n::error::planted ##[error]")]))
    assert "\x1b" not in text and "::error::" not in text and "##[" not in text


@pytest.mark.parametrize(
    ("findings", "status"),
    [
        ([("warning", "float-mask")], "ok"),
        ([("warning", "unknown-value")], "inconclusive"),
        ([("warning", "unknown-value"), ("error", "exception")], "failed"),
    ],
)
def test_status_and_json(findings, status):
    report = Report([Finding(*found, "text") for found in findings], details={"steps": 3})
    data = json.loads(json.dumps(pickle.loads(pickle.dumps(report)).to_dict()))
    assert data.pop("version") == 1 and data["status"] == status
    assert all(hasattr(report, key) for key in data)
    assert {"severity", "code", "message", "file", "line"} <= set(data["findings"][0])


@pytest.mark.parametrize(
    ("text", "size"),
    [("80GiB", 80 << 30), ("80 gb", 80 * 10**9), ("1.5G", 3 << 29), ("512", 512), (7, 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "0", "1e9", "8 gibs", True])
def test_bad_sizes(text):
    with pytest.raises(ShapeSpecError, match="80GiB"):
        parse_size(text)
