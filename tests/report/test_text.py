import json
import pickle

import pytest

from shapespec import Finding, Report, ShapeSpecError
from shapespec.report.command import command_line
from shapespec.report.sizes import parse_size
from shapespec.report.text import format_apart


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


@pytest.mark.parametrize(
    ("sizes", "texts"),
    [
        ((20 << 30, 16 << 30), ["20.0 GiB", "16.0 GiB"]),
        (((16 << 30) + (20 << 20), 16 << 30), ["16.02 GiB", "16.00 GiB"]),
        (((1 << 30) - 20_000, 1 << 30), ["1023.98 MiB", "1.00 GiB"]),
        (((1 << 30) + 1, 1 << 30), ["1,073,741,825 B", "1,073,741,824 B"]),
        ((2048, 2048), ["2.0 KiB", "2.0 KiB"]),
    ],
)
def test_sizes_that_differ_never_print_alike(sizes, texts):
    assert format_apart(*sizes) == texts


def test_the_command_is_told_without_its_secrets():
    line = "run t.py -- --hf-token abc wandb.api_key=abc --db pg://me:abc@host/x --seq-tokens 9 {}"
    line += " --name gpt2_small_baseline_of_may hf_" + "abc1" * 8
    assert command_line([*line.split(), "a b"]) == (
        "run t.py -- --hf-token ... wandb.api_key=... --db pg://...@host/x --seq-tokens 9 {}"
        " --name gpt2_small_baseline_of_may hf_... 'a b'"
    )


def busy_run():
    """A clean dry run that has much of everything."""
    many = [f"line {number}" for number in range(40)]
    titles = "ranks", "memory", "compile", "loaders", "held back", "late code", "not reached"
    coverage = {"steps": [[1, 20], [938, 939]], "total_steps": 939, "restarted": True}
    chosen = [{"ranks": [0, 1023], "why": "the first and the last"}]
    details = {
        "coverage": {**coverage, "parts": ["evaluation", "save", "end"], "reason": None},
        "ranks": {"world_size": 1024, "run": [0, 1, 1023], "chosen": chosen},
        "memory": {"peak_bytes": 1 << 30, "device": "cuda:0", "file": None, "line": None},
        "cost": {"step_seconds": 2.0, "unit": "step", "uses_gpu": True, "gpu": "T4"},
        "files": {"kept": many, "discarded": many},
        "held_back": many,
    }
    return Report([], many, 1 << 30, "", details, dict.fromkeys(titles, many))


def test_a_clean_run_is_short_whatever_it_holds():
    lines = str(busy_run()).splitlines()
    assert len(lines) <= 15
    assert lines[:2] == ["ranks: ran 3 of 1,024 (0-1, 1023)", "peak: 1.0 GiB on cuda:0"]
    assert "held back: line 2 (and 37 more; see -v)" in lines
    assert lines[-1] == "ok: ran 22 of 939 steps, the evaluation, the save, the end and a restart"


def test_the_verbose_text_has_the_rest():
    text = busy_run().to_text(verbose=True)
    assert text.count("line 39") == 8 and "ranks 0, 1023: the first and the last" in text
