import pytest

from shapespec.run.kernel.stack import call_with_room


def test_the_function_runs_once_and_its_error_comes_through():
    calls = []
    with pytest.raises(ZeroDivisionError):
        call_with_room(lambda: calls.append(None) or 1 / 0)
    assert calls == [None]
