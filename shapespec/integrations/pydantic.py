"""pydantic, whose models are checked as dataclasses are."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def fields_of(cls: Any) -> dict[str, Callable[[], object] | None] | None:
    """Each field, with what makes its default."""
    if not _is_model(cls):
        return None
    return {
        name: None if field.is_required() else partial(field.get_default, call_default_factory=True)
        for name, field in cls.model_fields.items()
    }


def instance_with(cls: Any, fields: dict[str, object]) -> object:
    return cls.model_construct(**fields) if _is_model(cls) else None


def _is_model(cls: type) -> bool:
    return hasattr(cls, "model_fields") and issubclass(cls, sys.modules["pydantic"].BaseModel)
