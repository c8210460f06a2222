"""Many functions are checked on several cores, with the same report."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs fork and two cores"
)

HEAD = "import os, numpy as np\nfrom jaxtyping import Float\nX = Float[np.ndarray, 'b t']\n"


def check(folder, functions, *, one_core=False, settings=""):
    plain = [f"def f{n}(x: X) -> X:\n    return x{'.T' * (n % 7 == 3)}\n" for n in range(45)]
    (folder / "many.py").write_text(HEAD + "".join([plain[0], *functions, *plain[1:]]))
    (folder / "pyproject.toml").write_text(settings)
    (folder / "r.json").write_text("{}")
    only = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] * one_core
    done = subprocess.run(
        [*only, sys.executable, "-m", "shapespec", "check", "--json", "r.json"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    return done, json.loads((folder / "r.json").read_text())


def test_the_report_is_that_of_one_core(tmp_path):
    extra = [
        "def needs(x: X, size: str):\n    return size.upper()\n",
        *(f"def where{n}(x: X):\n    print('in', os.getpid())\n" for n in range(2)),
    ]
    alone, expected = check(tmp_path, extra, one_core=True)
    shared, report = check(tmp_path, extra)
    assert (report["checked"], report["failed"], report["skipped"]) == (41, 6, 1)
    assert [report[key] for key in ("checks", "findings")] == [
        expected[key] for key in ("checks", "findings")
    ]
    printed = [(done.stdout + done.stderr).splitlines() for done in (alone, shared)]
    assert [len({line for line in lines if line[:3] == "in "}) for lines in printed] == [1, 2]
    assert 'size = "..."' in shared.stdout


def test_the_work_of_a_worker_that_dies_is_done_again(tmp_path):
    dies = "PID = os.getpid()\ndef dies(x: X):\n    if os.getpid() != PID:\n        os.abort()\n"
    _, report = check(tmp_path, [dies])
    assert (report["checked"], report["failed"]) == (40, 6)


def test_a_bad_setting_that_a_worker_meets_is_an_error(tmp_path):
    settings = '[tool.shapespec.given]\ncfg = { factory = "no.py:such" }'
    done, _ = check(tmp_path, ["def needs(x: X, cfg):\n    return x\n"], settings=settings)
    assert done.returncode == 2
    assert "no.py" in done.stderr and "Traceback" not in done.stderr
