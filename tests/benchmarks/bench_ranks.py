import subprocess
import sys
from pathlib import Path

from tests.benchmarks.harness import Comparison

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "train_gpt.py"


def run(ranks):
    command = [sys.executable, "-m", "shapespec", "run", EXAMPLE, "--ranks", str(ranks)]
    subprocess.run(command, check=True, capture_output=True)


def comparisons():
    work = "The README's example as 16 ranks"
    yield Comparison(work, "one rank", lambda: run(16), lambda: run(1), 1 / 4, rounds=2)
