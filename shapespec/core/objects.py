"""Looking into a Python object without running its code."""

from __future__ import annotations

from typing import Any


def own_attributes(value: object) -> dict[str, Any]:
    """An object's `__dict__`, without asking code of its class for it."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}
