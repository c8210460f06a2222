"""What a call's plain arguments say: the sizes among them, and values that settings can hold."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

from shapespec.core.trees import is_array
from shapespec.report.locations import is_user_file

_MAX_FIELDS, _MAX_ITEMS, _MAX_DEPTH = 256, 16, 3
_WORD = re.compile(r"[\w-]{1,16}")  # no shape follows from a path or a longer text
_NONE = {"factory": "builtins:None"}  # which TOML lacks


def sizes_in(arguments: Mapping[str, object]) -> dict[str, int]:
    """Those of the arguments, then of their attributes, then of the settings that these hold."""
    sizes: dict[str, int] = {}
    level = list(arguments.items())
    for _ in range(_MAX_DEPTH):
        for name, value in level:
            if type(value) is int and value > 1 and not name.startswith("_"):
                sizes.setdefault(name, value)
        holders = (value for _, value in level if _has_settings(value))
        level = [pair for holder in holders for pair in list(vars(holder).items())[:_MAX_FIELDS]]
    return sizes


def plain_values(arguments: Mapping[str, object], depth: int = 0) -> dict[str, Any]:
    """Numbers, words, short lists of numbers, and holders of settings as tables of these."""
    found: dict[str, Any] = {}
    for name, value in list(arguments.items())[:_MAX_FIELDS]:
        if not name.isidentifier() or name.startswith("_") or name == "factory":
            continue
        is_word = type(value) is str and _WORD.fullmatch(value)
        if is_word or _is_number(value):
            found[name] = value
        elif isinstance(value, list | tuple) and 0 < len(value) <= _MAX_ITEMS:
            found |= {name: list(value)} if all(map(_is_number, value)) else {}
        elif depth < _MAX_DEPTH and _has_settings(value) and not callable(value):
            table = plain_values(constructor_fields(value) or vars(value), depth + 1)
            if table and not dataclasses.is_dataclass(value):  # it has no defaults
                table |= {k: _NONE for k, each in vars(value).items() if each is None}
                table = _factory_of(type(value)) | table
            found |= {name: table} if table and _required(value) <= table.keys() else {}
    return found


def constructor_fields(holder: Any) -> dict[str, object]:
    """What a dataclass was built with."""
    return {each.name: getattr(holder, each.name, None) for each in _init_fields(holder)}


def _init_fields(holder: Any) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(holder) if dataclasses.is_dataclass(holder) else ()
    return [each for each in fields if each.init]


def _factory_of(cls: Any) -> dict[str, str]:
    """A class of the user's that takes any fields may have methods too, which a table lacks."""
    code = getattr(cls.__init__, "__code__", None)
    takes_any = code and code.co_argcount == 1 and code.co_flags & inspect.CO_VARKEYWORDS
    is_found = code and is_user_file(code.co_filename) and cls.__module__ != "__main__"
    return {"factory": f"{cls.__module__}:{cls.__qualname__}"} if takes_any and is_found else {}


def _required(holder: Any) -> set[str]:
    return {each.name for each in _init_fields(holder) if each.default is each.default_factory}


def _is_number(value: object) -> bool:
    return type(value) in (bool, int) or (type(value) is float and math.isfinite(value))


def _has_settings(value: object) -> bool:
    cls = type(value)
    file = getattr(inspect.getmodule(cls), "__file__", None)
    is_own = is_user_file(file or "<") or cls.__module__ in ("__main__", "argparse", "types")
    is_holder = is_own or hasattr(value, "__dataclass_fields__")
    return is_holder and hasattr(value, "__dict__") and not is_array(value)
