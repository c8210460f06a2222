"""attrs, whose classes are checked as dataclasses are."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def fields_of(cls: type) -> dict[str, Callable[[], object] | None] | None:
    """Each field, with what makes its default."""
    attr = sys.modules["attr"]
    if not attr.has(cls):
        return None
    return {field.name: _default(attr, field.default) for field in attr.fields(cls)}


def _default(attr: Any, default: Any) -> Callable[[], object] | None:
    if isinstance(default, attr.Factory):
        return None if default.takes_self else default.factory
    return None if default is attr.NOTHING else partial(lambda: default)
