"""Small projects on disk for `shapespec check` to look at."""

import contextlib
import textwrap

from shapespec.static.summary import check_project

COMMON = """\
from __future__ import annotations
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict
import numpy as np
from shapespec import Spec, checked
"""
HEADERS = {
    "numpy": COMMON + "Array = np.ndarray\n",
    "jax": COMMON + "import jax\nimport jax.numpy as jnp\nfrom jax import Array\n",
    "torch": COMMON
    + "import torch\nimport torch.nn.functional as F\nfrom torch import Tensor as Array, nn\n",
}


def write(folder, files):
    # Python would miss an edit of the same length within the same second.
    for compiled in folder.glob("**/*.pyc"):
        compiled.unlink()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")


def module(source, framework="numpy"):
    return HEADERS[framework] + textwrap.dedent(source)


def check_in(folder, *paths, **options):
    with contextlib.chdir(folder):
        return check_project([folder / path for path in paths], **options)


def check_source(folder, source, framework="numpy"):
    write(folder, {"pyproject.toml": "", "model.py": module(source, framework)})
    return check_in(folder)


def marked_line(file, mark="# FAULT"):
    (line,) = (n for n, text in enumerate(file.read_text().splitlines(), 1) if mark in text)
    return line
