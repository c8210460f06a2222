import json
import subprocess
import sys
from pathlib import Path

import pytest

from shapespec.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
UNKNOWN = "import torch\nx = torch.nn.Linear(2, 2).weight\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(source, *words):
        Path("train.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        status = main(["run", *(words or ["train.py"])])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("source", "flags", "status"),
    [
        (UNKNOWN, [], 0),
        ("", [], 3),
        ("import torch\ndef main(): 1 / 0", [], 3),
        (UNKNOWN + "x.view(3)", [], 1),
        (UNKNOWN + "torch.export.export(x, ())", [], 3),
        (UNKNOWN + "(x[0] - torch.ones(2, 1)).sum()", [], 0),
        (UNKNOWN + "(x[0] - torch.ones(2, 1)).sum()", ["--strict"], 1),
        (UNKNOWN, ["--max-memory", "8B"], 1),
        ("import os; os.environ['LOCAL_RANK']", [], 3),
        ("import os; os.environ['LOCAL_RANK']", ["--ranks", "2"], 0),
    ],
)
def test_exit_statuses(run, source, flags, status):
    assert run(source, "train.py", *flags)[0] == status


def test_json_is_written_where_it_was_asked_for(run):
    source = "import os; os.chdir('..'); print('noise'); 1 / 0"
    run(source, "train.py", "--json", "report.json")
    data = json.loads(Path("report.json").read_text())
    assert (data["version"], data["status"], data["findings"][0]["line"]) == (1, "failed", 1)
    assert json.loads(run(source, "train.py", "--json", "-")[1])["findings"] == data["findings"]


@pytest.mark.parametrize(
    ("target", "name"),
    [(["train.py"], "__main__"), (["train.py:main"], "train"), (["-m", "train"], "__main__")],
)
def test_targets_get_their_arguments(run, target, name):
    source = (
        "\ufeffimport sys\r\ndef main(): print(__name__, sys.argv[1:])\r\n"
        "if __name__ == '__main__': main()\r\n"
    )
    before = list(sys.argv), list(sys.path), sys.modules["__main__"]
    status, out, _ = run(source, *target, "--steps", "2", "--", "--steps", "--", "x")
    assert status == 0 and f"{name} ['--steps', '--', 'x']" in out
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before and "train" not in sys.modules


@pytest.mark.parametrize(
    ("source", "words", "cause"),
    [
        ("", ["absent.py"], "can't read absent.py"),
        ("", ["."], "can't read ."),
        ("def broken(:", [], "train.py:1: syntax error"),
        ("x = 1".encode("utf-16"), [], "UTF-16"),
        (b"\x00\x01", [], "null bytes"),
        ("def main(): ...", ["train.py:mian"], "did you mean 'main'"),
        ("def main(config): ...", ["train.py:main"], "without arguments"),
        ("", ["-m", "no.such"], "no runnable module"),
        ("", ["--steps", "3"], "give one target"),
        ("", ["train.py", "--steps", "0"], "at least 1"),
        ("", ["train.py", "--json", "absent/report.json"], "folder does not exist"),
    ],
)
def test_bad_input_gets_one_plain_message(run, source, words, cause):
    status, out, err = run(source, *words)
    assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err


def test_a_missing_torch_gets_one_plain_message(tmp_path):
    (tmp_path / "train.py").write_text("import torch.nn as nn")
    code = (
        "import sys; sys.modules['torch'] = None; from shapespec.cli.main import main;"
        "sys.exit(main(['run', 'train.py']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr.startswith("shapespec: torch is not installed")


def test_old_files_are_kept_unless_the_user_allows(run):
    Path("log.txt").write_text("old")
    source = "import pathlib; pathlib.Path('log.txt').write_text('new')"
    assert run(source)[0] == 0 and Path("log.txt").read_text() == "old"
    run(source, "train.py", "--allow-overwrite")
    assert Path("log.txt").read_text() == "new"


def test_rules_come_from_a_file_of_their_own(run):
    Path("rules.py").write_text(
        "import shapespec; shapespec.register_rule('fused.norm', lambda x: x)"
    )
    source = UNKNOWN + "import fused; fused.norm(x).view(4)"
    assert run(source, "train.py", "--stub", "fused")[0] == 3
    assert run(source, "train.py", "--stub", "fused", "--rules", "rules.py")[0] == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "ok: "),
        (["--ranks", "2", "--steps", "3"], "ranks: ran 2 of 2"),
        (["--", "--fault"], "error[index-range]: token id 50257 is outside an embedding"),
        (["--", "--fault", "device"], "error[device-mismatch]"),
        (["--", "--fault", "last-batch"], "in batch 312 of train_loader"),
    ],
)
def test_the_readmes_example(flags, expected, capsys):
    assert main(["run", str(EXAMPLES / "train_gpt.py"), *flags]) == int("--fault" in flags)
    assert expected in capsys.readouterr().out


def test_a_fresh_process_needs_no_warm_torch():
    command = [sys.executable, "-m", "shapespec", "run", str(EXAMPLES / "train_gpt.py")]
    done = subprocess.run([*command, "--steps", "2"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('noise')", 0),
        ("os.system('echo noise'); sys.stdout.close(); os._exit(0)", 0),
        ("io.FileIO('old.txt', 'w')", 0),
    ],
)
def test_the_process_keeps_its_report_and_its_old_files(line, status, tmp_path):
    (tmp_path / "old.txt").write_text("old")
    (tmp_path / "train.py").write_text(f"import io, os, sys\n{line}")
    command = [sys.executable, "-m", "shapespec", "run", "train.py", "--json", "-"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and json.loads(done.stdout)["version"] == 1
    assert (tmp_path / "old.txt").read_text() == "old"


def test_a_script_that_exits_for_want_of_gpus_is_no_pass(run):
    source = "import sys, torch\nif torch.cuda.device_count() < 2: sys.exit()"
    assert run(source)[0] == 3
    assert run("import torch\nassert torch.cuda.device_count() >= 2")[0] == 3
