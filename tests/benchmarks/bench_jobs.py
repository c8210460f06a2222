"""Whole jobs through the command, beside release 0.2.0.

`JOBS` names more scripts, as `path:target` with commas between. Each is run from its own folder.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

from tests.benchmarks.harness import Comparison, timed

ROOT = Path(__file__).parents[2]
RELEASED = "972bf71"
EVERY_STEP = """
import sys, time
sys.path.append({root!r})
from tests.benchmarks.bench_torch import ours
ours(layers=1, steps=2)
start = time.perf_counter()
ours(layers=12, steps=1000)
print(time.perf_counter() - start)
"""


def python(source, *words, folder=None):
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, *words]
    return subprocess.check_output(command, cwd=folder or source, env=environment)


def every_step(source):
    return float(python(source, "-c", EVERY_STEP.format(root=str(ROOT))))


def named_jobs():
    jobs = (job.partition(":") for job in os.environ.get("JOBS", "").split(",") if job)
    return [(Path(path).resolve(), float(target or 1)) for path, _, target in jobs]


@contextmanager
def released():
    """A folder with the source of the last release."""
    command = ["git", "archive", "--format=zip", RELEASED, "shapespec"]
    archive = subprocess.check_output(command, cwd=ROOT)
    with tempfile.TemporaryDirectory() as old, ZipFile(BytesIO(archive)) as files:
        files.extractall(old)
        compileall.compile_dir(old, quiet=1)
        yield old


def comparisons():
    with released() as old:
        sides = partial(every_step, ROOT), partial(every_step, old)
        work = "1,000 steps of a 12-layer transformer, every one run"
        yield Comparison(work, "0.2.0", *sides, 10, rounds=1, unit="s")
        for script, target in named_jobs():
            words = "-m", "shapespec", "run", script.name
            sides = (partial(python, each, *words, folder=script.parent) for each in (ROOT, old))
            work = f"{script.parent.name}'s {script.name}, default flags"
            yield Comparison(work, "0.2.0", *map(timed, sides), target, 2, "s")
