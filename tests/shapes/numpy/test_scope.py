"""What eval_shape changes while it runs is invisible to others, and is put back."""

import threading
from types import ModuleType
from unittest import mock

import numpy as np
import pytest
from numpy import zeros

from shapespec import InconclusiveError, eval_shape
from shapespec import ShapeDtypeStruct as S

X = S(("B", 3), "float32")


def state():
    owners = (np, np.random, np.linalg, np.ndarray, np.random.Generator, np.random.RandomState)
    members = [(type(owner), *map(id, vars(owner).values())) for owner in owners]
    return members, zeros, "len" in globals()


def failing(x):
    raise KeyboardInterrupt(len(zeros(x.shape)))


def test_everything_is_put_back_also_after_an_error():
    eval_shape(lambda x: x, X)
    before = state()
    assert eval_shape(lambda x: zeros((len(x), 2)), X) == S(("B", 2), "float64")
    with pytest.raises(KeyboardInterrupt):
        eval_shape(failing, X)
    assert state() == before and type(np) is ModuleType


def test_another_thread_gets_real_numpy():
    seen = []

    def real_work():
        array = zeros((2, 3))
        array[[0], 1:] = np.random.default_rng(0).integers(1, 2, size=2)
        seen.extend([type(array), array[0].tolist(), np.zeros, len(array), max(1, 2)])

    def fn(x):
        thread = threading.Thread(target=real_work)
        thread.start()
        thread.join()
        return np.zeros(x.shape)

    assert eval_shape(fn, X) == S(("B", 3), "float64")
    assert seen == [np.ndarray, [0, 1, 1], np.zeros, 2, 2]


def test_calls_may_overlap_in_threads_and_end_in_any_order():
    started, first_done, results = threading.Event(), threading.Event(), []

    def slow(x):
        started.set()
        assert first_done.wait(30)
        return zeros(len(x)) + np.ones(len(x))

    thread = threading.Thread(target=lambda: results.append(eval_shape(slow, X)))

    def first(x):
        thread.start()
        assert started.wait(30)
        return len(zeros(2))

    eval_shape(first, X)
    first_done.set()
    thread.join()
    assert results == [S(("B",), "float64")] and type(np) is ModuleType and zeros is np.zeros


def test_calls_nest():
    def outer(x):
        inner = eval_shape(lambda y: np.ones(y.shape[::-1]), S(x.shape, x.dtype))
        return np.zeros(inner.shape)

    assert eval_shape(outer, X) == S((3, "B"), "float64")


def test_compiled_code_gets_real_arrays():
    def fn():
        rng = np.random.default_rng(0)
        return type(rng.zipf(2.0, size=3)), type(rng.bit_generator.random_raw(3))

    assert eval_shape(fn) == (np.ndarray, np.ndarray)


def test_the_users_generators_do_not_advance():
    rng, state_before = np.random.default_rng(1), np.random.get_state()[1].copy()
    eval_shape(lambda x: rng.random(x.shape) + np.random.rand(3), X)
    assert rng.random() == np.random.default_rng(1).random()
    assert (np.random.get_state()[1] == state_before).all()


def test_an_array_that_outlives_the_call_still_works():
    cache = []
    eval_shape(lambda x: cache.extend([np.arange(3), x]), X)
    assert type(cache[0] + 1) is np.ndarray and np.asarray(cache[0]).tolist() == [0, 1, 2]
    with pytest.raises(InconclusiveError):
        np.asarray(cache[1])


def test_a_module_imported_meanwhile_holds_real_arrays(tmp_path, monkeypatch):
    (tmp_path / "made_in_eval_shape.py").write_text("import numpy as np\nIDS = np.arange(3)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert eval_shape(lambda: type(__import__("made_in_eval_shape").IDS)) is np.ndarray


def test_a_mock_of_numpy_stays_in_force():
    def fn():
        with mock.patch.object(np, "ones", lambda shape: "mocked"):
            return np.ones(3)

    assert eval_shape(fn) == "mocked" and type(np.ones(3)) is np.ndarray


def test_a_numpy_function_can_be_evaluated_itself():
    assert eval_shape(np.asarray, X, dtype="int8") == S(("B", 3), "int8")
    assert eval_shape(np.exp, X) == X
