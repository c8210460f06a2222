"""The names of all that has a rule. Run as a module, it prints docs/numpy-functions.md."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

import numpy as np

from shapespec.shapes.numpy import families
from shapespec.shapes.numpy.array import AbstractArray
from shapespec.shapes.numpy.table import FAMILIES, name_of

_INTRODUCTION = """\
# NumPy functions with a shape rule

[`eval_shape`](eval-shape.md) follows these {count} functions and methods, their aliases such as
`np.abs` and `np.concat`, Python's operators, and the ufuncs of other libraries. Names are relative
to `numpy`, and `np.random.normal` and its like count as the methods of `RandomState`. Any other
function raises an `InconclusiveError` that names it, until you
[register a rule](eval-shape.md#your-own-rules).

This page is the output of `python -m shapespec.shapes.numpy.coverage`.
"""


def _short_names(func: Callable[..., object]) -> list[str]:
    if func is type(np.r_).__getitem__:
        return ["r_", "c_"]
    if getattr(func, "__qualname__", "").startswith(("Generator.", "RandomState.")):
        return [f"random.{func.__qualname__}"]
    return [name_of(func).removeprefix("numpy.")]


def covered() -> dict[str, str]:
    """Each name, with the module of its family."""
    names = {name: family for func, family in FAMILIES.items() for name in _short_names(func)}
    for name, member in vars(AbstractArray).items():
        func = getattr(member, "rule_of", None)
        if func is not None and not name.startswith("_"):
            names[f"ndarray.{name}"] = FAMILIES[func]
    return names


def page() -> str:
    names = covered()
    sections = [_INTRODUCTION.format(count=len(names))]
    for family in families.__all__:
        title = getattr(families, family).__doc__.rstrip(".")
        listed = ", ".join(f"`{name}`" for name in sorted(names) if names[name] == family)
        sections.append(f"## {title}\n\n{textwrap.fill(listed, 100)}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
