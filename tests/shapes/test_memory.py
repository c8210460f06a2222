"""A repeated call is answered from memory, and any change that it could see makes it a new one."""

import dataclasses
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from shapespec import Dim, InconclusiveError, ShapeSpecWarning, eval_shape
from shapespec import ShapeDtypeStruct as S
from shapespec.shapes import memory, rules

X = S((2, 4), "float32")
WIDTH = 1


@pytest.fixture(autouse=True)
def evaluations(monkeypatch):
    module, found = sys.modules[eval_shape.__module__], []
    evaluate = module.evaluate
    monkeypatch.setattr(module, "evaluate", lambda *args: found.append(1) or evaluate(*args))
    monkeypatch.setattr(rules, "REGISTERED", {})
    monkeypatch.setattr(rules, "_by_name", {})
    monkeypatch.setattr(memory, "_calls", type(memory._calls)())
    return found


@dataclasses.dataclass
class Config:
    width: int = 1
    shared = 1

    def total(self):
        return self.width * self.shared * WIDTH


def test_jax_traces_again_after_each_change(evaluations, monkeypatch):
    config, sizes, factor = Config(), {"all": [1]}, 1

    def fn(x, extra=1):
        return {"y": jnp.tile(x, config.total() * sizes["all"][0] * factor * extra)}

    def width(**options):
        before = len(evaluations)
        eval_shape(fn, X, backend="jax", **options).clear()  # the caller's own copy
        found = eval_shape(fn, X, backend="jax", **options)["y"].shape[1]
        assert len(evaluations) == before + 1
        return found // 4

    assert (width(), width(extra=2)) == (1, 2)
    config.width = 2
    assert width() == 2
    sizes["all"][0] = 2
    assert width() == 4
    factor = 2
    assert width() == 8
    monkeypatch.setattr(Config, "shared", 2)
    assert width() == 16
    monkeypatch.setitem(globals(), "WIDTH", 2)
    assert width() == 32


def test_jax_s_settings_bounds_and_warnings_count():
    wide, double = S((2,), "float64"), jax.jit(lambda x: x * 2)
    for _ in range(2):
        with pytest.warns(ShapeSpecWarning, match="narrows"):
            assert eval_shape(double, wide).dtype == "float32"
        with jax.enable_x64(True):
            assert eval_shape(double, wide) == wide

    def fn(x):
        return x if x.shape[0] > 2 else x[None]

    assert eval_shape(fn, S((Dim("T", min=3),), "f4"), backend="jax").ndim == 1
    with pytest.raises(InconclusiveError):
        eval_shape(fn, S((Dim("T"),), "f4"), backend="jax")


def test_effects_and_hidden_state_are_never_skipped():
    log, counter, sizes = [], iter(range(1, 9)), np.array([1])
    for size in (1, 2):
        log.clear()
        sizes[0] = size
        eval_shape(lambda x: log.append(1), X, backend="jax")
        assert log == [1]
        assert eval_shape(lambda: jnp.ones(next(counter)), backend="jax").shape == (size,)
        assert eval_shape(lambda: jnp.ones(sizes[0]), backend="jax").shape == (size,)


def test_torch_s_own_layers_are_remembered_until_they_change(evaluations, capsys):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Flatten(1))
    assert eval_shape(model, X) == eval_shape(model, X) == S((2, 6), "f4") and evaluations == [1]
    with torch.autocast("cpu"):
        assert eval_shape(model, X).dtype == "bfloat16"
    model[1].start_dim = 0
    assert eval_shape(model, X).shape == (12,)
    model.register_forward_hook(lambda *_: print("ran", torch.cuda.is_available()))
    eval_shape(model, X), eval_shape(model, X)
    assert capsys.readouterr().out == "ran True\n" * 2


def test_no_model_is_kept_alive(evaluations):
    weights, layer = jnp.ones((4, 3)), torch.nn.Linear(4, 3)
    for _ in range(2):
        eval_shape(lambda x, w: x @ w, X, weights, backend="jax")
        eval_shape(layer, X)
    references = weakref.ref(weights), weakref.ref(layer)
    del weights, layer
    gc.collect()
    assert len(evaluations) == 2 and [each() for each in references] == [None, None]
