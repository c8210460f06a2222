"""A whole job beside release 0.1.0. `JOB` names a script, which is run from its own folder."""

import os
import subprocess
import sys
import tempfile
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

from tests.benchmarks.harness import Comparison

ROOT = Path(__file__).parents[2]
RELEASED = "6f8f73d"


def run(script, source):
    command = [sys.executable, "-m", "shapespec", "run", script.name]
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run(command, cwd=script.parent, env=environment, check=True, capture_output=True)


def comparisons():
    if "JOB" not in os.environ:
        return
    script = Path(os.environ["JOB"]).resolve()
    command = ["git", "archive", "--format=zip", RELEASED, "shapespec"]
    archive = subprocess.check_output(command, cwd=ROOT)
    with tempfile.TemporaryDirectory() as old, ZipFile(BytesIO(archive)) as files:
        files.extractall(old)
        work = f"{script.parent.name}'s {script.name}, default flags"
        yield Comparison(
            work, "0.1.0", lambda: run(script, ROOT), lambda: run(script, old), 3, rounds=1
        )
