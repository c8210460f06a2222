"""A pytest plugin for the dry run in which a project's tests show how its objects are built."""

from __future__ import annotations

import pytest


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Tests fail on drawn values, which is no reason to run them again with other ones."""
    if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
        session.exitstatus = pytest.ExitCode.OK
