"""`pytest --shapespec`: the checks of `shapespec check` as tests.

pytest loads this module in every run, so it holds only the switch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

_HELP = "also collect the checks of `shapespec check`, for the given paths or the project"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("shapespec").addoption("--shapespec", action="store_true", help=_HELP)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("shapespec"):
        from shapespec.static.pytest_items import Collection

        config.addinivalue_line("markers", "shapespec: a check of `shapespec check`")
        config.pluginmanager.register(Collection(), "shapespec-collection")
