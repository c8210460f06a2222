"""What only a process in which JAX has not started can show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "train_flax.py"


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_billion_parameters_train_in_under_a_gibibyte():
    lines = python(f"""
import json, runpy, shapespec
def train():
    runpy.run_path({str(EXAMPLE)!r})["main"]("--width 4096 --layers 5 --context 2048".split())
report = shapespec.dry_run(train, steps=3, ranks=8)
print(json.dumps(report.to_dict()))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
""")
    parameters, report = int(lines[0].split()[0].replace(",", "")), json.loads(lines[-2])
    assert (report["status"], report["findings"], report["steps"]) == ("ok", [], 3)
    assert parameters > 10**9 and report["peak_bytes"] > 12 * parameters
    assert int(lines[-1]) < 2**20  # KiB


def test_a_script_may_set_its_own_devices_and_leaves_none_behind():
    code = """
import jax, shapespec
def script():
    jax.config.update("jax_platforms", "cuda")
    jax.config.update("jax_num_cpu_devices", 3)
    print(jax.device_count(), jax.numpy.arange(3).sum())
print(shapespec.dry_run(lambda: None).status, shapespec.dry_run(script).status)
jax.config.update("jax_num_cpu_devices", 2)
print(jax.device_count(), jax.numpy.arange(4).sum())
"""
    assert python(code, XLA_FLAGS="") == ["3 3", "ok ok", "2 6"]
