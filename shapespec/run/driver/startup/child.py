"""Runs a child's command line as a part of the dry run that started it; see `sitecustomize.py`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _import_our_package() -> None:
    """The parent's copy, whether this interpreter has another or none."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = PathFinder.find_spec("shapespec", [os.path.normpath(os.path.join(here, *[".."] * 4))])
    assert spec is not None and spec.loader is not None
    sys.modules["shapespec"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    _import_our_package()
    from shapespec.run.driver.launching.child import run_child

    run_child(sys.argv[1:])
