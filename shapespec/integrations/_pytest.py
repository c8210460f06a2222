"""pytest: a test's functions keep their detailed assertions when they get probes."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping


def source_rewriter(names: Mapping[str, object]) -> Callable[[ast.Module], object] | None:
    """For a module with these globals."""
    return _rewrite_asserts if "@pytest_ar" in names else None


def _rewrite_asserts(tree: ast.Module) -> None:
    sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, b"")
