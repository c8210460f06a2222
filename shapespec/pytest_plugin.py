"""`pytest --shapespec` and `--shapespec-packages`.

pytest loads this module in every run, so it holds only the switches.
"""

from __future__ import annotations

import sys
from importlib.util import find_spec

import pytest

_PACKAGES_HELP = "apply @checked to every function of these packages, separated by commas"
_HELP = "also collect the checks of `shapespec check`, for the given paths or the project"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("shapespec").addoption("--shapespec", action="store_true", help=_HELP)
    parser.getgroup("shapespec").addoption(
        "--shapespec-packages", metavar="NAMES", default="", help=_PACKAGES_HELP
    )


def _packages(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, since a `conftest.py` may import the packages."""
    if packages := _packages(early_config.known_args_namespace.shapespec_packages):
        from shapespec import ShapeSpecError, install_import_hook

        if loaded := [name for name in packages if name in sys.modules]:
            raise pytest.UsageError(
                f"--shapespec-packages can't check {loaded[0]}: a plugin has already imported it"
            )
        try:
            early_config.add_cleanup(install_import_hook(packages).uninstall)
        except ShapeSpecError as error:
            raise pytest.UsageError(f"--shapespec-packages: {error}") from None


def pytest_collection_finish(session: pytest.Session) -> None:
    """A misspelt name would check nothing in silence. By now the tests have set `sys.path`."""
    for name in _packages(session.config.getoption("shapespec_packages")):
        try:
            exists = name in sys.modules or find_spec(name) is not None
        except ModuleNotFoundError:
            exists = False
        if not exists:
            raise pytest.UsageError(f"--shapespec-packages: there is no package {name}")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("shapespec"):
        from shapespec.static.pytest_items import Collection

        config.addinivalue_line("markers", "shapespec: a check of `shapespec check`")
        config.pluginmanager.register(Collection(), "shapespec-collection")
