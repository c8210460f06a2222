"""`Patches.when_imported` hands over a module only when its import has ended."""

import importlib
import sys
from importlib.machinery import ModuleSpec

import pytest

from shapespec.run.kernel.patches import Patches


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name, text: (tmp_path / f"{name}.py").write_text(text)
    for name in ("outer_library", "inner_library"):
        sys.modules.pop(name, None)


def watch_outer_from_inner(patches, seen):
    def on_inner(_):
        for attribute in ("first", "second"):
            patches.when_imported("outer_library", lambda m, a=attribute: seen.append(vars(m)[a]))

    patches.when_imported("inner_library", on_inner)


def test_an_action_waits_for_an_import_that_is_under_way(write):
    write("inner_library", "")
    write("outer_library", "import inner_library\nfirst, second = 1, 2")
    seen = []
    with Patches() as patches:
        watch_outer_from_inner(patches, seen)
        outer = importlib.import_module("outer_library")
        assert seen == [1, 2]
    assert type(outer.__spec__) is ModuleSpec


def test_an_action_outlives_an_import_that_fails(write):
    write("inner_library", "tries = []")
    write(
        "outer_library",
        "from inner_library import tries\ntries += [0]\nfirst, second = 1 / (len(tries) - 1), 2",
    )
    seen = []
    with Patches() as patches:
        watch_outer_from_inner(patches, seen)
        with pytest.raises(ZeroDivisionError):
            importlib.import_module("outer_library")
        assert seen == []
        importlib.import_module("outer_library")
    assert seen == [1, 2]


def test_a_module_stays_imported_when_an_action_raises(write):
    write("inner_library", "")
    with Patches() as patches, pytest.raises(KeyError):
        patches.when_imported("inner_library", lambda module: vars(module)["absent"])
        importlib.import_module("inner_library")
    assert "inner_library" in sys.modules
