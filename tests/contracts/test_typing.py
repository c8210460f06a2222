"""The spelling needs no plugin, and type checkers see the array's own type."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = """\
from typing import Annotated, TypedDict, assert_type

import numpy as np
import numpy.typing as npt

from shapespec import Spec, checked

Ids = Annotated[npt.NDArray[np.int32], Spec("int32[B, T+1] in 0..V-1")]


class Batch(TypedDict):
    ids: Ids


@checked
def inputs(batch: Batch, cp: int) -> Annotated[npt.NDArray[np.int32], Spec("int32[B, T//cp]")]:
    return batch["ids"][:, ::cp]


@checked(given={"cp": 2})
def first(ids: Ids) -> int:
    return len(assert_type(ids, npt.NDArray[np.int32]))


batch: Batch = {"ids": np.zeros((2, 3), np.int32)}
assert_type(inputs(batch, 2), npt.NDArray[np.int32])
assert_type(first(batch["ids"]), int)
inputs(batch, "two")
"""
WRONG_CALL = len(SOURCE.splitlines())


@pytest.fixture
def run(tmp_path):
    def run(tool, *args):
        if importlib.util.find_spec(tool) is None:
            pytest.skip(f"{tool} is not installed")
        (tmp_path / "user.py").write_text(SOURCE)
        command = [sys.executable, "-m", tool, *args, "user.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


def test_ruff(run):
    result = run("ruff", "check", "--isolated", "--select=E,F,B,UP,ANN", "--line-length=100")
    assert result.returncode == 0, result.stdout


def test_mypy(run, tmp_path):
    # The frameworks take minutes to analyse, and this file uses none.
    skipped = "[mypy-torch.*,jax.*,flax.*,rich.*,pytest.*,shapespec.run.*,shapespec.shapes.*]"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n{skipped}\nfollow_imports = skip\n"
    )
    errors = [line for line in run("mypy", "--strict").stdout.splitlines() if ": error:" in line]
    assert [error.split(":")[:2] for error in errors] == [["user.py", str(WRONG_CALL)]], errors


def test_pyright(run, tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    output = run("pyright", "--outputjson", "--pythonpath", sys.executable).stdout
    found = json.loads(output[output.index("{\n") :])["generalDiagnostics"]
    assert [item["range"]["start"]["line"] + 1 for item in found] == [WRONG_CALL], found
