import importlib
import sys
import traceback

import numpy as np
import pytest

from shapespec import ShapeSpecError, eval_shape, install_import_hook, spec_of
from shapespec.contracts import ContractError

SOURCE = '''\
"""A docstring."""
from __future__ import annotations
import dataclasses, functools, typing
import numpy as np
from jaxtyping import Float
from shapespec import Spec, checked
if typing.TYPE_CHECKING:
    from nowhere import Config

Row = typing.Annotated[np.ndarray, Spec("float[D]")]
TABLE = np.ones(4)

def function(x: Row) -> Row:
    return x
def foreign(x: Float[np.ndarray, "d"], config: Config = None): ...
def nested(x):
    def inner(x: Row): ...
    inner(x)
@functools.singledispatch
def decorated(x: Row): ...
class Model:
    def method(self, x: Row) -> Model: ...
    @staticmethod
    def static(x: Row): ...
@dataclasses.dataclass(slots=True)
class Batch:
    x: Row
class Pair(typing.NamedTuple):
    x: Row
def plain(x: int, config=None): return 1 / x
def look_up(ids: typing.Annotated[np.ndarray, Spec("int[T]")]): return (TABLE * 2)[ids]
@checked(enabled=False)
def switched_off(x: Row): ...
@typing.no_type_check
def exempt(x: Row): ...
'''
GOOD, BAD = np.ones(3), np.ones((3, 3))


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "hooked").mkdir()
    for name in ("hooked/inner.py", "hooked_too.py"):  # as an editor on Windows saves it
        (tmp_path / name).write_text(SOURCE, "utf-8-sig", newline="\r\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def forget():
        for name in [name for name in sys.modules if name.startswith("hooked")]:
            del sys.modules[name]

    def load(name="hooked.inner"):
        forget()
        return importlib.import_module(name)

    yield load
    forget()


@pytest.mark.filterwarnings("error")
def test_every_kind_of_definition_is_checked(load):
    with install_import_hook("hooked"):
        m = load()
    for call in (
        *(m.function, m.foreign, m.nested, m.decorated),
        *(m.Model().method, m.Model.static, m.Batch, m.Pair),
    ):
        call(GOOD)
        with pytest.raises(ContractError):
            call(BAD)
    assert m.switched_off(BAD) is m.exempt(BAD) is None
    assert m.__doc__ == "A docstring." and not hasattr(m.plain, "__wrapped__")
    assert eval_shape(m.look_up, spec_of(np.arange(3))) == spec_of(GOOD)
    with pytest.raises(ZeroDivisionError) as caught:
        m.plain(0)
    assert traceback.extract_tb(caught.tb)[-1].line.startswith("def plain")


def test_only_the_named_package_is_checked_and_only_meanwhile(load):
    before = list(sys.meta_path)
    load().function(BAD)  # which fills `__pycache__`
    with install_import_hook(["hooked"]):
        load("hooked_too").function(BAD)
        with pytest.raises(ContractError):
            load().function(BAD)
    assert load().function(BAD) is BAD and sys.meta_path == before


def test_the_switch_turns_it_off(load, monkeypatch):
    monkeypatch.setenv("SHAPESPEC_CHECKS", "0")
    with install_import_hook("hooked"):
        assert load().function(BAD) is BAD


@pytest.mark.parametrize("name", ["", "src/models", "a,b", np, [3], None])
def test_what_names_no_package_is_refused(name):
    with pytest.raises(ShapeSpecError, match="package"):
        install_import_hook(name)
