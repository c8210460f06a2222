"""Looking into code objects, also while NumPy's `eval_shape` has rewritten them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from types import CodeType


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of each function, class or comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it names, at any depth."""
    return frozenset(name for each in codes_in(code) for name in each.co_names)


class OriginalCode:
    """The last constant of a rewritten code object: the one that it was made from."""

    def __init__(self, code: CodeType) -> None:
        self.code = code


def original_code(code: CodeType) -> CodeType:
    """Code that is not rewritten is its own original."""
    last = code.co_consts[-1] if code.co_consts else None
    return last.code if type(last) is OriginalCode else code
