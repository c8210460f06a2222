"""The dry run of the flax example, beside a real run on the CPU."""

import contextlib
import io
import runpy
from pathlib import Path

from shapespec import dry_run
from tests.benchmarks.harness import Comparison, growth

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "train_flax.py"


def comparisons():
    main = runpy.run_path(str(EXAMPLE))["main"]

    def real(layers=2, steps=10):
        with contextlib.redirect_stdout(io.StringIO()):
            main(["--layers", str(layers), "--steps", str(steps)])

    def dry(layers=2, steps=10):
        report = dry_run(lambda: real(layers, steps), steps=steps)
        assert (report.status, report.steps) == ("ok", steps), report

    yield Comparison("JAX dry run, 10 steps", "a real CPU run", dry, real, rounds=1)
    yield growth("JAX dry run, layers", lambda: dry(layers=10), lambda: dry(layers=1), rounds=1)
    yield growth("JAX dry run, steps", lambda: dry(steps=100), dry, rounds=1)
