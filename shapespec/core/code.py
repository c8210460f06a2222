"""Telling which function a frame runs while NumPy's `eval_shape` has rewritten its code."""

from __future__ import annotations

from types import CodeType


class OriginalCode:
    """The last constant of a rewritten code object: the one that it was made from."""

    def __init__(self, code: CodeType) -> None:
        self.code = code


def original_code(code: CodeType) -> CodeType:
    """Code that is not rewritten is its own original."""
    last = code.co_consts[-1] if code.co_consts else None
    return last.code if type(last) is OriginalCode else code
