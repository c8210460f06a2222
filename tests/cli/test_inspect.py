import json
import subprocess
import sys

import numpy as np
import pytest

from shapespec.cli.main import main
from tests.tokens.writers import SAMPLES


@pytest.fixture
def inspect(capsys):
    def run(*words):
        status = main(["inspect", *map(str, words), "--json", "-"])
        out, text = capsys.readouterr()
        report = json.loads(out) if out else {"findings": []}
        return status, report | {"codes": [f["code"] for f in report["findings"]]}, text

    return run


def test_counts_from_metadata(inspect):
    status, report, text = inspect(SAMPLES / "numpy_uint16", "--block-size", 100)
    expected = {"spec": "uint16[100]", "tokens": 500, "documents": 10, "blocks": 3, "dropped": 200}
    assert status == 0
    assert report.items() >= expected.items()
    assert "dropped     200 (40.0% of the tokens)" in text


@pytest.mark.parametrize(
    ("sample", "flags", "codes"),
    [
        ("torch_int32", [], []),
        ("torch_int32", ["--block-size", 10, "--vocab-size", 9030], []),
        ("torch_int32", ["--block-size", 100], ["dropped-tokens"]),
        ("torch_int32", ["--block-size", 200], ["no-blocks"]),
        ("numpy_uint16", [], ["token-cast"]),
        ("numpy_uint16", ["--vocab-size", 65536], ["token-cast"]),
        ("numpy_uint16", ["--vocab-size", 65537], ["token-cast", "vocab-dtype"]),
        ("megatron/int32_multimodal", ["--block-size", 10], []),
    ],
)
def test_warnings(inspect, sample, flags, codes):
    status, report, _ = inspect(SAMPLES / sample, *flags)
    assert (status, report["codes"]) == (0, codes)
    assert inspect(SAMPLES / sample, *flags, "--strict")[0] == bool(codes)


def test_the_scan_reads_the_tokens_that_blocks_drop(inspect):
    status, report, text = inspect(SAMPLES / "torch_int32", "--block-size=10", "--vocab-size=9029")
    assert (status, report["codes"]) == (1, ["token-range"])
    assert "id 9029 at offset 171" in text
    assert "chunk-0-2.bin" in text


def test_a_huge_file_is_not_read(inspect, tmp_path):
    with (tmp_path / "t.bin").open("wb") as file:
        file.truncate(2**34)
    _, report, _ = inspect(tmp_path, "--dtype", "int32", "--block-size", 1024)
    assert (report["blocks"], report["documents"]) == (2**22, None)


def test_an_empty_file(inspect, tmp_path):
    (tmp_path / "t.bin").touch()
    assert inspect(tmp_path, "--dtype=int32", "--vocab-size=5")[1]["codes"] == ["no-blocks"]


@pytest.mark.parametrize(
    ("path", "flags", "words"),
    [
        ("mixed_dtypes", [], "mixed dtypes"),
        ("records", [], "not a token dataset"),
        ("absent", [], "no such file"),
        ("README.md", [], "not a token file"),
        ("torch_int32", ["--block-size", 0], "--block-size must be at least 1"),
        ("torch_int32", ["--vocab-size", -5], "--vocab-size must be at least 1"),
        ("torch_int32", ["--dtype", "uint17"], "not a dtype"),
    ],
)
def test_unreadable_input(inspect, path, flags, words):
    status, _, text = inspect(SAMPLES / path, *flags)
    assert status == 2
    assert words in text


def test_array_files(inspect, tmp_path):
    writer = pytest.importorskip("safetensors.numpy")
    np.save(tmp_path / "a.npy", np.zeros((2, 8, 8), "uint8"))
    np.savez(tmp_path / "b.npz", **{"[red]\x1b[2J": np.zeros(3, "int32")})
    writer.save_file({"w": np.zeros((4, 2), "float16")}, tmp_path / "c.safetensors")
    (tmp_path / "training_args.bin").write_bytes(b"?")
    status, report, text = inspect(tmp_path)
    assert (status, report["codes"]) == (0, [])
    assert [a["spec"] for a in report["arrays"]] == ["uint8[2, 8, 8]", "int32[3]", "float16[4, 2]"]
    assert "w: float16[4, 2]" in text
    assert "[red]\\x1b[2J: int32[3]" in text
    assert inspect(tmp_path / "c.safetensors", "--block-size", 2)[0] == 2


def test_npy_files_as_tokens(inspect, tmp_path):
    np.save(flat := tmp_path / "flat.npy", np.zeros(12, "int32"))
    np.save(rows := tmp_path / "rows.npy", np.zeros((3, 4), "int32"))
    assert inspect(flat)[1]["spec"] == "int32[12]"
    assert inspect(rows)[1]["arrays"][0]["spec"] == "int32[3, 4]"
    assert inspect(flat, rows, "--block-size", 4)[1]["blocks"] == 6


def test_shows_progress_on_a_terminal(inspect, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "scanning tokens" in inspect(SAMPLES / "torch_int32", "--vocab-size", 9030)[2]


def test_loads_no_framework():
    code = f"""
import sys
from shapespec.cli.main import main
status = main(["inspect", {str(SAMPLES / "torch_int32")!r}, "--vocab-size", "9030"])
sys.exit(status or sorted({{"torch", "jax", "litdata"}} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "words", [["a.bin", "b.bin"], ["tokens", "tokens"], ["tokens", "./tokens"]]
)
def test_the_report_is_never_written_over_data(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    for name in words:
        (tmp_path / name).write_bytes(b"\1\2" * 8)
    assert main(["inspect", "--dtype", "uint16", "--json", *words]) == 2
    assert "holds data" in capsys.readouterr().err
    assert (tmp_path / words[0]).read_bytes() == b"\1\2" * 8
    for _ in range(2):  # an earlier report is replaced
        assert main(["inspect", "--dtype", "uint16", "--json", "out.json", words[1]]) == 0


def test_token_files_beside_arrays_are_not_passed_over_in_silence(inspect, tmp_path):
    np.save(tmp_path / "weights.npy", np.zeros(3))
    (tmp_path / "train.bin").write_bytes(b"cut")
    _, report, text = inspect(tmp_path)
    assert report["unread"] == [str(tmp_path / "train.bin")]
    assert "train.bin" in text
    assert "1 other file not read" in text
