import subprocess
import sys

import jax
import numpy as np

from shapespec import ShapeDtypeStruct, spec_of
from tests.benchmarks.harness import Comparison, growth

SHAPE, DTYPE, REPEATS = (8, 128, 768), np.dtype("float32"), range(1000)


def build(cls):
    for _ in REPEATS:
        cls(SHAPE, DTYPE)


def hash_one(spec):
    for _ in REPEATS:
        hash(spec)


def compare(first, second):
    for _ in REPEATS:
        first == second  # noqa: B015


def running(code):
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def comparisons():
    classes = ShapeDtypeStruct, jax.ShapeDtypeStruct
    pairs = [[cls([*SHAPE], DTYPE) for _ in range(2)] for cls in classes]
    builds = [lambda cls=cls: build(cls) for cls in classes]
    yield Comparison("Build 1,000 `ShapeDtypeStruct`s, validated", "jax's", *builds, 2)
    yield Comparison("Hash 1,000", "jax's", *[lambda p=p: hash_one(p[0]) for p in pairs], 1.4)
    yield Comparison("Compare 1,000 pairs", "jax's", *[lambda p=p: compare(*p) for p in pairs], 1.4)
    imports = running("from shapespec import ShapeDtypeStruct"), running("import numpy")
    yield Comparison(
        "`import shapespec` and its value type", "`import numpy`", *imports, 1 / 1.3, rounds=15
    )
    trees = [{f"leaf{i}": np.ones(2) for i in range(count)} for count in (10_000, 1000)]
    yield growth("`spec_of`, ten times the leaves", *[lambda t=t: spec_of(t) for t in trees])
