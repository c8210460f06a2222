"""Training stacks as their users launch them, each without and with a planted fault."""

import json
import linecache
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def run(folder, script, *arguments, needs, ranks=1):
    if find_spec(needs) is None:
        pytest.skip(f"needs {needs}")
    shutil.copytree(Path(__file__).with_name("stacks"), folder, dirs_exist_ok=True)
    command = [sys.executable, "-m", "shapespec", "run", script, "--json", "-"]
    command += ["--ranks", str(ranks)] * (ranks > 1) + ["--", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr[-3000:]
    return json.loads(done.stdout)


JOBS = [
    ("trainer.py", "flash_attention_2", "transformers", 1),
    ("trainer.py", "flex_attention", "transformers", 1),
    ("trainer.py", "liger", "liger_kernel", 1),
    ("trainer.py", "zero3", "deepspeed", 2),
    ("tuning.py", "sft", "trl", 1),
    ("tuning.py", "dpo", "trl", 1),
    ("tuning.py", "grpo", "trl", 1),
]


@pytest.mark.parametrize(("script", "variant", "needs", "ranks"), JOBS)
def test_it_trains(script, variant, needs, ranks, tmp_path):
    report = run(tmp_path, script, variant, needs=needs, ranks=ranks)
    assert report["findings"] == [] and report["steps"] >= 3


@pytest.mark.parametrize(
    ("script", "variant", "needs", "ranks"), [JOBS[2], JOBS[6], ("zero.py", "2", "deepspeed", 2)]
)
def test_a_fault_is_found_on_its_line(script, variant, needs, ranks, tmp_path):
    found = run(tmp_path, script, variant, "fault", needs=needs, ranks=ranks)["findings"][0]
    assert found["code"] == ("dtype-mismatch" if script == "zero.py" else "index-range")
    assert "# here" in linecache.getline(found["file"], found["line"])


def test_each_stage_of_zero_takes_less_memory(tmp_path):
    reports = [run(tmp_path, "zero.py", stage, needs="deepspeed", ranks=4) for stage in "123"]
    assert [(report["findings"], report["steps"]) for report in reports] == [([], 3)] * 3
    first, second, third = (report["peak_bytes"] / (64 << 20) for report in reports)
    # Bytes a weight: 12 are split four ways from stage 1 on, and 2 more with each later stage.
    assert first >= second > third > 12 / 4 and first > 4 + 12 / 4
