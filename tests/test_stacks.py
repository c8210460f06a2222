"""What we declare is what CI tests."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_oldest_stack_has_every_dependency_at_its_floor():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / ".ci/oldest.txt").read_text(), re.M))
    for text in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["torch"]:
        requirement = Requirement(text)
        (floor,) = (limit.version for limit in requirement.specifier if limit.operator == ">=")
        assert Version(pins[requirement.name]) == Version(floor), "run .ci/pin"


def test_the_oldest_and_the_newest_python_are_tested():
    declared = re.findall(r"Python :: (3\.\d+)", "\n".join(PROJECT["classifiers"]))
    tested = re.findall(r"enter_venv (3\.\d+)", (ROOT / ".ci/run").read_text())
    assert PROJECT["requires-python"] == f">={declared[0]}"
    assert {declared[0], declared[-1]} <= set(tested)
