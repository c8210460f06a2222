"""Settings that decide which member of a union a function takes, such as `cfg.split_heads`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple, get_args

from shapespec.static.sizes import fields_of, is_config


class Switch(NamedTuple):
    """An argument, or an attribute of one, and the other value that it can have."""

    path: tuple[str, ...]
    value: object

    def __str__(self) -> str:
        return f"{'.'.join(self.path)}={self.value}"

    @contextlib.contextmanager
    def applied(self, arguments: dict[str, Any]) -> Iterator[None]:
        argument, *attributes = self.path
        if not attributes:
            arguments[argument] = self.value
            yield
            return
        holder, name = reduce(getattr, attributes[:-1], arguments[argument]), attributes[-1]
        put = dict.__setitem__ if isinstance(holder, dict) else object.__setattr__
        before = fields_of(holder)[name]
        put(holder, name, self.value)
        try:
            yield
        finally:  # an object that the user gave is not built anew
            put(holder, name, before)


def switches_in(arguments: Mapping[str, Any], hints: Mapping[str, Any]) -> list[Switch]:
    """The bools of each object and of its configs, and the ints that were left at None."""
    found = []
    for name, value in arguments.items():
        if value is None and int in get_args(hints[name]):
            found.append(Switch((name,), 1))
        own = {} if isinstance(value, Mapping) else fields_of(value)
        configs: dict[tuple[str, ...], Any]
        configs = {(name, key): each for key, each in own.items() if is_config(each)}
        for path, holder in {(name,): value, **configs}.items():
            if isinstance(holder, dict) or hasattr(holder, "__dict__"):
                flags = ((k, v) for k, v in fields_of(holder).items() if type(v) is bool)
                found += [Switch((*path, key), not flag) for key, flag in flags]
    return found


def named_in(switches: list[Switch], names: Collection[object]) -> list[Switch]:
    """Arguments come first: there are fewer of them."""
    named = (each for each in switches if len(each.path) == 1 or each.path[-1] in names)
    return sorted(named, key=lambda each: len(each.path))
