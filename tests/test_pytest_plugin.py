import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.static.projects import module, write

ROOT = Path(__file__).parents[1]
MODEL = """
    Rows = Annotated[Array, Spec("float[B, D]")]
    def good(x: Rows) -> Rows: return x
    def bad(x: Rows) -> Rows: return x.T
    def stub(x: Rows): ...
"""
TEST = """
    import sys
    def test_lightness():
        heavy = ("shapespec.run", "shapespec.static", "shapespec.contracts", "shapespec.report")
        heavy += ("shapespec.shapes", "jax", "torch")
        assert not [name for name in sys.modules if name.startswith(heavy)]
"""


@pytest.fixture
def run(tmp_path):
    files = {"src/model.py": module(MODEL), "tests/test_a.py": TEST}
    write(tmp_path, {**files, "pyproject.toml": "[tool.pytest.ini_options]\ntestpaths = ['tests']"})
    entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    plugin = entry["pytest11"]["shapespec"]

    def run(*args):
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        command = [sys.executable, "-m", "pytest", "-p", plugin, "-rA", *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout

    return run


def test_without_the_flag_nothing_is_loaded_or_collected(run):
    status, output = run()
    assert (status, "= 1 passed" in output) == (0, True), output


def test_each_function_is_a_test(run):
    status, output = run("--shapespec", "-m", "shapespec")
    assert status == 1 and "1 failed, 1 passed, 1 skipped, 1 deselected" in output, output
    for words in ("FAILED src/model.py::bad", "fails at B=3, D=5", "stub: it has no body"):
        assert words in output


@pytest.mark.parametrize("args", [["tests"], ["-k", "stub"]])
def test_checking_nothing_is_not_a_pass(run, args):
    status, output = run("--shapespec", *args)
    assert status != 0 and "nothing was checked" in output, output


def test_the_pre_commit_hook_runs_the_command():
    hook = pytest.importorskip("yaml").safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[0]
    assert (hook["id"], hook["entry"], hook["pass_filenames"]) == (
        "shapespec",
        "shapespec check",
        False,
    )


def test_packages_are_checked_also_when_a_conftest_imports_them(run, tmp_path):
    test = "import model, numpy\ndef test_it(): model.bad(numpy.ones((2, 3)))"
    write(tmp_path, {"tests/conftest.py": "import model", "tests/test_a.py": test})
    assert run("-o", "pythonpath=src")[0] == 0
    status, output = run("-o", "pythonpath=src", "--shapespec-packages=model")
    assert status == 1 and "the result of bad() does not fit its contract" in output
    assert run("-o", "pythonpath=src", "--shapespec-packages=model,modle")[0] == 4
