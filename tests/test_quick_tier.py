"""`pytest -m quick` has tests of every package."""

import subprocess
import sys
from pathlib import Path

from tests.conftest import QUICK

TESTS = Path(__file__).parent
PACKAGE = TESTS.parent / "shapespec"


def mirror_of(package):
    """The folder or file that mirrors a package, or else the one that mirrors its parent."""
    for place in (TESTS / package, TESTS / package.parent / f"test_{package.name}.py"):
        if place.is_file() or any(place.glob("test_*.py")):
            return place
    assert package.parent.name, f"shapespec/{package} has no tests"
    return mirror_of(package.parent)


def test_the_quick_tier_touches_every_package():
    command = [sys.executable, "-m", "pytest", "-m", "quick", "--collect-only", "-q"]
    done = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    files = {TESTS.parent / line.partition("::")[0] for line in done.stdout.splitlines()}
    touched = files | {file.parent for file in files}
    packages = [path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/__init__.py")]
    assert len(packages) > 15
    assert [str(package) for package in packages if mirror_of(package) not in touched] == []


def test_the_quick_tier_lists_no_file_that_has_moved():
    assert [pattern for pattern in QUICK if not any(TESTS.glob(pattern))] == []
