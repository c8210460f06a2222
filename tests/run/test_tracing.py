import json
import sys
from contextlib import ExitStack

import pytest

from shapespec.run.kernel.tracing import trace_user_code


def numbers():
    yield json.dumps(1)
    yield json.dumps(2)


def test_a_generator_is_one_call_and_a_library_is_none():
    calls, events = [], []

    def begin(frame):
        calls.append(frame.f_code.co_name)
        return lambda frame, event, value: events.append((event, value))

    with ExitStack() as undo:
        trace_user_code(undo, begin)
        list(numbers())
    assert calls == ["numbers"]
    assert [value for event, value in events if event == "return"] == ["1", "2", None]


@pytest.mark.parametrize("raises", [False, True])
def test_the_earlier_tracer_comes_back(raises):
    def listener(frame, event, value):
        if raises:
            raise KeyError

    def work(undo):
        trace_user_code(undo, lambda _: listener, [sys._getframe()])
        return "done"

    outer, results = sys.gettrace(), []
    sys.settrace(earlier := lambda *_: None)
    try:
        with ExitStack() as undo:
            try:
                results.append(work(undo))
            except KeyError:
                results.append("raised")
        assert sys.gettrace() is earlier and results == ["raised" if raises else "done"]
    finally:
        sys.settrace(outer)
